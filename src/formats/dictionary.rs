//! One growing dictionary for batches that each bring their own.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array, make_array};
use arrow::compute::{concat, interleave, take};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};

use crate::Result;
use crate::mapping::values::cast;

/// The rows at `places` of `old` and `new`, with the entries of `old` first and in their order.
pub(crate) fn gather_in_order(
    old: &ArrayRef,
    new: &ArrayRef,
    places: &[(usize, usize)],
) -> Result<ArrayRef> {
    let old = old.as_any_dictionary();
    let new = extend(&mut Some(Arc::clone(old.values())), new)?;
    let keys = interleave(&[old.keys(), new.as_any_dictionary().keys()], places)?;
    with_keys(&keys, new.data_type(), new.as_any_dictionary().values())
}

fn with_keys(keys: &ArrayRef, data_type: &DataType, entries: &ArrayRef) -> Result<ArrayRef> {
    let data = keys.to_data().into_builder().data_type(data_type.clone());
    Ok(make_array(data.child_data(vec![entries.to_data()]).build()?))
}

/// Adds the entries that `array` uses to `entries`, in their order, and re-keys it to them.
/// Entries that no row uses are left out, so that what a query removed is not written.
pub(super) fn extend(entries: &mut Option<ArrayRef>, array: &ArrayRef) -> Result<ArrayRef> {
    let given = array.as_any_dictionary();
    let (values, known) =
        (given.values(), entries.clone().unwrap_or_else(|| given.values().slice(0, 0)));
    let mut used = vec![false; values.len()];
    if !values.is_empty() {
        given
            .normalized_keys()
            .into_iter()
            .enumerate()
            .for_each(|(row, key)| used[key] |= array.is_valid(row));
    }
    let converter = RowConverter::new(vec![SortField::new(values.data_type().clone())])?;
    let (old, new) = (
        converter.convert_columns(&[Arc::clone(&known)])?,
        converter.convert_columns(&[Arc::clone(values)])?,
    );
    let mut codes: HashMap<_, u32> = old.iter().zip(0..).collect();
    let (mut added, mut mapping) = (Vec::new(), vec![0; values.len()]);
    for key in (0..values.len()).filter(|&key| used[key]) {
        mapping[key] = *codes.entry(new.row(key)).or_insert_with(|| {
            added.push(key as u32);
            (known.len() + added.len() - 1) as u32
        });
    }
    let all = entries.insert(concat(&[&known, &take(values, &UInt32Array::from(added), None)?])?);
    let keys = take(&UInt32Array::from(mapping), given.keys(), None)?;
    let keys = cast(&keys, given.keys().data_type()).map_err(|_| {
        crate::error::invalid!("its dictionary outgrows its {} keys", given.keys().data_type())
    })?;
    with_keys(&keys, array.data_type(), all)
}
