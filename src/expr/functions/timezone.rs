//! `timezone(zone, timestamp)`, which is what `AT TIME ZONE` means.
//!
//! An instant gives the time on the zone's clocks, and such a time gives the instant. Arrow's cast
//! fails for a time that a change of clocks repeats or skips. As in DuckDB, a repeated time is here
//! the later instant, and a skipped one is read with the offset from before the change.

use std::sync::Arc;

use arrow::array::timezone::Tz;
use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, TimeUnit};
use chrono::{DateTime, Offset, TimeDelta, TimeZone};
use datafusion::common::{Result, exec_datafusion_err, exec_err, plan_err};
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use crate::expr::kernels::time::tick;
use crate::expr::semantics::internal::map_array;

pub(crate) fn timezone() -> ScalarUDF {
    Timezone { signature: Signature::user_defined(Volatility::Immutable) }.into()
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Timezone {
    signature: Signature,
}

impl ScalarUDFImpl for Timezone {
    fn name(&self) -> &str {
        "timezone"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        let time = match types {
            [_, time @ DataType::Timestamp(..)] => time.clone(),
            [_, _] => DataType::Timestamp(TimeUnit::Microsecond, None),
            _ => return plan_err!("timezone takes a zone and a timestamp"),
        };
        Ok(vec![DataType::Utf8, time])
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        match &types[1] {
            DataType::Timestamp(unit, Some(_)) => Ok(DataType::Timestamp(*unit, None)),
            DataType::Timestamp(unit, None) => Ok(DataType::Timestamp(*unit, Some("UTC".into()))),
            other => plan_err!("timezone takes a timestamp, not {other}"),
        }
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let zone = match &args.args[0] {
            ColumnarValue::Scalar(zone) => zone.try_as_str().flatten(),
            ColumnarValue::Array(_) => None,
        };
        let Some(zone) = zone else { return exec_err!("a time zone must be a constant string") };
        let zone = zone.parse()?;
        map_array(&args.args[1], |times| shift(times, zone, args.return_type()))
    }
}

fn shift(times: &ArrayRef, zone: Tz, to: &DataType) -> Result<ArrayRef> {
    let per_second = 1_000_000_000 / tick(to).unwrap_or(1);
    let to_clock = matches!(to, DataType::Timestamp(_, None));
    let shifted = |ticks: i64| {
        let time = DateTime::from_timestamp(ticks.div_euclid(per_second), 0)?.naive_utc();
        let seconds = if to_clock {
            zone.offset_from_utc_datetime(&time).fix().local_minus_utc()
        } else {
            let offset = match zone.offset_from_local_datetime(&time).latest() {
                Some(offset) => offset,
                None => {
                    zone.offset_from_utc_datetime(&time.checked_sub_signed(TimeDelta::days(1))?)
                }
            };
            -offset.fix().local_minus_utc()
        };
        ticks.checked_add(i64::from(seconds) * per_second)
    };
    let out_of_range = || exec_datafusion_err!("a timestamp is out of range in the zone {zone}");
    let ticks = cast(times, &DataType::Int64)?;
    let ticks = ticks
        .as_primitive::<Int64Type>()
        .try_unary::<_, Int64Type, _>(|ticks| shifted(ticks).ok_or_else(out_of_range))?;
    Ok(cast(&(Arc::new(ticks) as ArrayRef), to)?)
}
