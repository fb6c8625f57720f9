//! Spelling out dictionary codes of short strings, which is most of a scan of labels.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{UInt8Type, UInt16Type};

/// A copy of this fixed size is one instruction, where `take` calls `memcpy` for each row.
const WIDTH: usize = 16;

/// What `take` gives, or `None` if the entries are long, or a code is null or names no entry.
pub(super) fn expand(entries: &ArrayRef, codes: &ArrayRef) -> Option<ArrayRef> {
    let suits = codes.null_count() == 0 && (entries.len()..1 << 26).contains(&codes.len());
    let padded = |entry: Option<&str>| {
        let (entry, mut bytes) = (entry?.as_bytes(), [0; WIDTH]);
        bytes.get_mut(..entry.len())?.copy_from_slice(entry);
        Some((bytes, entry.len()))
    };
    let entries = entries.as_string_opt::<i32>().filter(|_| suits)?;
    let entries: Vec<_> = entries.iter().map(padded).collect::<Option<_>>()?;
    match codes.as_primitive_opt::<UInt8Type>() {
        Some(codes) => spell(&entries, codes.values()),
        None => spell(&entries, codes.as_primitive_opt::<UInt16Type>()?.values()),
    }
}

fn spell(entries: &[([u8; WIDTH], usize)], codes: &[impl Copy + Into<usize>]) -> Option<ArrayRef> {
    let longest = entries.iter().map(|entry| entry.1).max()?;
    let (mut bytes, mut offsets, mut end) =
        (vec![0; codes.len() * longest + WIDTH], vec![0; codes.len() + 1], 0);
    for (offset, &code) in offsets[1..].iter_mut().zip(codes) {
        let (entry, length) = entries.get(code.into())?;
        bytes[end..end + WIDTH].copy_from_slice(entry);
        end += length;
        *offset = end as i32;
    }
    bytes.truncate(end);
    Some(Arc::new(
        StringArray::try_new(OffsetBuffer::new(offsets.into()), bytes.into(), None).ok()?,
    ))
}
