//! The keys by which `TABLESAMPLE` picks rows.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::UInt64Type;

/// SplitMix64's finalizer, which maps the integers one to one.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ (bits >> 31)
}

pub(crate) fn keys(seed: u64, rows: &ArrayRef) -> ArrayRef {
    let start = mix(seed);
    let key = |row: u64| mix(start.wrapping_add(row.wrapping_mul(0x9E37_79B9_7F4A_7C15)));
    Arc::new(rows.as_primitive::<UInt64Type>().unary::<_, UInt64Type>(key))
}
