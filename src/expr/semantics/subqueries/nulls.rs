//! `IN (subquery)` where its NULL matters.
//!
//! `x IN (…)` is NULL, not false, if nothing matches and `x` or a value is NULL. DataFusion knows
//! that only for an uncorrelated `NOT IN` that is a whole condition of `WHERE`. Elsewhere the NULL
//! is spelled out here, with `EXISTS`.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator, Subquery, lit,
};

use super::{has_expression, is_correlated};
use crate::expr::semantics::{all_columns, input_schema, map_named_expressions};

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// One of the conditions that a `WHERE` joins with `AND`.
    Condition,
    /// Under an `OR` there, so that NULL and false are still alike.
    Alternative,
    Value,
}

pub(super) fn spell_out_nulls(mut plan: LogicalPlan) -> Result<LogicalPlan> {
    if !has_expression(&plan, |expr| matches!(expr, Expr::InSubquery(_)))? {
        return Ok(plan);
    }
    let schema = input_schema(&plan)?;
    let LogicalPlan::Filter(filter) = &mut plan else {
        return map_named_expressions(plan, |expr| rewrite(expr, Place::Value, &schema));
    };
    filter.predicate = rewrite(std::mem::take(&mut filter.predicate), Place::Condition, &schema)?;
    Ok(plan)
}

fn rewrite(expr: Expr, place: Place, schema: &DFSchema) -> Result<Expr> {
    let inner_place = match expr {
        Expr::InSubquery(test) => return rewrite_test(test, place, schema),
        Expr::Not(inner) if matches!(*inner, Expr::InSubquery(_)) => {
            let Expr::InSubquery(test) = *inner else { return Ok(Expr::Not(inner)) };
            return rewrite_test(InSubquery { negated: !test.negated, ..test }, place, schema);
        }
        Expr::BinaryExpr(BinaryExpr { op: Operator::And, .. }) => place,
        Expr::BinaryExpr(BinaryExpr { op: Operator::Or, .. }) if place != Place::Value => {
            Place::Alternative
        }
        _ => Place::Value,
    };
    Ok(expr.map_children(|child| rewrite(child, inner_place, schema).map(Transformed::yes))?.data)
}

/// Gives the subquery's column a name of its own. DataFusion would confuse it with the columns that
/// it adds for the join, since `x` and `CAST(x AS INT)` have one name.
fn renamed(rows: Arc<LogicalPlan>) -> Result<Arc<LogicalPlan>> {
    let (value, input) = match &*rows {
        LogicalPlan::Projection(last) => (last.expr[0].clone().unalias(), Arc::clone(&last.input)),
        _ => (all_columns(&rows).remove(0), rows),
    };
    // Unless it is a whole condition, a column without a qualifier is mistaken for two.
    let value = value.alias_qualified(Some("__values"), "__value");
    Ok(LogicalPlanBuilder::from(input).project([value])?.build()?.into())
}

fn rewrite_test(mut test: InSubquery, place: Place, schema: &DFSchema) -> Result<Expr> {
    test.subquery.subquery = renamed(test.subquery.subquery)?;
    let InSubquery { expr: operand, subquery, negated } = &test;
    let has_nulls = operand.nullable(schema)? || subquery.subquery.schema().field(0).is_nullable();
    let is_planned_right = match place {
        Place::Condition => !negated || !is_correlated(&subquery.subquery),
        Place::Alternative => !negated,
        Place::Value => false,
    };
    if is_planned_right || !has_nulls {
        return Ok(Expr::InSubquery(test));
    }
    let rows = &subquery.subquery;
    let exists = |rows: Arc<LogicalPlan>| {
        Expr::Exists(Exists::new(Subquery { subquery: rows, ..subquery.clone() }, false))
    };
    let is_null = all_columns(rows).remove(0).is_null();
    let null_rows = LogicalPlanBuilder::from(Arc::clone(rows)).filter(is_null)?.build()?;
    let is_unknown =
        exists(null_rows.into()).or(operand.clone().is_null().and(exists(Arc::clone(rows))));
    // `IS TRUE` keeps a negation from being folded back into the test.
    let is_found = Expr::InSubquery(InSubquery { negated: false, ..test.clone() }).is_true();
    let is_in = is_found.or(is_unknown.and(lit(ScalarValue::Boolean(None))));
    Ok(if *negated { !is_in } else { is_in })
}
