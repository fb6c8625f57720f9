//! The part of a filter that bounds can be tested against.
//!
//! DataFusion prunes through almost any cast, as if the least value stayed the least. It is
//! therefore given only comparisons that are known to be safe, with the rest taken as true.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CastExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, LikeExpr, Literal, NotExpr,
};
use datafusion::physical_expr::utils::split_conjunction;

use super::evaluate::Expr;
use crate::expr::semantics::casts::is_monotonic;
use crate::expr::semantics::floats::is_comparison;
use crate::expr::semantics::guards::function_may_fail;
use crate::expr::semantics::internal::Internal;

/// More tests than this cost more to plan than they are likely to save.
const MAX_TESTS: usize = 256;

/// Whether `expr` can fail on some rows.
pub(super) fn may_fail(expr: &Expr) -> bool {
    let is_risky = |expr: &Expr| {
        let call = expr.downcast_ref::<ScalarFunctionExpr>();
        Ok(call.is_some_and(|call| function_may_fail(call.fun())))
    };
    expr.exists(is_risky).unwrap_or(true)
}

/// `expr` without the calls around it that change no number. A zone with a NaN has no bounds.
pub(crate) fn without_wrappers(expr: &Expr) -> &Expr {
    match expr.downcast_ref::<ScalarFunctionExpr>() {
        Some(call)
            if matches!(Internal::of(call.fun()), Some(Internal::Canonical | Internal::Opaque)) =>
        {
            without_wrappers(&call.args()[0])
        }
        _ => expr,
    }
}

/// The conditions that every row passing `filters` meets, and that are safe to prune by.
pub(super) fn conditions(filters: &[Expr], schema: &Schema) -> Vec<Expr> {
    let mut budget = MAX_TESTS;
    let mut kept = Vec::new();
    for condition in filters.iter().flat_map(split_conjunction) {
        if let Some(safe) = implied(condition, schema)
            && let Some(left) = budget.checked_sub(count_tests(&safe))
        {
            budget = left;
            kept.push(safe);
        }
    }
    kept
}

fn count_tests(condition: &Expr) -> usize {
    let mut count = 0;
    let counted = condition.apply(|expr| {
        count += usize::from(expr.is::<Column>());
        Ok(TreeNodeRecursion::Continue)
    });
    counted.map_or(usize::MAX, |_| count)
}

/// A literal, or a column under casts that keep its order.
fn operand(expr: &Expr, schema: &Schema) -> Option<Expr> {
    let expr = without_wrappers(expr);
    if let Some(cast) = expr.downcast_ref::<CastExpr>() {
        let inner = operand(cast.expr(), schema)?;
        let (from, to) = (inner.data_type(schema).ok()?, cast.cast_type());
        // A narrower integer keeps the order of the values that fit, and the others are errors.
        let keeps_order = is_monotonic(&from, to) || (from.is_integer() && to.is_integer());
        return Arc::clone(expr).with_new_children(vec![inner]).ok().filter(|_| keeps_order);
    }
    let is_stored = |column: &Column| column.index() < schema.fields().len();
    (expr.is::<Literal>() || expr.downcast_ref().is_some_and(is_stored)).then(|| Arc::clone(expr))
}

/// A safe condition that is true wherever `condition` is, unless only `true` is.
fn implied(condition: &Expr, schema: &Schema) -> Option<Expr> {
    let condition = without_wrappers(condition);
    let operator = condition.downcast_ref::<BinaryExpr>().map(|binary| *binary.op());
    let children = condition.children();
    match operator {
        Some(Operator::And | Operator::Or) => {
            match (implied(children[0], schema), implied(children[1], schema)) {
                (Some(left), Some(right)) => {
                    Arc::clone(condition).with_new_children(vec![left, right]).ok()
                }
                (left, right) => left.or(right).filter(|_| operator == Some(Operator::And)),
            }
        }
        _ if operator.is_some_and(is_comparison)
            || condition.is::<InListExpr>()
            || condition.is::<IsNullExpr>()
            || condition.is::<IsNotNullExpr>()
            || condition.is::<LikeExpr>()
            || condition.is::<NotExpr>() =>
        {
            let operands = children.into_iter().map(|child| operand(child, schema));
            Arc::clone(condition).with_new_children(operands.collect::<Option<_>>()?).ok()
        }
        _ => operand(condition, schema),
    }
}
