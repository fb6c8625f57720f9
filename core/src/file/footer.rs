use std::ops::Range;

use super::{HEADER_LENGTH, Header, IndexEntry, KvSection, index, kv};
use crate::descriptor::MAGIC;
use crate::error::{ensure, invalid};
use crate::limits::MAX_SECTION_BYTES;
use crate::wire::{Put, Reader};
use crate::{Result, crc32c};

/// The length of the trailer, which ends the file.
pub const TRAILER_LENGTH: usize = 40;

/// The outcome of parsing with the bytes at hand.
#[derive(Debug)]
pub enum Step<T> {
    /// Fetch this range, which ends where the tail began, put it in front, and call again.
    Need(Range<u64>),
    /// The result.
    Done(T),
}

/// All that a file says about itself outside its tensors.
#[derive(Clone, Debug, PartialEq)]
pub struct Footer {
    /// The header.
    pub header: Header,
    /// The tensors in write order, whatever the order of the index.
    pub entries: Vec<IndexEntry>,
    /// The KV section.
    pub kv: KvSection,
    /// The CRC-32C of the index, as computed here.
    pub index_crc: u32,
}

impl Footer {
    /// Parses a file of `size` bytes that starts with `head` and ends with `tail`.
    pub fn parse(size: u64, head: &[u8], tail: &[u8]) -> Result<Step<Self>> {
        let header = Header::decode(head)?;
        let whole = size >= (HEADER_LENGTH + TRAILER_LENGTH) as u64 && tail.len() as u64 <= size;
        ensure!(whole, "the file is truncated: it is too short to have a trailer");
        let tail_start = size - tail.len() as u64;
        let trailer_start = size - TRAILER_LENGTH as u64;
        let Some(trailer) = tail.last_chunk() else {
            return Ok(Step::Need(trailer_start..tail_start));
        };
        let trailer = Trailer::decode(trailer, trailer_start)?;
        let start = trailer.kv.as_ref().map_or(u64::MAX, |kv| kv.start).min(trailer.index.start);
        if start < tail_start {
            ensure!(size - start <= 2 * MAX_SECTION_BYTES, "the footer is past the size limit");
            return Ok(Step::Need(start..tail_start));
        }
        let section = |range: Range<u64>| {
            &tail[(range.start - tail_start) as usize..(range.end - tail_start) as usize]
        };
        let index = section(trailer.index);
        let index_crc = crc32c(index);
        let expected = if header.has_index_crc { index_crc } else { 0 };
        ensure!(trailer.index_crc == expected, "the index is damaged: its checksum does not match");
        Ok(Step::Done(Self {
            header,
            entries: index::decode(index, header.first_descriptor_offset..start)?,
            kv: trailer.kv.map(|range| kv::decode(section(range))).transpose()?.unwrap_or_default(),
            index_crc,
        }))
    }
}

pub(super) struct Trailer {
    pub index: Range<u64>,
    pub kv: Option<Range<u64>>,
    pub index_crc: u32,
}

impl Trailer {
    fn decode(bytes: &[u8; TRAILER_LENGTH], start: u64) -> Result<Self> {
        ensure!(bytes.ends_with(&MAGIC), "the file is truncated: it does not end with a trailer");
        let mut reader = Reader::new(bytes, "trailer");
        let [index_offset, index_length, kv_offset] = reader.read::<[u64; 3]>()?;
        let [kv_length, index_crc] = reader.read::<[u32; 2]>()?;
        reader.reserved(4)?;
        let section = |what: &str, offset: u64, length: u64| {
            check_section(what, length)?;
            Some(offset..offset.saturating_add(length))
                .filter(|range| range.start >= HEADER_LENGTH as u64 && range.end <= start)
                .ok_or_else(|| invalid!("the {what} lies outside the file"))
        };
        Ok(Self {
            index: section("index", index_offset, index_length)?,
            kv: (kv_offset != 0 || kv_length != 0)
                .then(|| section("KV section", kv_offset, kv_length.into()))
                .transpose()?,
            index_crc,
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        let kv = self.kv.clone().unwrap_or_default();
        let mut out = Vec::new();
        out.put([self.index.start, self.index.end - self.index.start, kv.start]);
        out.put([(kv.end - kv.start) as u32, self.index_crc, 0]);
        out.put(MAGIC);
        out
    }
}

pub(super) fn check_section(what: &str, length: u64) -> Result<()> {
    ensure!(
        length <= MAX_SECTION_BYTES,
        "the {what} has {length} bytes, past the limit of {MAX_SECTION_BYTES}"
    );
    Ok(())
}
