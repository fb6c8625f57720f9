use std::collections::HashSet;
use std::ops::Range;

use crate::Result;
use crate::descriptor::TensorDescriptor;
use crate::error::{ensure, invalid};
use crate::wire::{Put, Reader};

/// Where one tensor lies in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IndexEntry {
    /// The tensor's name.
    pub name: String,
    /// The bytes of its descriptor.
    pub descriptor: Range<u64>,
    /// The bytes of its buffers, with the padding between them.
    pub data: Range<u64>,
}

impl IndexEntry {
    /// Decodes this entry's descriptor from the bytes at [`Self::descriptor`].
    pub fn decode_descriptor(&self, bytes: &[u8]) -> Result<TensorDescriptor> {
        let decode = || {
            let length = TensorDescriptor::encoded_length(bytes)?;
            ensure!(length == bytes.len(), "the index and the descriptor disagree on its length");
            TensorDescriptor::decode(bytes)
        };
        decode().map_err(|error| error.in_tensor(&self.name))
    }

    /// The bytes of each buffer, in a file with the given data alignment.
    pub fn buffer_ranges(
        &self,
        descriptor: &TensorDescriptor,
        alignment: u32,
    ) -> Result<Vec<Range<u64>>> {
        let mut start = self.data.start;
        let mut ranges = Vec::with_capacity(descriptor.buffers().len());
        for handle in descriptor.buffers() {
            if handle.byte_size() == 0 {
                ranges.push(self.data.start..self.data.start);
                continue;
            }
            let end = start.checked_add(handle.byte_size()).filter(|&end| end <= self.data.end);
            let end = end.ok_or_else(|| {
                invalid!("its buffers are larger than the index says").in_tensor(&self.name)
            })?;
            ranges.push(start..end);
            start = end.next_multiple_of(alignment.into());
        }
        Ok(ranges)
    }
}

/// Decodes the index of tensors that lie in `region`, and gives them in write order.
pub(super) fn decode(bytes: &[u8], region: Range<u64>) -> Result<Vec<IndexEntry>> {
    let mut reader = Reader::new(bytes, "index");
    let mut entries = Vec::new();
    for _ in 0..reader.read::<u64>()? {
        let name = reader.name()?;
        let (offset, length) = (reader.read::<u64>()?, reader.read::<u32>()?);
        let descriptor = offset..offset.saturating_add(length.into());
        // Writers disagree on the offset of no data, so it is ignored.
        let data = match reader.read::<[u64; 2]>()? {
            [_, 0] => descriptor.end..descriptor.end,
            [offset, length] => offset..offset.saturating_add(length),
        };
        reader.reserved(4)?;
        entries.push(IndexEntry { name, descriptor, data });
    }
    ensure!(reader.remaining() == 0, "the index has bytes past its last entry");
    entries.sort_by_key(|entry| entry.descriptor.start);
    let mut names = HashSet::with_capacity(entries.len());
    let mut free = region.start;
    for IndexEntry { name, descriptor, data } in &entries {
        ensure!(names.insert(name), "the tensor name `{name}` occurs twice");
        ensure!(data.end <= region.end, "tensor `{name}` lies past the end of the data");
        let in_order = free <= descriptor.start && descriptor.end <= data.start;
        ensure!(in_order, "tensor `{name}` overlaps what lies before it");
        free = data.end;
    }
    Ok(entries)
}

pub(super) fn encode(entries: &[IndexEntry], sorted: bool) -> Result<Vec<u8>> {
    let mut entries: Vec<_> = entries.iter().collect();
    if sorted {
        entries.sort_unstable_by_key(|entry| &entry.name);
    }
    let mut out = Vec::new();
    out.put(entries.len() as u64);
    for IndexEntry { name, descriptor, data } in entries {
        out.put_name(name)?;
        out.put(descriptor.start);
        out.put((descriptor.end - descriptor.start) as u32);
        out.put([data.start, data.end - data.start]);
        out.put(0u32);
    }
    Ok(out)
}
