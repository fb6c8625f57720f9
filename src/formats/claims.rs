//! Bounds on the sizes that Parquet and Arrow files claim.
//!
//! The crates that read these formats allocate first and find out later, and a failed allocation
//! ends the process. So each claim is compared with what the bytes at hand could hold.

use arrow::datatypes::{DataType, Schema};

use crate::Result;
use crate::error::ensure;
use crate::table::{max_row_bytes, row_bytes};

/// A page or buffer that claims no more than this is left for its codec to check.
pub(super) const FREE_DECOMPRESSED_BYTES: u64 = 8 << 20;

/// A NULL of a fixed-size type takes no room in a file and its full size in memory, and planning
/// a query makes one of each column.
pub(super) fn check_schema(schema: &Schema, file_size: u64) -> Result<()> {
    for field in schema.fields() {
        let bytes = largest_null_bytes(field.data_type());
        ensure!(
            bytes <= max_row_bytes(file_size),
            "a row of `{}` would take {bytes} bytes, past the limit for a file of {file_size}",
            field.name()
        );
    }
    Ok(())
}

/// The size of the largest NULL of this type or of any type within it.
pub(super) fn largest_null_bytes(data_type: &DataType) -> u64 {
    children(data_type).into_iter().map(largest_null_bytes).fold(null_bytes(data_type), u64::max)
}

pub(super) fn null_bytes(data_type: &DataType) -> u64 {
    match data_type {
        // Even an item of no size has a validity bit.
        DataType::FixedSizeList(item, size) => {
            null_bytes(item.data_type()).max(1).saturating_mul(*size as u64)
        }
        DataType::Struct(_) | DataType::Union(..) | DataType::RunEndEncoded(..) => {
            children(data_type).into_iter().map(null_bytes).fold(0, u64::saturating_add)
        }
        other => row_bytes(other) as u64,
    }
}

fn children(data_type: &DataType) -> Vec<&DataType> {
    use DataType::*;
    match data_type {
        List(child) | LargeList(child) | ListView(child) | LargeListView(child) => {
            vec![child.data_type()]
        }
        FixedSizeList(child, _) | Map(child, _) | RunEndEncoded(_, child) => {
            vec![child.data_type()]
        }
        Struct(fields) => fields.iter().map(|field| field.data_type()).collect(),
        Union(fields, _) => fields.iter().map(|(_, field)| field.data_type()).collect(),
        Dictionary(_, values) => vec![values],
        _ => Vec::new(),
    }
}
