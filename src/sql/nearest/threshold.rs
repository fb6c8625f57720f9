//! Joins whose condition asks for a distance below a threshold.
//!
//! A nested loop would compute every pair. Here blocked products find the pairs that may be near
//! enough, and the whole condition is then a filter on those.

use datafusion::common::tree_node::Transformed;
use datafusion::common::{JoinType, Result, ScalarValue};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Filter, Join, LogicalPlan, Operator};
use hry_core::kernels::Metric;

use super::node::{NearestJoin, distance_between};
use super::spec::{Goal, JoinSpec};
use crate::expr::semantics::internal::Internal;
use crate::expr::semantics::type_of;
use crate::mapping::tensor_type::{leaf_type, list_child};

fn without_wrappers(expr: &Expr) -> &Expr {
    match expr {
        Expr::ScalarFunction(call) if Internal::Canonical.is_outermost_in(expr) => {
            without_wrappers(&call.args[0])
        }
        Expr::Alias(alias) => without_wrappers(&alias.expr),
        other => other,
    }
}

fn spec_of(condition: &Expr, sides: [&LogicalPlan; 2]) -> Option<(JoinSpec, [Expr; 2])> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else { return None };
    let (key, operator, bound) = match left.as_literal() {
        Some(_) => (right, op.swap()?, left),
        None => (left, *op, right),
    };
    let &ScalarValue::Float64(Some(threshold)) = bound.as_literal()? else { return None };
    let (metric, vectors) = distance_between(without_wrappers(key), sides)?;
    let asks_for_near = match metric {
        Metric::InnerProduct => matches!(operator, Operator::Gt | Operator::GtEq),
        _ => matches!(operator, Operator::Lt | Operator::LtEq),
    };
    // A vector that is computed could fail for a row that another condition excludes.
    let is_stored = |side: usize| {
        let data_type = type_of(&vectors[side], sides[side].schema());
        matches!(vectors[side], Expr::Column(_))
            && list_child(&data_type).is_some()
            && (leaf_type(&data_type).is_floating() || leaf_type(&data_type).is_integer())
    };
    let spec = JoinSpec { metric, goal: Goal::Within(threshold), keeps_unmatched: false };
    (asks_for_near && threshold.is_finite() && is_stored(0) && is_stored(1))
        .then_some((spec, vectors))
}

/// Replaces one node, if it is such a join and has no equal keys to hash.
pub(in crate::sql) fn plan_join(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Join(Join {
        left,
        right,
        on,
        filter: Some(filter),
        join_type: JoinType::Inner,
        ..
    }) = &node
    else {
        return Ok(Transformed::no(node));
    };
    let sides = [&**left, &**right];
    let found =
        split_conjunction(filter).into_iter().find_map(|condition| spec_of(condition, sides));
    let Some((spec, vectors)) = found.filter(|_| on.is_empty()) else {
        return Ok(Transformed::no(node));
    };
    let pairs = NearestJoin::plan(sides, vectors, spec)?;
    Ok(Transformed::yes(LogicalPlan::Filter(Filter::try_new(filter.clone(), pairs.into())?)))
}
