//! Just enough of Thrift's compact protocol to see the sizes that the `parquet` crate trusts.

use super::runs::take_varint;
use crate::error::{ensure, invalid};
use crate::{Error, Result};

/// The `parquet` crate recurses into a schema. A list or a map is two levels of it.
const MAX_SCHEMA_DEPTH: usize = 100;
/// Parquet's own structures nest far less deeply.
const MAX_SKIPPED_DEPTH: usize = 16;

// The types of values.
const TRUE: u8 = 1;
const FALSE: u8 = 2;
const BYTE: u8 = 3;
const I16: u8 = 4;
const I64: u8 = 6;
const DOUBLE: u8 = 7;
const BINARY: u8 = 8;
const LIST: u8 = 9;
const STRUCT: u8 = 12;

// The fields of `FileMetaData`, `SchemaElement` and `PageHeader` in parquet.thrift.
const VERSION: i16 = 1;
const SCHEMA: i16 = 2;
const NUM_ROWS: i16 = 3;
const ROW_GROUPS: i16 = 4;
const NUM_CHILDREN: i16 = 5;
const UNCOMPRESSED_PAGE_SIZE: i16 = 2;

fn damaged() -> Error {
    invalid!("it is truncated or damaged: its Parquet metadata cannot be parsed")
}

/// Checks a footer up to its count of row groups. The crate checks the lists after that itself.
pub(super) fn check_footer(footer: &[u8]) -> Result<()> {
    let mut input = Input(footer);
    let mut id = 0;
    while let Some(kind) = input.field(&mut id)? {
        match id {
            VERSION | NUM_ROWS => _ = input.integer(kind)?,
            SCHEMA => check_schema(&mut input, kind)?,
            ROW_GROUPS => return input.list(kind).map(drop),
            _ => input.skip(kind, 0)?,
        }
    }
    Ok(())
}

/// A schema is a tree, listed depth first, in which each element counts its children.
fn check_schema(input: &mut Input, kind: u8) -> Result<()> {
    let (elements, _) = input.list(kind)?;
    // How many more children each ancestor of the next element has.
    let mut awaited: Vec<u64> = Vec::new();
    for later_elements in (0..elements).rev() {
        let children = input.num_children()?;
        ensure!(
            children <= later_elements,
            "it is damaged: a group in its schema claims {children} fields"
        );
        if let Some(siblings) = awaited.last_mut() {
            *siblings -= 1;
        }
        awaited.push(children);
        ensure!(
            awaited.len() <= MAX_SCHEMA_DEPTH,
            "its schema is nested past the limit of {MAX_SCHEMA_DEPTH} levels"
        );
        while awaited.last() == Some(&0) {
            awaited.pop();
        }
    }
    Ok(())
}

/// The size that the page with this header claims to decompress to.
pub(super) fn uncompressed_page_size(header: &[u8]) -> Result<u64> {
    let mut input = Input(header);
    let mut id = 0;
    while let Some(kind) = input.field(&mut id)? {
        // Only numbers come before it.
        let number = input.integer(kind)?;
        if id == UNCOMPRESSED_PAGE_SIZE {
            return Ok(number.cast_unsigned());
        }
    }
    Err(damaged())
}

struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn take(&mut self, length: u64) -> Result<&[u8]> {
        self.0.split_off(..length as usize).ok_or_else(damaged)
    }

    fn varint(&mut self) -> Result<u64> {
        take_varint(&mut self.0).ok_or_else(damaged)
    }

    fn integer(&mut self, kind: u8) -> Result<i64> {
        ensure!(matches!(kind, I16..=I64), "{}", damaged());
        let zigzag = self.varint()?;
        Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// Moves `id` on to the next field of a struct and gives its type, or `None` after the last.
    fn field(&mut self, id: &mut i16) -> Result<Option<u8>> {
        let header = self.take(1)?[0];
        let kind = header & 0xF;
        if kind == 0 {
            return Ok(None);
        }
        *id = match header >> 4 {
            0 => self.integer(I16)? as i16,
            step => id.wrapping_add(step.into()),
        };
        Ok(Some(kind))
    }

    /// The length of a list and the type of its items, each of which takes at least a byte.
    fn list(&mut self, kind: u8) -> Result<(u64, u8)> {
        ensure!(kind == LIST, "{}", damaged());
        let header = self.take(1)?[0];
        let length = match header >> 4 {
            15 => self.varint()?,
            short => short.into(),
        };
        ensure!(
            length <= self.0.len() as u64,
            "it is damaged: a list in its footer claims {length} items in {} bytes",
            self.0.len()
        );
        Ok((length, header & 0xF))
    }

    /// Reads a whole element of a schema.
    fn num_children(&mut self) -> Result<u64> {
        let mut children = 0;
        let mut id = 0;
        while let Some(kind) = self.field(&mut id)? {
            if id == NUM_CHILDREN {
                children = self.integer(kind)?.cast_unsigned();
            } else {
                self.skip(kind, 0)?;
            }
        }
        Ok(children)
    }

    fn skip(&mut self, kind: u8, depth: usize) -> Result<()> {
        ensure!(depth <= MAX_SKIPPED_DEPTH, "{}", damaged());
        match kind {
            TRUE | FALSE => {}
            BYTE => _ = self.take(1)?,
            I16..=I64 => _ = self.varint()?,
            DOUBLE => _ = self.take(8)?,
            BINARY => {
                let length = self.varint()?;
                self.take(length)?;
            }
            LIST => {
                let (length, item) = self.list(kind)?;
                // Only a field has its truth in its header.
                let item = item.max(BYTE);
                (0..length).try_for_each(|_| self.skip(item, depth + 1))?;
            }
            STRUCT => {
                while let Some(kind) = self.field(&mut 0)? {
                    self.skip(kind, depth + 1)?;
                }
            }
            _ => return Err(damaged()),
        }
        Ok(())
    }
}
