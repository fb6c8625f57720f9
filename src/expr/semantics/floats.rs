//! One NaN, greater than every number, and one zero, wherever floats are compared.
//!
//! Arrow orders floats by their bits, so a NaN with the sign bit comes first and the zeros differ.
//! Only the keys are made canonical: the columns that a query returns keep their bits.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, JoinConstraint, Result, ScalarValue};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{
    BinaryExpr, Distinct, Expr, Filter, LogicalPlan, LogicalPlanBuilder, Operator, Projection,
    SortExpr, Subquery, col,
};

use super::internal::Internal;
use super::{all_columns, type_of};
use crate::expr::kernels::floats::{canonical_array, has_floats};

/// Functions that compare their arguments, or the elements of them.
const COMPARING_FUNCTIONS: [&str; 21] = [
    "array_distinct",
    "array_except",
    "array_has",
    "array_has_all",
    "array_has_any",
    "array_intersect",
    "array_max",
    "array_min",
    "array_position",
    "array_positions",
    "array_sort",
    "array_union",
    "greatest",
    "least",
    "nullif",
    "approx_distinct",
    "max",
    "median",
    "min",
    "percentile_cont",
    "quantile_cont",
];

fn make_canonical(expr: &mut Expr, schema: &DFSchema) -> Result<()> {
    match expr {
        _ if !has_floats(&type_of(expr, schema)) => {}
        Expr::Literal(value, _) => {
            *value = ScalarValue::try_from_array(&canonical_array(&value.to_array()?)?, 0)?;
        }
        Expr::Alias(alias) => make_canonical(&mut alias.expr, schema)?,
        _ => Internal::Canonical.wrap(expr),
    }
    Ok(())
}

fn make_all_canonical<'a>(
    exprs: impl IntoIterator<Item = &'a mut Expr>,
    schema: &DFSchema,
) -> Result<()> {
    exprs.into_iter().try_for_each(|expr| make_canonical(expr, schema))
}

fn sort_keys(keys: &mut [SortExpr]) -> impl Iterator<Item = &mut Expr> {
    keys.iter_mut().map(|key| &mut key.expr)
}

/// Makes `expr` canonical under the name that it has.
fn canonical_column(mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let name = NamePreserver::new_for_projection().save(&expr);
    make_canonical(&mut expr, schema)?;
    Ok(name.restore(expr))
}

/// `input` with every column canonical.
fn canonical_rows(input: Arc<LogicalPlan>) -> Result<Arc<LogicalPlan>> {
    let schema = Arc::clone(input.schema());
    if !schema.fields().iter().any(|field| has_floats(field.data_type())) {
        return Ok(input);
    }
    let columns = all_columns(&input).into_iter().map(|column| canonical_column(column, &schema));
    let projection =
        Projection::try_new_with_schema(columns.collect::<Result<_>>()?, input, schema)?;
    Ok(LogicalPlan::Projection(projection).into())
}

pub(crate) fn is_comparison(operator: Operator) -> bool {
    use Operator::*;
    matches!(operator, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
}

/// Makes canonical whatever `expr` itself compares.
pub(super) fn canonical_operands(expr: &mut Expr, schema: &DFSchema) -> Result<()> {
    let compares = |name: &str| COMPARING_FUNCTIONS.contains(&name);
    // These have accumulators of their own, and without a call the manifest can answer them.
    let is_plain_extreme = |name: &str, arguments: &[Expr]| {
        matches!(name, "min" | "max")
            && arguments.iter().all(|argument| type_of(argument, schema).is_floating())
    };
    let with_subquery = |operand: &mut Expr, subquery: &mut Subquery| {
        subquery.subquery = canonical_rows(Arc::clone(&subquery.subquery))?;
        make_canonical(operand, schema)
    };
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_comparison(*op) => {
            make_all_canonical([&mut **left, right], schema)
        }
        Expr::Between(between) => {
            make_all_canonical([&mut *between.expr, &mut between.low, &mut between.high], schema)
        }
        Expr::InList(list) if has_floats(&type_of(&list.expr, schema)) => {
            make_all_canonical(list.list.iter_mut().chain([&mut *list.expr]), schema)
        }
        Expr::InSubquery(test) => with_subquery(&mut test.expr, &mut test.subquery),
        Expr::SetComparison(test) => with_subquery(&mut test.expr, &mut test.subquery),
        Expr::Case(case) => {
            let Some(operand) = &mut case.expr else { return Ok(()) };
            let values = case.when_then_expr.iter_mut().map(|(when, _)| &mut **when);
            make_all_canonical(values.chain([&mut **operand]), schema)
        }
        Expr::ScalarFunction(call) if compares(call.func.name()) => {
            make_all_canonical(&mut call.args, schema)
        }
        Expr::AggregateFunction(call) => {
            let name = call.func.name();
            let call = &mut call.params;
            if (call.distinct || compares(name)) && !is_plain_extreme(name, &call.args) {
                make_all_canonical(&mut call.args, schema)?;
            }
            make_all_canonical(sort_keys(&mut call.order_by), schema)
        }
        Expr::WindowFunction(call) => {
            let call = &mut **call;
            let name = call.fun.name();
            let call = &mut call.params;
            if (call.distinct || compares(name)) && !is_plain_extreme(name, &call.args) {
                make_all_canonical(&mut call.args, schema)?;
            }
            make_all_canonical(sort_keys(&mut call.order_by).chain(&mut call.partition_by), schema)
        }
        _ => Ok(()),
    }
}

/// Makes canonical the keys by which one node sorts, groups or joins.
pub(super) fn canonical_keys(mut plan: LogicalPlan) -> Result<LogicalPlan> {
    match &mut plan {
        LogicalPlan::Sort(sort) => {
            make_all_canonical(sort_keys(&mut sort.expr), sort.input.schema())?;
        }
        LogicalPlan::Aggregate(aggregate) => {
            let schema = aggregate.input.schema();
            let key = |key| canonical_column(key, schema).map(Transformed::yes);
            for group in &mut aggregate.group_expr {
                *group = match std::mem::take(group) {
                    sets @ Expr::GroupingSet(_) => sets.map_children(key)?.data,
                    single => key(single)?.data,
                };
            }
        }
        LogicalPlan::Distinct(Distinct::All(input)) => *input = canonical_rows(Arc::clone(input))?,
        LogicalPlan::Distinct(Distinct::On(distinct)) => {
            let order = distinct.sort_expr.iter_mut().flat_map(|keys| sort_keys(keys));
            make_all_canonical(order.chain(&mut distinct.on_expr), distinct.input.schema())?;
        }
        LogicalPlan::RecursiveQuery(query) if query.is_distinct => {
            query.static_term = canonical_rows(Arc::clone(&query.static_term))?;
            query.recursive_term = canonical_rows(Arc::clone(&query.recursive_term))?;
        }
        LogicalPlan::Join(join) => {
            for (left, right) in &mut join.on {
                make_canonical(left, join.left.schema())?;
                make_canonical(right, join.right.schema())?;
                // The keys of `USING` must be columns, and its merging of them is already planned.
                if !matches!((left, right), (Expr::Column(_), Expr::Column(_))) {
                    join.join_constraint = JoinConstraint::On;
                }
            }
        }
        LogicalPlan::Filter(filter) if filter.predicate.contains_outer() => {
            return project_correlated_keys(filter.clone());
        }
        _ => {}
    }
    Ok(plan)
}

/// A subquery that aggregates is grouped by the columns that it equates with outer ones. A key that
/// is computed, as a canonical one is, must therefore become a column first.
fn project_correlated_keys(filter: Filter) -> Result<LogicalPlan> {
    let mut keys = Vec::new();
    let mut conditions = split_conjunction_owned(filter.predicate.clone());
    for condition in &mut conditions {
        let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else {
            continue;
        };
        let (inner, outer) = if left.contains_outer() { (right, left) } else { (left, right) };
        let is_key = outer.contains_outer() && !outer.any_column_refs() && !inner.contains_outer();
        if is_key && !matches!(**inner, Expr::Column(_)) {
            let name = format!("__correlated_key_{}", keys.len());
            keys.push(std::mem::replace(&mut **inner, col(&name)).alias(name));
        }
    }
    let Some(predicate) = conjunction(conditions).filter(|_| !keys.is_empty()) else {
        return Ok(LogicalPlan::Filter(filter));
    };
    let columns = all_columns(&filter.input);
    LogicalPlanBuilder::from(filter.input)
        .project(columns.iter().cloned().chain(keys))?
        .filter(predicate)?
        .project(columns)?
        .build()
}
