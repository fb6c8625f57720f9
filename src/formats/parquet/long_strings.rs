//! Keeping batches small when their strings are longer than the footer suggests.
//!
//! The `parquet` crate reads a fixed number of rows at a time, and copies a dictionary's entry for
//! each row that uses it. So a column with long entries is read as views, which share them. The
//! batch is then cut by its true size, and the strings are copied a piece at a time.

use std::ops::Range;

use arrow::array::{
    Array, ArrayRef, AsArray, GenericListViewArray, MutableArrayData, OffsetSizeTrait, make_array,
};
use arrow::compute::cast;
use arrow::datatypes::{ArrowNativeType, DataType, FieldRef};
use parquet::basic::{Encoding, Type};
use parquet::file::metadata::ColumnChunkMetaData;

use super::chunks::Chunks;
use super::pages::Pages;
use super::row_limit::check_row;
use crate::Result;
use crate::mapping::tensor_type::{map_children, retyped};
use crate::table::BATCH_BYTES;

/// A batch with more text is halved, which leaves pieces around [`BATCH_BYTES`].
const MAX_TEXT_BYTES: u64 = BATCH_BYTES as u64 * 3 / 2;
/// Views of strings up to this length save too little.
const SHORT_BYTES: u64 = 64;

pub(super) fn needs_views(
    chunk: &ColumnChunkMetaData,
    longest_entry: u64,
    batch_rows: usize,
) -> bool {
    // The lists of one batch may hold all the strings.
    let in_lists = chunk.column_descr().max_rep_level() > 0;
    let strings = if in_lists { chunk.num_values() as u64 } else { batch_rows as u64 };
    longest_entry > SHORT_BYTES && longest_entry.saturating_mul(strings) > MAX_TEXT_BYTES
}

/// The rows that can be read at once from a chunk whose strings repeat the start of the one before.
/// Views cannot share those bytes.
pub(super) fn max_batch_rows(
    chunks: &Chunks,
    chunk: &ColumnChunkMetaData,
    rows: usize,
) -> Result<usize> {
    let has_prefixes = chunk.column_type() == Type::BYTE_ARRAY
        && chunk.encodings().any(|encoding| encoding == Encoding::DELTA_BYTE_ARRAY);
    if !has_prefixes {
        return Ok(rows);
    }
    let strings_per_row = (chunk.num_values() as u64).div_ceil(rows as u64);
    let row_bytes =
        Pages::new(chunks, chunk, None)?.longest_prefix()?.saturating_mul(strings_per_row);
    Ok((MAX_TEXT_BYTES / row_bytes.max(1)).max(1) as usize)
}

pub(super) fn with_views(field: &FieldRef) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Utf8 | DataType::LargeUtf8 => DataType::Utf8View,
        DataType::Binary | DataType::LargeBinary => DataType::BinaryView,
        other => map_children(other, with_views),
    };
    retyped(field, data_type)
}

/// Cuts `rows` of a batch into pieces that have little enough text, or else one row.
pub(super) fn cut(columns: &[ArrayRef], rows: Range<usize>) -> Vec<Range<usize>> {
    let bytes: u64 = columns.iter().map(|column| text_bytes(column, rows.clone())).sum();
    if bytes <= MAX_TEXT_BYTES || rows.len() == 1 {
        return vec![rows];
    }
    let middle = rows.start.midpoint(rows.end);
    [cut(columns, rows.start..middle), cut(columns, middle..rows.end)].concat()
}

/// A piece of a column, in the type that it has without views.
pub(super) fn piece(
    column: &ArrayRef,
    rows: Range<usize>,
    data_type: &DataType,
    file_size: u64,
) -> Result<ArrayRef> {
    if column.data_type() == data_type {
        return Ok(column.slice(rows.start, rows.len()));
    }
    // Text that is in memory already has proved its size.
    let held = column.get_buffer_memory_size() as u64;
    check_row(text_bytes(column, rows.clone()).saturating_sub(held), file_size)?;
    // A cast of a slice of lists would copy the items of the other rows too.
    let data = column.to_data();
    let mut own = MutableArrayData::new(vec![&data], false, rows.len());
    own.try_extend(0, rows.start, rows.end)?;
    Ok(cast(&make_array(own.freeze()), data_type)?)
}

/// The length of all the strings in `rows`, at any depth.
fn text_bytes(array: &dyn Array, rows: Range<usize>) -> u64 {
    let of_views = |views: &[u128]| -> u64 {
        views[rows.clone()].iter().map(|&view| u64::from(view as u32)).sum()
    };
    match array.data_type() {
        DataType::Utf8View => of_views(array.as_string_view().views()),
        DataType::BinaryView => of_views(array.as_binary_view().views()),
        DataType::Utf8 => span(array.as_string::<i32>().offsets(), rows).len() as u64,
        DataType::LargeUtf8 => span(array.as_string::<i64>().offsets(), rows).len() as u64,
        DataType::Binary => span(array.as_binary::<i32>().offsets(), rows).len() as u64,
        DataType::LargeBinary => span(array.as_binary::<i64>().offsets(), rows).len() as u64,
        DataType::List(_) => {
            let lists = array.as_list::<i32>();
            text_bytes(lists.values(), span(lists.offsets(), rows))
        }
        DataType::LargeList(_) => {
            let lists = array.as_list::<i64>();
            text_bytes(lists.values(), span(lists.offsets(), rows))
        }
        DataType::ListView(_) => list_view_text_bytes(array.as_list_view::<i32>(), rows),
        DataType::LargeListView(_) => list_view_text_bytes(array.as_list_view::<i64>(), rows),
        DataType::FixedSizeList(_, size) => {
            let size = *size as usize;
            text_bytes(array.as_fixed_size_list().values(), rows.start * size..rows.end * size)
        }
        DataType::Map(..) => {
            let maps = array.as_map();
            text_bytes(maps.entries(), span(maps.offsets(), rows))
        }
        DataType::Struct(_) => {
            array.as_struct().columns().iter().map(|field| text_bytes(field, rows.clone())).sum()
        }
        _ => 0,
    }
}

fn span<Offset: ArrowNativeType>(offsets: &[Offset], rows: Range<usize>) -> Range<usize> {
    offsets[rows.start].as_usize()..offsets[rows.end].as_usize()
}

fn list_view_text_bytes<Offset: OffsetSizeTrait>(
    lists: &GenericListViewArray<Offset>,
    rows: Range<usize>,
) -> u64 {
    let of_row = |row: usize| {
        let start = lists.offsets()[row].as_usize();
        text_bytes(lists.values(), start..start + lists.sizes()[row].as_usize())
    };
    rows.map(of_row).sum()
}
