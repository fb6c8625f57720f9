//! A second copy of the outer rows, from which a domain is made.
//!
//! A row whose values the copy lacked would silently get no answer. So the copy must be sure to
//! have every row that the original has, however the two are run.

use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, not_impl_err};
use datafusion::logical_expr::{Distinct, Expr, LogicalPlan, WindowFunctionDefinition};

use super::has_expression;

/// Whatever the order of their rows, these give the same value.
const EXACT_FUNCTIONS: [&str; 9] =
    ["bool_and", "bool_or", "count", "dense_rank", "grouping", "max", "median", "min", "rank"];
/// These differ only in how floats are rounded.
const ROUNDING_FUNCTIONS: [&str; 7] =
    ["avg", "stddev", "stddev_pop", "sum", "tensor_avg", "var", "var_pop"];

/// At least the rows of `outer`. `uses_floats` says whether a float of them must match exactly.
pub(super) fn covering_rows(outer: &LogicalPlan, uses_floats: bool) -> Result<LogicalPlan> {
    let rows = without_limits(outer)?;
    if rows.exists(|node| may_vary(node, uses_floats))? {
        return not_impl_err!(
            "this correlated subquery needs outer rows that are the same each time they are computed; store them with CREATE TABLE first"
        );
    }
    Ok(rows)
}

/// Whether rows come straight from a table, and so in one order.
fn is_ordered(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::TableScan(_) | LogicalPlan::Values(_) => true,
        LogicalPlan::Limit(_) => is_ordered(plan.inputs()[0]),
        _ => is_row_wise(plan) && is_ordered(plan.inputs()[0]),
    }
}

fn is_row_wise(node: &LogicalPlan) -> bool {
    use LogicalPlan::{Filter, Projection, Sort, SubqueryAlias};
    matches!(node, Filter(_) | Projection(_) | Sort(_) | SubqueryAlias(_))
}

fn only_collects(node: &LogicalPlan) -> bool {
    matches!(node, LogicalPlan::Union(_) | LogicalPlan::Distinct(Distinct::All(_)))
}

/// Drops the last limits, if they could pick other rows the next time.
fn without_limits(plan: &LogicalPlan) -> Result<LogicalPlan> {
    match plan {
        LogicalPlan::Limit(limit) if !is_ordered(plan) => without_limits(&limit.input),
        _ if is_row_wise(plan) || only_collects(plan) => {
            let inputs = plan.inputs().into_iter().map(without_limits).collect::<Result<_>>()?;
            plan.with_new_exprs(plan.expressions(), inputs)
        }
        _ => Ok(plan.clone()),
    }
}

fn may_vary(node: &LogicalPlan, uses_floats: bool) -> Result<bool> {
    let depends_on_order = |name: &str| {
        let is_stable =
            EXACT_FUNCTIONS.contains(&name) || (ROUNDING_FUNCTIONS.contains(&name) && !uses_floats);
        !is_stable
    };
    let varies = |expr: &Expr| match expr {
        Expr::AggregateFunction(call) => depends_on_order(call.func.name()),
        Expr::WindowFunction(call) => {
            let call = &**call;
            let counts_rows = matches!(call.fun, WindowFunctionDefinition::AggregateUDF(_))
                && !call.params.order_by.is_empty();
            let is_in_table_order = call.params.partition_by.is_empty()
                && call.params.order_by.is_empty()
                && is_ordered(node.inputs()[0]);
            (counts_rows || depends_on_order(call.fun.name())) && !is_in_table_order
        }
        other => other.is_volatile_node(),
    };
    match node {
        LogicalPlan::Limit(_) => Ok(!is_ordered(node)),
        LogicalPlan::Distinct(Distinct::On(_)) => Ok(true),
        _ => has_expression(node, varies),
    }
}
