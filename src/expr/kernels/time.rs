//! Dates and timestamps in another unit.

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, TimeUnit};
use datafusion::common::Result;
use std::sync::Arc;

pub(crate) const MICROSECOND: i64 = 1_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Rounding {
    Down,
    Up,
    /// A time between two ticks becomes one long before any calendar, which equals no other.
    Exact,
}

/// The nanoseconds in one tick of a date or timestamp.
pub(crate) fn tick(data_type: &DataType) -> Option<i64> {
    match data_type {
        DataType::Date32 => Some(86_400_000_000_000),
        DataType::Timestamp(TimeUnit::Second, _) => Some(1_000_000_000),
        DataType::Timestamp(TimeUnit::Millisecond, _) => Some(1_000_000),
        DataType::Timestamp(TimeUnit::Microsecond, _) => Some(MICROSECOND),
        DataType::Timestamp(TimeUnit::Nanosecond, _) => Some(1),
        _ => None,
    }
}

pub(crate) fn round(array: &ArrayRef, to: &DataType, rounding: Rounding) -> Result<ArrayRef> {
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
