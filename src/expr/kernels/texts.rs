//! Text in the spelling that Arrow can cast.

use arrow::array::{ArrayRef, AsArray, StringViewArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::common::Result;
use std::borrow::Cow;
use std::sync::Arc;

/// What some text is about to be cast to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reading {
    Integer,
    /// A date or a timestamp without a zone, for which an offset in the text does not count.
    Clock,
    Instant,
}

/// Up to here, a double holds every integer.
const EXACT_DOUBLES: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

pub(crate) fn respell(texts: &ArrayRef, reading: Reading) -> Result<ArrayRef> {
    let respell_one = |text| match reading {
        Reading::Integer => integer(text),
        _ => time(text, reading == Reading::Instant),
    };
    let views = cast(texts, &DataType::Utf8View)?;
    let views = views.as_string_view();
    if views.iter().flatten().all(|text| respell_one(text) == text) {
        return Ok(Arc::clone(texts));
    }
    let respelled: StringViewArray = views.iter().map(|text| text.map(respell_one)).collect();
    Ok(cast(&respelled, texts.data_type())?)
}

/// `1.0` and `1e2` are integers, and `1.5` is rounded to one.
fn integer(text: &str) -> Cow<'_, str> {
    let text = text.trim();
    let number = text.contains(['.', 'e', 'E']).then(|| text.parse::<f64>().ok()).flatten();
    match number.filter(|number| number.abs() < EXACT_DOUBLES) {
        Some(number) => (number.round() as i64).to_string().into(),
        None => text.into(),
    }
}

/// Takes slashes in a date that starts with its year, and a time without seconds.
fn time(text: &str, keeps_offset: bool) -> Cow<'_, str> {
    let text = text.trim();
    let (date, rest) = text.split_once([' ', 'T']).unwrap_or((text, ""));
    let clock_end = rest.find(|c: char| !c.is_ascii_digit() && !":.".contains(c));
    let (clock, offset) = rest.split_at(clock_end.unwrap_or(rest.len()));
    let has_slashes = date.find('/') == Some(4);
    let lacks_seconds = clock.matches(':').count() == 1;
    let drops_offset =
        !keeps_offset && !clock.is_empty() && offset.trim_start().starts_with(['+', '-']);
    if !has_slashes && !lacks_seconds && !drops_offset {
        return text.into();
    }
    let date = if has_slashes { date.replace('/', "-") } else { date.to_owned() };
    let seconds = if lacks_seconds { ":00" } else { "" };
    let offset = if drops_offset { "" } else { offset };
    format!("{date} {clock}{seconds}{offset}").trim_end().to_owned().into()
}
