//! Comparing intervals by their length, with 24 hours to a day and 30 days to a month.
//!
//! Arrow compares the months, then the days, then the rest, so 30 hours are less than a day.
//! Only keys are changed: a result that was a month stays a month.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, JoinConstraint, Result};
use datafusion::functions_aggregate::first_last::first_value;
use datafusion::logical_expr::utils::grouping_set_to_exprlist;
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Distinct, Expr, LogicalPlan, LogicalPlanBuilder, cast, ident, when,
};

use super::floats::is_comparison;
use super::internal::Internal;
use super::{all_columns, type_of};
use crate::expr::kernels::intervals::INTERVAL;

fn is_interval(expr: &Expr, schema: &DFSchema) -> bool {
    matches!(type_of(expr, schema), DataType::Interval(_))
}

fn by_length(operand: &mut Expr, schema: &DFSchema) {
    match type_of(operand, schema) {
        INTERVAL => Internal::InDays.wrap(operand),
        DataType::Interval(_) => {
            *operand = Internal::InDays.call(vec![cast(std::mem::take(operand), INTERVAL)]);
        }
        _ => {}
    }
}

pub(super) fn compare_by_length(expr: &mut Expr, schema: &DFSchema) -> Result<()> {
    let operands: Vec<&mut Expr> = match expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_comparison(*op) => vec![left, right],
        Expr::Between(between) => vec![&mut between.expr, &mut between.low, &mut between.high],
        Expr::InList(list) if is_interval(&list.expr, schema) => {
            list.list.iter_mut().chain([&mut *list.expr]).collect()
        }
        Expr::InSubquery(test) if is_interval(&test.expr, schema) => {
            let rows = &mut test.subquery.subquery;
            let mut value = all_columns(rows).remove(0);
            by_length(&mut value, rows.schema());
            let lengths = LogicalPlanBuilder::from(Arc::clone(rows))
                .project([value.alias_qualified(Some("__lengths"), "__length")]);
            *rows = lengths?.build()?.into();
            vec![&mut test.expr]
        }
        Expr::Case(case) if case.expr.is_some() => {
            let values = case.when_then_expr.iter_mut().map(|(when, _)| when);
            values.chain(&mut case.expr).map(|value| &mut **value).collect()
        }
        Expr::AggregateFunction(call) => {
            let counts_distinct = call.params.distinct && call.func.name() == "count";
            let arguments = call.params.args.iter_mut().filter(|_| counts_distinct);
            call.params.order_by.iter_mut().map(|key| &mut key.expr).chain(arguments).collect()
        }
        Expr::WindowFunction(call) => {
            let call = &mut call.params;
            call.order_by
                .iter_mut()
                .map(|key| &mut key.expr)
                .chain(&mut call.partition_by)
                .collect()
        }
        _ => Vec::new(),
    };
    operands.into_iter().for_each(|operand| by_length(operand, schema));
    Ok(())
}

/// Makes lengths of the keys by which one node sorts, groups or joins.
pub(super) fn keys_by_length(mut plan: LogicalPlan) -> Result<LogicalPlan> {
    match &mut plan {
        LogicalPlan::Sort(sort) => {
            sort.expr.iter_mut().for_each(|key| by_length(&mut key.expr, sort.input.schema()));
        }
        LogicalPlan::Distinct(Distinct::On(distinct)) => {
            let order = distinct.sort_expr.iter_mut().flatten().map(|key| &mut key.expr);
            let keys = order.chain(&mut distinct.on_expr);
            keys.for_each(|key| by_length(key, distinct.input.schema()));
        }
        LogicalPlan::Distinct(Distinct::All(input)) => {
            let columns = all_columns(input);
            if columns.iter().any(|column| is_interval(column, input.schema())) {
                return group_by_length(&Aggregate::try_new(
                    Arc::clone(input),
                    columns,
                    Vec::new(),
                )?);
            }
        }
        LogicalPlan::Aggregate(aggregate) => {
            let keys = grouping_set_to_exprlist(&aggregate.group_expr)?;
            if keys.iter().any(|key| is_interval(key, aggregate.input.schema())) {
                return group_by_length(aggregate);
            }
        }
        LogicalPlan::Join(join) => {
            for (left, right) in &mut join.on {
                if is_interval(left, join.left.schema()) {
                    by_length(left, join.left.schema());
                    by_length(right, join.right.schema());
                    join.join_constraint = JoinConstraint::On;
                }
            }
        }
        _ => {}
    }
    Ok(plan)
}

/// Groups by lengths, and shows for each group one of the intervals that it has.
fn group_by_length(aggregate: &Aggregate) -> Result<LogicalPlan> {
    let schema = aggregate.input.schema();
    let keys = grouping_set_to_exprlist(&aggregate.group_expr)?;
    let length_name = |position: usize| format!("__length_{position}");
    let as_length = |key: Expr| {
        let position = keys.iter().position(|known| **known == key);
        let Some(position) = position.filter(|_| is_interval(&key, schema)) else {
            return Ok(Transformed::no(key));
        };
        let mut length = key.unalias();
        by_length(&mut length, schema);
        Ok(Transformed::yes(length.alias(length_name(position))))
    };
    let groups = aggregate.group_expr.iter().cloned().map(|group| match group {
        Expr::GroupingSet(_) => Ok(group.map_children(as_length)?.data),
        single => Ok(as_length(single)?.data),
    });

    let mut calls = aggregate.aggr_expr.clone();
    let mut columns: Vec<_> = aggregate.schema.columns().into_iter().map(Expr::Column).collect();
    for (position, key) in keys.iter().enumerate().filter(|(_, key)| is_interval(key, schema)) {
        let example = format!("__interval_{position}");
        calls.push(first_value(Expr::clone(key).unalias(), Vec::new()).alias(&example));
        // A grouping set that leaves the key out shows NULL.
        let shown = when(ident(length_name(position)).is_not_null(), ident(example)).end()?;
        let (qualifier, field) = aggregate.schema.qualified_field(position);
        columns[position] = shown.alias_qualified(qualifier.cloned(), field.name());
    }
    let groups = groups.collect::<Result<_>>()?;
    let grouped = Aggregate::try_new(Arc::clone(&aggregate.input), groups, calls)?;
    LogicalPlanBuilder::from(LogicalPlan::Aggregate(grouped)).project(columns)?.build()
}
