//! The three parts of a data page.

use parquet::basic::{Encoding, Type};
use parquet::column::page::Page;
use parquet::schema::types::ColumnDescriptor;

use crate::error::invalid;
use crate::{Error, Result};

pub(super) fn truncated() -> Error {
    invalid!("a Parquet page is truncated")
}

/// How many bits a level takes.
pub(super) fn level_bits(max_level: i16) -> usize {
    (i16::BITS - max_level.leading_zeros()) as usize
}

pub(super) struct Sections<'a> {
    pub repetitions: &'a [u8],
    pub definitions: &'a [u8],
    pub values: &'a [u8],
}

impl<'a> Sections<'a> {
    pub fn of(page: &'a Page, leaf: &ColumnDescriptor) -> Result<Self> {
        let mut values = &page.buffer()[..];
        let (repetitions, definitions) = match *page {
            Page::DataPage { num_values, rep_level_encoding, def_level_encoding, .. } => (
                take_levels(&mut values, leaf.max_rep_level(), rep_level_encoding, num_values),
                take_levels(&mut values, leaf.max_def_level(), def_level_encoding, num_values),
            ),
            Page::DataPageV2 { rep_levels_byte_len, def_levels_byte_len, .. } => (
                values.split_off(..rep_levels_byte_len as usize),
                values.split_off(..def_levels_byte_len as usize),
            ),
            Page::DictionaryPage { .. } => (None, None),
        };
        Ok(Self {
            repetitions: repetitions.ok_or_else(truncated)?,
            definitions: definitions.ok_or_else(truncated)?,
            values,
        })
    }
}

fn take_levels<'a>(
    bytes: &mut &'a [u8],
    max_level: i16,
    encoding: Encoding,
    count: u32,
) -> Option<&'a [u8]> {
    let length = if max_level > 0 && encoding == Encoding::RLE {
        bytes::Buf::try_get_u32_le(bytes).ok()? as usize
    } else {
        (count as usize * level_bits(max_level)).div_ceil(8)
    };
    bytes.split_off(..length)
}

/// About how many bytes a value of this leaf decodes to, besides any text.
pub(super) fn value_bytes(leaf: &ColumnDescriptor) -> u64 {
    match leaf.physical_type() {
        Type::BOOLEAN => 1,
        Type::INT32 | Type::FLOAT => 4,
        Type::FIXED_LEN_BYTE_ARRAY => leaf.type_length().max(0) as u64,
        _ => 8,
    }
}
