//! Operands that DataFusion would give a type that loses something, or none.

use std::sync::Arc;

use arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::functions::expr_fn::encode;
use datafusion::functions_nested::concat::array_concat_udf;
use datafusion::functions_nested::expr_fn::array_length;
use datafusion::logical_expr::WindowFrameBound::{Following, Preceding};
use datafusion::logical_expr::expr::WindowFunctionParams;
use datafusion::logical_expr::{
    BinaryExpr, Cast, Expr, LogicalPlan, LogicalPlanBuilder, Operator, WindowFrameUnits, cast, lit,
};

use super::zones::is_zoned;
use crate::expr::semantics::internal::Internal;
use crate::expr::semantics::{all_columns, type_of};

fn has_time_of_day(interval: &Expr, schema: &DFSchema) -> bool {
    match interval.as_literal() {
        Some(ScalarValue::IntervalMonthDayNano(Some(interval))) => interval.nanoseconds != 0,
        _ => match type_of(interval, schema) {
            DataType::Interval(unit) => unit != IntervalUnit::YearMonth,
            other => matches!(other, DataType::Duration(_)),
        },
    }
}

fn recast(operand: &mut Expr, to: DataType) {
    *operand = cast(std::mem::take(operand), to);
}

pub(super) fn widen(expr: &mut Expr, schema: &DFSchema) {
    match expr {
        // A date would drop the hours that are added to it.
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus | Operator::Minus, right }) => {
            let is_date = |operand: &Expr| type_of(operand, schema) == DataType::Date32;
            let timestamp = DataType::Timestamp(TimeUnit::Microsecond, None);
            if has_time_of_day(right, schema) && is_date(left) {
                recast(left, timestamp);
            } else if is_date(right) && has_time_of_day(left, schema) {
                recast(right, timestamp);
            }
        }
        // As a double, it would lose digits.
        Expr::ScalarFunction(call) if call.name() == "trunc" => {
            if let [number] = &mut call.args[..]
                && type_of(number, schema).is_integer()
            {
                *expr = std::mem::take(number);
            }
        }
        // Nanoseconds reach only from the year 1677 to 2262.
        Expr::Cast(Cast { expr: operand, field }) => {
            if let DataType::Timestamp(TimeUnit::Nanosecond, zone) = field.data_type()
                && type_of(operand, schema) == DataType::Date32
            {
                let wider = DataType::Timestamp(TimeUnit::Microsecond, zone.clone());
                *expr = cast(std::mem::take(operand), wider);
            }
        }
        Expr::ScalarFunction(call) => {
            let types: Vec<_> = call.args.iter().map(|one| type_of(one, schema)).collect();
            match (call.name(), &types[..]) {
                // They would work on the lists' text.
                ("character_length", [list]) if is_list(list) => {
                    *expr = cast(array_length(call.args.remove(0)), DataType::Int64);
                }
                ("concat", _) if types.iter().any(is_list) => call.func = array_concat_udf(),
                ("date_part", [_, DataType::Duration(_)]) => part_of_duration(expr),
                _ => {}
            }
        }
        Expr::WindowFunction(call) => {
            widen_range(&mut call.params, schema);
            // Coercion refuses a struct as a key, and bytes too.
            for key in &mut call.params.order_by {
                if matches!(type_of(&key.expr, schema), DataType::Struct(_)) {
                    let bytes = Internal::OrderKey.call(vec![std::mem::take(&mut key.expr)]);
                    key.expr = encode(bytes, lit("hex"));
                }
            }
        }
        _ => {}
    }
}

fn is_list(data_type: &DataType) -> bool {
    matches!(data_type, DataType::List(_) | DataType::LargeList(_) | DataType::FixedSizeList(..))
}

/// The minutes of a duration are those beyond its whole hours, as they are for an interval.
fn part_of_duration(expr: &mut Expr) {
    let Expr::ScalarFunction(call) = expr else { return };
    let Some(Some(part)) = call.args[0].as_literal().and_then(ScalarValue::try_as_str) else {
        return;
    };
    match part.to_lowercase().trim_end_matches('s') {
        "hour" => *expr = std::mem::take(expr) % lit(24),
        "minute" | "second" | "millisecond" | "microsecond" => {
            recast(&mut call.args[1], DataType::Interval(IntervalUnit::MonthDayNano));
        }
        _ => {}
    }
}

/// In `RANGE 6 PRECEDING`, DataFusion counts months of a date, and casts 6 to a narrow key's type.
fn widen_range(window: &mut WindowFunctionParams, schema: &DFSchema) {
    let frame = &mut window.window_frame;
    let (WindowFrameUnits::Range, [key]) = (frame.units, &mut window.order_by[..]) else { return };
    for bound in [&mut frame.start_bound, &mut frame.end_bound] {
        let (Preceding(ScalarValue::Utf8(Some(offset)))
        | Following(ScalarValue::Utf8(Some(offset)))) = bound
        else {
            continue;
        };
        match type_of(&key.expr, schema) {
            DataType::Date32 | DataType::Date64 | DataType::Timestamp(..)
                if offset.parse::<u64>().is_ok() =>
            {
                offset.push_str(" days");
            }
            narrow if narrow.is_integer() && narrow.primitive_width() < Some(8) => {
                recast(&mut key.expr, DataType::Int64);
            }
            _ => {}
        }
    }
}

/// Beside an instant, a date is midnight in the session's zone. DataFusion would drop the zone.
pub(super) fn dates_as_instants<'a>(
    alternatives: impl IntoIterator<Item = &'a mut Expr>,
    schema: &DFSchema,
) {
    let alternatives: Vec<_> = alternatives.into_iter().collect();
    let mut types = alternatives.iter().map(|one| type_of(one, schema));
    let Some(instant) = types.find(is_zoned) else { return };
    for date in alternatives.into_iter().filter(|one| type_of(one, schema) == DataType::Date32) {
        recast(date, instant.clone());
    }
}

/// The same for the branches of a `UNION`.
pub(super) fn union_dates_as_instants(mut node: LogicalPlan) -> Result<LogicalPlan> {
    let LogicalPlan::Union(union) = &mut node else { return Ok(node) };
    let schemas: Vec<_> = union.inputs.iter().map(|input| Arc::clone(input.schema())).collect();
    for input in &mut union.inputs {
        let mut columns = all_columns(input);
        for (position, (qualifier, field)) in input.schema().iter().enumerate() {
            let mut types = schemas.iter().map(|schema| schema.field(position).data_type());
            if *field.data_type() == DataType::Date32
                && let Some(instant) = types.find(|other| is_zoned(other))
            {
                columns[position] = cast(columns[position].clone(), instant.clone())
                    .alias_qualified(qualifier.cloned(), field.name());
            }
        }
        if columns != all_columns(input) {
            *input = LogicalPlanBuilder::from(Arc::clone(input)).project(columns)?.build()?.into();
        }
    }
    Ok(node)
}
