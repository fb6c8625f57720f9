//! Operands that DataFusion would give a type that loses something, or none.

use arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, Cast, Expr, Operator, cast};

use crate::expr::semantics::type_of;

fn has_time_of_day(interval: &Expr, schema: &DFSchema) -> bool {
    match interval.as_literal() {
        Some(ScalarValue::IntervalMonthDayNano(Some(interval))) => interval.nanoseconds != 0,
        _ => match type_of(interval, schema) {
            DataType::Interval(unit) => unit != IntervalUnit::YearMonth,
            other => matches!(other, DataType::Duration(_)),
        },
    }
}

/// Whether `text` is a date with hours and minutes alone.
fn lacks_seconds(text: &str) -> bool {
    ["%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M"]
        .into_iter()
        .any(|format| chrono::NaiveDateTime::parse_from_str(text, format).is_ok())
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
        Expr::Cast(Cast { expr: operand, field }) => {
            if let DataType::Timestamp(..) = field.data_type()
                && let Expr::Literal(ScalarValue::Utf8(Some(text)), _) = &mut **operand
                && lacks_seconds(text)
            {
                text.push_str(":00");
            }
        }
        _ => {}
    }
}
