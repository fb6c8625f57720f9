//! The lengths of intervals.

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit};
use arrow::error::ArrowError;
use datafusion::common::Result;
use std::sync::Arc;

pub(crate) const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);
const NANOSECONDS_PER_DAY: i64 = 86_400_000_000_000;

/// The same lengths, as whole days and less than a day.
pub(crate) fn in_days(array: &ArrayRef) -> Result<ArrayRef> {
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
