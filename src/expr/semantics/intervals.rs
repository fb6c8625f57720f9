//! Comparing intervals by their length, with 24 hours to a day and 30 days to a month.
//!
//! Arrow compares the months, then the days, then the rest, so 30 hours are less than a day.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit};
use arrow::error::ArrowError;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, cast};

use super::floats::is_comparison;
use super::internal::Internal;
use super::type_of;

const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);
const NANOSECONDS_PER_DAY: i64 = 86_400_000_000_000;

/// The same lengths, as whole days and less than a day.
pub(super) fn in_days(array: &ArrayRef) -> Result<ArrayRef> {
    let normalize = |interval: IntervalMonthDayNano| {
        let days = i64::from(interval.months) * 30
            + i64::from(interval.days)
            + interval.nanoseconds.div_euclid(NANOSECONDS_PER_DAY);
        let too_long = |_| ArrowError::ArithmeticOverflow(format!("{days} days are too many"));
        let rest = interval.nanoseconds.rem_euclid(NANOSECONDS_PER_DAY);
        Ok::<_, ArrowError>(IntervalMonthDayNano::new(0, days.try_into().map_err(too_long)?, rest))
    };
    let intervals = array.as_primitive::<IntervalMonthDayNanoType>();
    Ok(Arc::new(intervals.try_unary::<_, IntervalMonthDayNanoType, _>(normalize)?))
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

pub(super) fn compare_by_length(expr: &mut Expr, schema: &DFSchema) {
    let is_interval = |operand: &Expr| matches!(type_of(operand, schema), DataType::Interval(_));
    let keeps_type =
        |arguments: &[Expr]| arguments.iter().all(|one| type_of(one, schema) == INTERVAL);
    let operands: Vec<&mut Expr> = match expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_comparison(*op) => vec![left, right],
        Expr::Between(between) => vec![&mut between.expr, &mut between.low, &mut between.high],
        Expr::InList(list) if is_interval(&list.expr) => {
            list.list.iter_mut().chain([&mut *list.expr]).collect()
        }
        Expr::ScalarFunction(call)
            if matches!(call.name(), "greatest" | "least") && keeps_type(&call.args) =>
        {
            call.args.iter_mut().collect()
        }
        Expr::AggregateFunction(call)
            if matches!(call.func.name(), "min" | "max") && keeps_type(&call.params.args) =>
        {
            call.params.args.iter_mut().collect()
        }
        Expr::WindowFunction(call) => {
            call.params.order_by.iter_mut().map(|key| &mut key.expr).collect()
        }
        _ => return,
    };
    operands.into_iter().for_each(|operand| by_length(operand, schema));
}

pub(super) fn sort_by_length(mut plan: LogicalPlan) -> LogicalPlan {
    if let LogicalPlan::Sort(sort) = &mut plan {
        sort.expr.iter_mut().for_each(|key| by_length(&mut key.expr, sort.input.schema()));
    }
    plan
}
