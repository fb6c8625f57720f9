//! Values of a file's KV section.

use hry_core::file::KvValue;
use hry_core::limits::MAX_KV_ITEMS;

use crate::pointers::{HurrayIoSlice, array, text};
use crate::status::{Failure, Result};
use crate::tags::*;

/// A KV value: a flat tagged struct, in which fields that the kind does not select are ignored.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct HurrayKvValue {
    /// A `HURRAY_KV_*` tag.
    pub kind: u8,
    /// `BOOL`: true unless 0.
    pub boolean: u8,
    /// `ARRAY`: the kind of every item, which is not `ARRAY`.
    pub item_kind: u8,
    /// `INT64`
    pub int64: i64,
    /// `UINT64`
    pub uint64: u64,
    /// `FLOAT64`
    pub float64: f64,
    /// `STRING`, in UTF-8, and `BYTES`.
    pub bytes: HurrayIoSlice,
    /// `ARRAY`: the items.
    pub items: *const HurrayKvValue,
    /// `ARRAY`: their number.
    pub item_count: usize,
}

impl HurrayKvValue {
    pub(crate) unsafe fn to_value(self) -> Result<KvValue> {
        let HurrayIoSlice { ptr, len } = self.bytes;
        Ok(match self.kind {
            HURRAY_KV_STRING => KvValue::String(unsafe { text(ptr, len, "bytes") }?.to_owned()),
            HURRAY_KV_INT64 => KvValue::Int64(self.int64),
            HURRAY_KV_UINT64 => KvValue::Uint64(self.uint64),
            HURRAY_KV_FLOAT64 => KvValue::Float64(self.float64),
            HURRAY_KV_BOOL => KvValue::Bool(self.boolean != 0),
            HURRAY_KV_BYTES => KvValue::Bytes(unsafe { array(ptr, len, "bytes") }?.to_vec()),
            HURRAY_KV_ARRAY if self.item_count > MAX_KV_ITEMS => {
                return Err(Failure::invalid(format!(
                    "an array is past the limit of {MAX_KV_ITEMS} items"
                )));
            }
            HURRAY_KV_ARRAY => {
                let item = |item: &Self| match item.kind {
                    HURRAY_KV_ARRAY => Err(Failure::invalid("an array cannot hold arrays")),
                    _ => unsafe { item.to_value() },
                };
                let items = unsafe { array(self.items, self.item_count, "items") }?;
                KvValue::Array {
                    item_tag: self.item_kind,
                    items: items.iter().map(item).collect::<Result<_>>()?,
                }
            }
            other => return Err(Failure::invalid(format!("unknown KV kind {other}"))),
        })
    }

    /// A view of `value`. The views of an array's items are kept in `arrays`.
    pub(crate) fn borrowing(value: &KvValue, arrays: &mut Vec<Vec<Self>>) -> Self {
        let mut view = Self { kind: value.tag(), ..Self::default() };
        match value {
            KvValue::String(text) => view.bytes = text.as_bytes().into(),
            KvValue::Int64(number) => view.int64 = *number,
            KvValue::Uint64(number) => view.uint64 = *number,
            KvValue::Float64(number) => view.float64 = *number,
            KvValue::Bool(flag) => view.boolean = (*flag).into(),
            KvValue::Bytes(bytes) => view.bytes = bytes[..].into(),
            KvValue::Array { item_tag, items } => {
                let items: Vec<_> =
                    items.iter().map(|item| Self::borrowing(item, arrays)).collect();
                (view.item_kind, view.items, view.item_count) =
                    (*item_tag, items.as_ptr(), items.len());
                arrays.push(items);
            }
        }
        view
    }
}
