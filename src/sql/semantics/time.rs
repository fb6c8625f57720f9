//! Comparing dates and timestamps of different units exactly.
//!
//! DataFusion casts the coarser side to the finer unit, which overflows for the year 9999. With a
//! literal it casts that instead, and drops its fraction, so that 12:00:00 equals 12:00:00.5. Here
//! the finer side is rounded in the direction that keeps the answer.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, TimeUnit};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, Cast, Expr, Operator, binary_expr, lit};

use super::floats::is_comparison;
use super::internal::Internal;
use super::type_of;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Rounding {
    Down,
    Up,
    /// A time between two ticks becomes one long before any calendar, which equals no other.
    Exact,
}

pub(crate) fn is_utc(zone: &str) -> bool {
    matches!(zone, "UTC" | "+00:00" | "Etc/UTC")
}

/// The nanoseconds in one tick of a date or timestamp.
pub(crate) fn tick(data_type: &DataType) -> Option<i64> {
    match data_type {
        DataType::Date32 => Some(86_400_000_000_000),
        DataType::Timestamp(TimeUnit::Second, _) => Some(1_000_000_000),
        DataType::Timestamp(TimeUnit::Millisecond, _) => Some(1_000_000),
        DataType::Timestamp(TimeUnit::Microsecond, _) => Some(1_000),
        DataType::Timestamp(TimeUnit::Nanosecond, _) => Some(1),
        _ => None,
    }
}

pub(super) fn round(array: &ArrayRef, to: &DataType, rounding: Rounding) -> Result<ArrayRef> {
    let ratio = tick(to).unwrap_or(1) / tick(array.data_type()).unwrap_or(1);
    let never = if *to == DataType::Date32 { i32::MIN.into() } else { i64::MIN };
    let rounded = |ticks: i64| match rounding {
        Rounding::Up if ticks % ratio != 0 => ticks.div_euclid(ratio) + 1,
        Rounding::Exact if ticks % ratio != 0 => never,
        _ => ticks.div_euclid(ratio),
    };
    let ticks = cast(array, &DataType::Int64)?;
    let ticks: ArrayRef =
        Arc::new(ticks.as_primitive::<Int64Type>().unary::<_, Int64Type>(rounded));
    Ok(cast(&ticks, to)?)
}

/// What `expr` casts to a finer unit, if that is all that it does.
fn widened<'a>(expr: &'a Expr, schema: &DFSchema) -> Option<&'a Expr> {
    let Expr::Cast(Cast { expr: operand, field }) = expr else { return None };
    let DataType::Timestamp(_, new_zone) = field.data_type() else { return None };
    let from = type_of(operand, schema);
    let keeps_instant =
        matches!(from, DataType::Timestamp(_, Some(_))) || new_zone.as_deref().is_none_or(is_utc);
    (keeps_instant && tick(&from)? > tick(field.data_type())?).then_some(operand)
}

fn rounded(fine: Expr, like: &Expr, rounding: Rounding, schema: &DFSchema) -> Result<Expr> {
    let model = lit(ScalarValue::try_new_null(&type_of(like, schema))?);
    Ok(Internal::RoundTime(rounding).call(vec![fine, model]))
}

fn compare(coarse: &Expr, operator: Operator, fine: &Expr, schema: &DFSchema) -> Result<Expr> {
    let rounding = match operator {
        Operator::Gt | Operator::LtEq => Rounding::Down,
        Operator::GtEq | Operator::Lt => Rounding::Up,
        _ => Rounding::Exact,
    };
    Ok(binary_expr(coarse.clone(), operator, rounded(fine.clone(), coarse, rounding, schema)?))
}

pub(super) fn compare_in_coarser_unit(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    // A constant is simply folded, and leaves the column as it is.
    let widened_column = |side| widened(side, schema).filter(|side| side.any_column_refs());
    match &expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_comparison(*op) => {
            match (widened_column(left), widened_column(right), op.swap()) {
                (Some(coarse), ..) => compare(coarse, *op, right, schema),
                (_, Some(coarse), Some(swapped)) => compare(coarse, swapped, left, schema),
                _ => Ok(expr),
            }
        }
        Expr::Between(between) => {
            let Some(coarse) = widened_column(&between.expr) else { return Ok(expr) };
            let from = compare(coarse, Operator::GtEq, &between.low, schema)?;
            let within = from.and(compare(coarse, Operator::LtEq, &between.high, schema)?);
            Ok(if between.negated { !within } else { within })
        }
        Expr::InList(list) => {
            let Some(coarse) = widened_column(&list.expr) else { return Ok(expr) };
            let items =
                list.list.iter().map(|item| rounded(item.clone(), coarse, Rounding::Exact, schema));
            Ok(coarse.clone().in_list(items.collect::<Result<_>>()?, list.negated))
        }
        _ => Ok(expr),
    }
}
