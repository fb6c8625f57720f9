//! The sizes of arrays.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::DataType;

/// About how many bytes the rows hold. Arrow's own measures count all that a slice was cut from.
pub(crate) fn batch_bytes(batch: &RecordBatch) -> usize {
    batch.columns().iter().map(array_bytes).sum()
}

fn array_bytes(array: &ArrayRef) -> usize {
    let items = |values: &ArrayRef, start: usize, end: usize| {
        4 * array.len() + array_bytes(&values.slice(start, end - start))
    };
    let views = |views: &[u128]| views.iter().map(|&view| 16 + view as u32 as usize).sum();
    match array.data_type() {
        DataType::FixedSizeList(..) => array_bytes(array.as_fixed_size_list().values()),
        DataType::Struct(_) => array.as_struct().columns().iter().map(array_bytes).sum(),
        DataType::List(_) => Some(array.as_list::<i32>()).map_or(0, |list| {
            items(list.values(), list.offsets()[0] as usize, list.offsets()[list.len()] as usize)
        }),
        DataType::LargeList(_) => Some(array.as_list::<i64>()).map_or(0, |list| {
            items(list.values(), list.offsets()[0] as usize, list.offsets()[list.len()] as usize)
        }),
        DataType::Map(..) => Some(array.as_map()).map_or(0, |map| {
            items(
                &(Arc::new(map.entries().clone()) as _),
                map.offsets()[0] as usize,
                map.offsets()[map.len()] as usize,
            )
        }),
        DataType::Utf8View => views(array.as_string_view().views()),
        DataType::BinaryView => views(array.as_binary_view().views()),
        DataType::Dictionary(..) => 4 * array.len(),
        _ => array.to_data().get_slice_memory_size().unwrap_or(0),
    }
}
