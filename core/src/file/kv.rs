use std::collections::HashSet;

use crate::Result;
use crate::error::{ensure, invalid};
use crate::limits::MAX_KV_ITEMS;
use crate::wire::{Put, Reader, check_name};

/// The entries of a KV section, in order.
pub type KvSection = Vec<(String, KvValue)>;

const ARRAY: u8 = 7;

/// A value in the KV section.
#[derive(Clone, Debug, PartialEq)]
pub enum KvValue {
    /// UTF-8 text.
    String(String),
    /// A signed integer.
    Int64(i64),
    /// An unsigned integer.
    Uint64(u64),
    /// A real number.
    Float64(f64),
    /// A boolean.
    Bool(bool),
    /// Opaque bytes.
    Bytes(Vec<u8>),
    /// Values of one of the other types.
    Array {
        /// The [`tag`](Self::tag) of every item, which an empty array has too.
        item_tag: u8,
        /// The items.
        items: Vec<KvValue>,
    },
}

impl KvValue {
    /// The names of the types, in the order of their tags, which start at 1.
    pub const TYPE_NAMES: [&str; 7] =
        ["string", "int64", "uint64", "float64", "bool", "bytes", "array"];

    /// The type's tag on the wire.
    pub fn tag(&self) -> u8 {
        match self {
            Self::String(_) => 1,
            Self::Int64(_) => 2,
            Self::Uint64(_) => 3,
            Self::Float64(_) => 4,
            Self::Bool(_) => 5,
            Self::Bytes(_) => 6,
            Self::Array { .. } => ARRAY,
        }
    }

    fn decode(reader: &mut Reader, tag: u8, items_seen: &mut usize) -> Result<Self> {
        Ok(match tag {
            1 => Self::String(reader.sized().and_then(|bytes| reader.utf8(bytes))?),
            2 => Self::Int64(reader.read()?),
            3 => Self::Uint64(reader.read()?),
            4 => Self::Float64(reader.read()?),
            5 => Self::Bool(reader.boolean("a KV boolean")?),
            6 => Self::Bytes(reader.sized()?.to_vec()),
            ARRAY => {
                let item_tag = reader.read()?;
                check_item_tag(item_tag)?;
                let count = reader.read::<u32>()?;
                *items_seen += count as usize;
                check_item_count(*items_seen)?;
                let items = (0..count).map(|_| Self::decode(reader, item_tag, items_seen));
                Self::Array { item_tag, items: items.collect::<Result<_>>()? }
            }
            _ => return Err(invalid!("unknown KV value type {tag:#04x}")),
        })
    }

    fn encode(&self, out: &mut Vec<u8>) -> Result<()> {
        match self {
            Self::String(text) => out.put_sized(text.as_bytes())?,
            Self::Int64(value) => out.put(*value),
            Self::Uint64(value) => out.put(*value),
            Self::Float64(value) => out.put(*value),
            Self::Bool(value) => out.put(u8::from(*value)),
            Self::Bytes(bytes) => out.put_sized(bytes)?,
            Self::Array { item_tag, items } => {
                check_item_tag(*item_tag)?;
                ensure!(items.iter().all(|item| item.tag() == *item_tag), "a KV array mixes types");
                out.put(*item_tag);
                out.put(items.len() as u32);
                items.iter().try_for_each(|item| item.encode(out))?;
            }
        }
        Ok(())
    }
}

/// Checks that an entry can be written.
pub fn check_kv_entry(key: &str, value: &KvValue) -> Result<()> {
    check_name(key)?;
    value.encode(&mut Vec::new())
}

fn check_item_tag(tag: u8) -> Result<()> {
    ensure!((1..ARRAY).contains(&tag), "a KV array cannot hold values of type {tag:#04x}");
    Ok(())
}

fn check_item_count(count: usize) -> Result<()> {
    ensure!(count <= MAX_KV_ITEMS, "KV arrays are past the limit of {MAX_KV_ITEMS} items");
    Ok(())
}

fn check_unique(entries: &[(String, KvValue)]) -> Result<()> {
    let mut keys = HashSet::new();
    for (key, _) in entries {
        ensure!(keys.insert(key), "the KV key `{key}` occurs twice");
    }
    Ok(())
}

pub(super) fn decode(bytes: &[u8]) -> Result<KvSection> {
    let reader = &mut Reader::new(bytes, "KV section");
    let (mut entries, mut items_seen) = (Vec::new(), 0);
    for _ in 0..reader.read::<u32>()? {
        let (key, tag) = (reader.name()?, reader.read()?);
        entries.push((key, KvValue::decode(reader, tag, &mut items_seen)?));
    }
    ensure!(reader.remaining() == 0, "the KV section has bytes past its last entry");
    check_unique(&entries)?;
    Ok(entries)
}

pub(super) fn encode(entries: &[(String, KvValue)]) -> Result<Vec<u8>> {
    check_unique(entries)?;
    let items = |(_, value): &(_, KvValue)| {
        if let KvValue::Array { items, .. } = value { items.len() } else { 0 }
    };
    check_item_count(entries.iter().map(items).sum())?;
    let mut out = Vec::new();
    out.put(entries.len() as u32);
    for (key, value) in entries {
        out.put_name(key)?;
        out.put(value.tag());
        value.encode(&mut out)?;
    }
    Ok(out)
}
