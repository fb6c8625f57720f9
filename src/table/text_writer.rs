//! Strings and binary values: as a dictionary while they repeat enough, and otherwise end to end.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use hry_core::ElementType;
use indexmap::IndexSet;

use super::leaf::{Collector, Offsets, Shared, Sink};
use super::storage::Form;
use crate::Result;
use crate::store::{Spool, SpoolSpace};

const NULL_CODE: u32 = u32::MAX;
/// The memory that a dictionary may take if it only saves space, and if it is the column's type.
const MAX_DICTIONARY_BYTES: [usize; 2] = [2 << 20, 32 << 20];
/// What an entry takes in memory beyond its bytes.
const ENTRY_OVERHEAD: usize = 48;

struct Dictionary {
    entries: IndexSet<Box<[u8]>, foldhash::fast::RandomState>,
    used: Vec<bool>,
    memory: usize,
    /// The part of `memory` that the budget knows of.
    charged: usize,
    codes: Spool,
    space: Arc<SpoolSpace>,
}

impl Dictionary {
    fn intern(&mut self, value: &[u8]) -> u32 {
        let code = self.entries.get_index_of(value).unwrap_or_else(|| {
            self.memory += value.len() + ENTRY_OVERHEAD;
            self.used.push(false);
            self.entries.insert_full(value.into()).0
        });
        code as u32
    }

    /// The codes of `array`, unless they would take the dictionary past `limit` bytes.
    fn encode(&mut self, array: &ArrayRef, limit: usize) -> Result<Option<Vec<u32>>> {
        // Taking a given dictionary's entries in its order keeps the order of categories.
        let given = array.as_any_dictionary_opt().filter(|given| !given.values().is_empty());
        let values = cast(given.map_or(array, |given| given.values()), &DataType::LargeBinary)?;
        let mut codes = Vec::with_capacity(values.len());
        for value in values.as_binary::<i64>() {
            codes.push(value.map_or(NULL_CODE, |value| self.intern(value)));
            if self.memory > limit {
                return Ok(None);
            }
        }
        if let Some(given) = given {
            let code = |(row, key): (usize, usize)| {
                if array.is_valid(row) { codes[key] } else { NULL_CODE }
            };
            codes = given.normalized_keys().into_iter().enumerate().map(code).collect();
        }
        Ok(Some(codes))
    }
}

impl Drop for Dictionary {
    fn drop(&mut self) {
        self.space.account(self.charged, 0);
    }
}

/// The lengths of a column's values, by which readers size their batches. Long values often come
/// together, so the mean of the whole column would be too low.
#[derive(Default)]
struct Lengths {
    count: u64,
    current_stretch: u64,
    greatest_stretch: u64,
}

impl Lengths {
    const STRETCH: u64 = 8192;

    fn push(&mut self, length: usize) {
        if self.count.is_multiple_of(Self::STRETCH) {
            self.current_stretch = 0;
        }
        self.count += 1;
        self.current_stretch += length as u64;
        self.greatest_stretch = self.greatest_stretch.max(self.current_stretch);
    }

    fn greatest_mean(&self) -> u64 {
        self.greatest_stretch / self.count.clamp(1, Self::STRETCH)
    }
}

pub(super) struct TextWriter {
    /// Whether the column's Arrow type is a dictionary.
    typed: bool,
    dictionary: Option<Dictionary>,
    offsets: Offsets,
    bytes: Sink,
}

impl TextWriter {
    pub fn new(data_type: &DataType, shared: &Shared) -> Result<Self> {
        let dictionary = Dictionary {
            entries: IndexSet::default(),
            used: Vec::new(),
            memory: 0,
            charged: 0,
            codes: Spool::new(&shared.space),
            space: Arc::clone(&shared.space),
        };
        let typed = matches!(data_type, DataType::Dictionary(..));
        Ok(Self {
            typed,
            dictionary: Some(dictionary),
            offsets: Offsets::new(shared)?,
            bytes: Sink::new(shared),
        })
    }

    pub fn append(&mut self, array: &ArrayRef, shared: &Shared) -> Result<()> {
        if let Some(dictionary) = &mut self.dictionary {
            let codes = dictionary.encode(array, MAX_DICTIONARY_BYTES[usize::from(self.typed)])?;
            let charged = std::mem::replace(&mut dictionary.charged, dictionary.memory);
            let affordable = dictionary.space.account(charged, dictionary.memory)
                || dictionary.memory < 64 << 10;
            if let Some(codes) = codes.filter(|_| affordable || self.typed) {
                codes
                    .iter()
                    .filter(|&&code| code != NULL_CODE)
                    .for_each(|&code| dictionary.used[code as usize] = true);
                return dictionary.codes.append(bytemuck::cast_slice(&codes));
            }
            self.expand()?;
        }
        let array = cast(array, &DataType::LargeBinary)?;
        let array = array.as_binary::<i64>();
        self.offsets
            .append(array.iter().map(|value| value.map_or(0, |value| value.len() as u64)))?;
        let valid =
            array.nulls().map_or(vec![(0, array.len())], |nulls| nulls.valid_slices().collect());
        let offset = |row: usize| array.value_offsets()[row] as usize;
        valid.into_iter().try_for_each(|(start, end)| {
            self.bytes.append(&array.value_data()[offset(start)..offset(end)], Some(shared))
        })
    }

    /// Appends empty values.
    pub fn append_filler(&mut self, count: u64) -> Result<()> {
        match &mut self.dictionary {
            Some(dictionary) => {
                (0..count).try_for_each(|_| dictionary.codes.append(&NULL_CODE.to_le_bytes()))
            }
            None => self.offsets.append((0..count).map(|_| 0)),
        }
    }

    /// Gives up the dictionary, and writes out the values that it stood for.
    fn expand(&mut self) -> Result<()> {
        let Some(dictionary) = self.dictionary.take() else { return Ok(()) };
        for piece in dictionary.codes.pieces() {
            let piece = piece?;
            let values = piece.typed_data::<u32>().iter().map(|&code| {
                dictionary.entries.get_index(code as usize).map_or(&[][..], |entry| entry)
            });
            self.store(values)?;
        }
        Ok(())
    }

    fn store<'a>(&mut self, mut values: impl Iterator<Item = &'a [u8]> + Clone) -> Result<()> {
        self.offsets.append(values.clone().map(|value| value.len() as u64))?;
        values.try_for_each(|value| self.bytes.append(value, None))
    }

    pub fn finish(
        mut self,
        at: (&str, &str),
        shape: &[u64],
        shared: &Shared,
        out: &mut Collector,
    ) -> Result<Form> {
        let distinct = self
            .dictionary
            .as_ref()
            .map_or(0, |dictionary| dictionary.used.iter().filter(|&&used| used).count());
        if distinct == 0 || (!self.typed && 2 * distinct as u64 > shape.iter().product()) {
            self.expand()?;
        }
        let mut codes = None;
        let mut lengths = Lengths::default();
        if let Some(dictionary) = self.dictionary.take() {
            // Entries that no row refers to are dropped, so nothing filtered out is in the file.
            let kept = dictionary.entries.iter().zip(&dictionary.used).filter(|(_, used)| **used);
            self.store(kept.map(|(entry, _)| &**entry))?;
            let ranks: Vec<u32> = dictionary
                .used
                .iter()
                .scan(0, |next, &used| Some(std::mem::replace(next, *next + u32::from(used))))
                .collect();
            let code_type = [ElementType::Uint8, ElementType::Uint16]
                .into_iter()
                .find(|ty| distinct <= 1 << ty.bits());
            let (code_type, mut sink) =
                (code_type.unwrap_or(ElementType::Uint32), Sink::new(shared));
            for piece in dictionary.codes.pieces() {
                let piece = piece?;
                for &code in piece.typed_data::<u32>() {
                    lengths.push(
                        dictionary.entries.get_index(code as usize).map_or(0, |entry| entry.len()),
                    );
                }
                let ranked = piece
                    .typed_data::<u32>()
                    .iter()
                    .map(|&code| ranks.get(code as usize).map_or(0, |&rank| rank));
                let bytes: Vec<u8> = ranked
                    .flat_map(|code| {
                        code.to_le_bytes().into_iter().take(code_type.bits() as usize / 8)
                    })
                    .collect();
                sink.append(&bytes, None)?;
            }
            codes = Some(out.add_dense(
                (at.0, &format!("{}:codes", at.1)),
                code_type,
                shape,
                None,
                sink,
            )?);
        }
        let offsets = self.offsets.finish(at, out)?;
        let bytes = out.add_dense(
            (at.0, &format!("{}:bytes", at.1)),
            ElementType::Uint8,
            &[self.bytes.len()],
            None,
            self.bytes,
        )?;
        Ok(match codes {
            Some(codes) => Form::Dictionary {
                codes,
                offsets,
                bytes,
                value_bytes: Some(lengths.greatest_mean()),
            },
            None => Form::Bytes { offsets, bytes },
        })
    }
}
