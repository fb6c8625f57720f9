//! The order of structs, lists and intervals.

use arrow::array::{Array, ArrayRef, BinaryArray};
use arrow::compute::{SortOptions, interleave};
use arrow::row::{RowConverter, SortField};
use datafusion::common::Result;

use super::floats;
use super::intervals::{self, INTERVAL};

/// Bytes that are in the order of `values`, and NULL where those are.
pub(crate) fn order_keys(values: &ArrayRef) -> Result<BinaryArray> {
    let values = match *values.data_type() {
        INTERVAL => intervals::in_days(values)?,
        _ => floats::canonical_array(values)?,
    };
    let order = SortOptions { descending: false, nulls_first: false };
    let converter =
        RowConverter::new(vec![SortField::new_with_options(values.data_type().clone(), order)])?;
    let nulls = values.logical_nulls();
    let (offsets, bytes, _) = converter.convert_columns(&[values])?.try_into_binary()?.into_parts();
    Ok(BinaryArray::new(offsets, bytes, nulls))
}

/// In each row, the greatest or the least of `arrays` that is not NULL.
pub(crate) fn extreme(arrays: &[ArrayRef], is_max: bool) -> Result<ArrayRef> {
    let keys = arrays.iter().map(order_keys).collect::<Result<Vec<_>>>()?;
    let pick = |row| {
        let present = (0..keys.len()).filter(|&argument| keys[argument].is_valid(row));
        let key = |&argument: &usize| keys[argument].value(row);
        let chosen = if is_max { present.max_by_key(key) } else { present.min_by_key(key) };
        (chosen.unwrap_or(0), row)
    };
    let picks: Vec<_> = (0..arrays[0].len()).map(pick).collect();
    Ok(interleave(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>(), &picks)?)
}
