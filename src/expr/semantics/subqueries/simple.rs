//! The subqueries that DataFusion makes into the right joins by itself.

use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator};

use super::{is_correlated, is_subquery};

/// Those whose value for no rows DataFusion knows.
const PLAIN_AGGREGATES: [&str; 5] = ["avg", "count", "max", "min", "sum"];

/// The kind of node that holds a subquery.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    Filter,
    Projection,
    Other,
}

impl Place {
    pub fn of(node: &LogicalPlan) -> Self {
        match node {
            LogicalPlan::Filter(_) => Self::Filter,
            LogicalPlan::Projection(_) => Self::Projection,
            _ => Self::Other,
        }
    }
}

/// `outer` has the columns of the query that directly encloses `subquery`.
pub(super) fn is_simple(subquery: &Expr, place: Place, outer: &DFSchema) -> bool {
    let (rows, has_simple_shape): (_, fn(&LogicalPlan) -> bool) = match subquery {
        Expr::ScalarSubquery(scalar) if !is_correlated(&scalar.subquery) => return true,
        Expr::ScalarSubquery(scalar) if place != Place::Other => {
            (&scalar.subquery, aggregates_equal_rows)
        }
        Expr::Exists(test) if place == Place::Filter => (&test.subquery.subquery, only_filters),
        Expr::InSubquery(test) if place == Place::Filter => (&test.subquery.subquery, only_filters),
        _ => return false,
    };
    // DataFusion would take an outer column for an inner one of the same name.
    let is_plain = |reference: &Expr| {
        matches!(reference, Expr::OuterReferenceColumn(_, column) if outer.has_column(column)
            && !rows.exists(|node| Ok(node.schema().has_column(column))).unwrap_or(true))
    };
    has_simple_shape(rows) && rows.all_out_ref_exprs().iter().all(is_plain)
}

fn has_subquery(expr: &Expr) -> bool {
    expr.exists(|part| Ok(is_subquery(part))).unwrap_or(true)
}

fn correlated_conditions(predicate: &Expr) -> impl Iterator<Item = &Expr> {
    split_conjunction(predicate).into_iter().filter(|condition| condition.contains_outer())
}

/// Whether outer columns are used only by filters, above which nothing but columns is made.
fn only_filters(plan: &LogicalPlan) -> bool {
    match plan {
        _ if !is_correlated(plan) => true,
        LogicalPlan::Projection(projection) => {
            !plan.contains_outer_reference() && only_filters(&projection.input)
        }
        LogicalPlan::Filter(filter) => {
            !correlated_conditions(&filter.predicate).any(has_subquery)
                && only_filters(&filter.input)
        }
        _ => false,
    }
}

/// Whether `plan` has the form `SELECT f(sum(x)) FROM t WHERE t.k = outer.k`.
fn aggregates_equal_rows(plan: &LogicalPlan) -> bool {
    let LogicalPlan::Projection(projection) = plan else { return false };
    let LogicalPlan::Aggregate(aggregate) = &*projection.input else { return false };
    let LogicalPlan::Filter(filter) = &*aggregate.input else { return false };
    let is_plain = |call: &Expr| {
        matches!(call.clone().unalias(), Expr::AggregateFunction(call)
            if PLAIN_AGGREGATES.contains(&call.func.name()))
    };
    !plan.contains_outer_reference()
        && projection.expr.iter().all(|value| value.any_column_refs() && !has_subquery(value))
        && !projection.input.contains_outer_reference()
        && aggregate.group_expr.is_empty()
        && aggregate.aggr_expr.iter().all(is_plain)
        && correlated_conditions(&filter.predicate).all(equates_inner_column)
        && !is_correlated(&filter.input)
}

fn equates_inner_column(condition: &Expr) -> bool {
    let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else {
        return false;
    };
    let (inner, outer) = if left.contains_outer() { (right, left) } else { (left, right) };
    inner.any_column_refs()
        && !inner.contains_outer()
        && !outer.any_column_refs()
        && !has_subquery(condition)
}
