//! Subqueries that use the columns of an outer query.
//!
//! DataFusion makes a join of one by pulling its conditions on those columns to the top. It pulls
//! them past some operators whose results they would have changed. Those subqueries are refused.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result, not_impl_err};
use datafusion::logical_expr::expr::InSubquery;
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, SkipType};

pub(super) fn is_correlated(plan: &LogicalPlan) -> bool {
    plan.exists(|node| Ok(node.contains_outer_reference())).unwrap_or(true)
}

/// Whether `plan` has exactly one row, even if no row of its table matches.
fn is_total(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Projection(projection) => is_total(&projection.input),
        LogicalPlan::Aggregate(aggregate) => aggregate.group_expr.is_empty(),
        _ => false,
    }
}

/// What is wrong with a condition on outer columns below `node`, if anything.
fn obstacle(node: &LogicalPlan, is_scalar: bool) -> Option<&'static str> {
    let (clause, input) = match node {
        LogicalPlan::Window(window) => ("a window", &window.input),
        LogicalPlan::Limit(limit) if !matches!(limit.get_skip_type(), Ok(SkipType::Literal(0))) => {
            ("OFFSET", &limit.input)
        }
        LogicalPlan::Aggregate(aggregate) if aggregate.group_expr.is_empty() && !is_scalar => {
            ("an aggregate without GROUP BY", &aggregate.input)
        }
        LogicalPlan::Join(join) => match join.join_type {
            JoinType::Full if is_correlated(&join.left) => ("an outer join", &join.left),
            JoinType::Left | JoinType::Full => ("an outer join", &join.right),
            JoinType::Right => ("an outer join", &join.left),
            _ => return None,
        },
        _ => return None,
    };
    is_correlated(input).then_some(clause)
}

pub(super) fn check(expr: Expr, _: &DFSchema) -> Result<Expr> {
    let (subquery, is_scalar) = match &expr {
        Expr::InSubquery(InSubquery { expr: operand, subquery, negated })
            if is_total(&subquery.subquery) && is_correlated(&subquery.subquery) =>
        {
            let is_equal = Expr::clone(operand).eq(Expr::ScalarSubquery(subquery.clone()));
            return Ok(if *negated { !is_equal } else { is_equal });
        }
        Expr::InSubquery(test) => (&test.subquery, false),
        Expr::Exists(test) => (&test.subquery, false),
        Expr::SetComparison(test) => (&test.subquery, false),
        Expr::ScalarSubquery(subquery) => (subquery, true),
        _ => return Ok(expr),
    };
    subquery.subquery.apply(|node| match obstacle(node, is_scalar) {
        Some(clause) => {
            not_impl_err!(
                "a subquery cannot use an outer column below {clause}; write it as a join"
            )
        }
        None => Ok(TreeNodeRecursion::Continue),
    })?;
    Ok(expr)
}

/// Explains the subqueries that the optimizer could not make into joins.
pub(crate) fn refuse_leftovers(plan: &LogicalPlan) -> Result<()> {
    let check = |expr: &Expr| match expr {
        Expr::InSubquery(_) | Expr::Exists(_) => not_impl_err!(
            "IN and EXISTS take a subquery only in WHERE or HAVING, and not every correlated one; write it as a join"
        ),
        Expr::ScalarSubquery(subquery) if !subquery.outer_ref_columns.is_empty() => not_impl_err!(
            "a subquery that gives a value can only equate outer columns, and must aggregate; write it as a join"
        ),
        _ => Ok(TreeNodeRecursion::Continue),
    };
    plan.apply_with_subqueries(|node| node.apply_expressions(|expr| expr.apply(check))).map(drop)
}
