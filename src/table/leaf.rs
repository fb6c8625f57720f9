//! The tensors of a table while they grow, and the names that they end up with.

use std::collections::HashSet;
use std::io::Write;
use std::sync::Arc;

use arrow::array::BooleanBufferBuilder;
use arrow::buffer::BooleanBuffer;
use hry_core::descriptor::{Statistics, TensorDescriptor};
use hry_core::{ElementType, Shape};
use parking_lot::Mutex;

use super::file_writer::Checksummed;
use crate::Result;
use crate::store::{Spool, SpoolSpace, StagedWriter};

/// The first buffer to grow to this size is the widest, and is written in its final place.
const IN_PLACE_BYTES: u64 = 4 << 20;
static ZEROS: [u8; 1 << 16] = [0; 1 << 16];

/// What the columns of one file share.
pub(super) struct Shared {
    pub space: Arc<SpoolSpace>,
    /// The start of the file's data, until a buffer takes it.
    pub first_place: Mutex<Option<StagedWriter>>,
}

/// The bytes of one buffer.
pub(super) enum Sink {
    Spooled(Spool),
    InPlace(Box<Checksummed<StagedWriter>>),
}

impl Sink {
    pub fn new(shared: &Shared) -> Self {
        Self::Spooled(Spool::new(&shared.space))
    }

    pub fn len(&self) -> u64 {
        match self {
            Self::Spooled(spool) => spool.len(),
            Self::InPlace(out) => out.length(),
        }
    }

    /// Appends, after moving to the file's first place if `shared` offers it and it is due.
    pub fn append(&mut self, bytes: &[u8], shared: Option<&Shared>) -> Result<()> {
        if let Self::Spooled(spool) = self
            && spool.len() + bytes.len() as u64 >= IN_PLACE_BYTES
            && let Some(place) = shared.and_then(|shared| shared.first_place.lock().take())
        {
            let mut out = Checksummed::new(place, 0);
            spool.copy_to(&mut out)?;
            *self = Self::InPlace(out.into());
        }
        match self {
            Self::Spooled(spool) => spool.append(bytes),
            Self::InPlace(out) => Ok(out.write_all(bytes)?),
        }
    }

    pub fn append_zeros(&mut self, count: u64) -> Result<()> {
        let piece = |start: u64| &ZEROS[..ZEROS.len().min((count - start) as usize)];
        (0..count).step_by(ZEROS.len()).try_for_each(|start| self.append(piece(start), None))
    }
}

/// Packed booleans.
pub(super) struct Bits {
    whole: Sink,
    pending: BooleanBufferBuilder,
}

impl Bits {
    const FLUSH: usize = 1 << 16;

    pub fn new(shared: &Shared) -> Self {
        Self { whole: Sink::new(shared), pending: BooleanBufferBuilder::new(0) }
    }

    pub fn append(&mut self, bits: &BooleanBuffer) -> Result<()> {
        self.pending.append_buffer(bits);
        self.flush()
    }

    pub fn append_repeated(&mut self, count: u64, bit: bool) -> Result<()> {
        (0..count).step_by(Self::FLUSH).try_for_each(|start| {
            self.pending.append_n(Self::FLUSH.min((count - start) as usize), bit);
            self.flush()
        })
    }

    fn flush(&mut self) -> Result<()> {
        if self.pending.len() >= Self::FLUSH {
            let bits = self.pending.finish();
            let (bytes, rest) = (bits.len() / 8, bits.len() % 8);
            self.whole.append(&bits.values()[..bytes], None)?;
            self.pending.append_buffer(&bits.slice(8 * bytes, rest));
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Sink> {
        self.whole.append(self.pending.as_slice(), None)?;
        Ok(self.whole)
    }
}

pub(super) struct Finished {
    pub name: String,
    pub descriptor: TensorDescriptor,
    pub buffers: Vec<Sink>,
}

/// Collects the tensors of a file under names that do not collide.
pub(super) struct Collector {
    pub tensors: Vec<Finished>,
    column_names: HashSet<String>,
    taken: HashSet<String>,
}

impl Collector {
    pub fn new(column_names: impl Iterator<Item = String>) -> Self {
        Self { tensors: Vec::new(), column_names: column_names.collect(), taken: HashSet::new() }
    }

    /// A column's values take its name; its companions take `column:role`.
    pub fn add(
        &mut self,
        column: &str,
        role: &str,
        descriptor: TensorDescriptor,
        buffers: Vec<Sink>,
    ) -> String {
        let mut name = column.to_owned();
        if !role.is_empty() || !(1..=0xFFFF).contains(&name.len()) || self.taken.contains(&name) {
            let role = if role.is_empty() { ":values" } else { role };
            let base = [column, role].map(|part| &part[..part.floor_char_boundary(1024)]).concat();
            let mut candidates =
                (0..).map(|n| if n == 0 { base.clone() } else { format!("{base}:{n}") });
            name = candidates
                .find(|name| !self.taken.contains(name) && !self.column_names.contains(name))
                .unwrap_or_default();
        }
        self.taken.insert(name.clone());
        self.tensors.push(Finished { name: name.clone(), descriptor, buffers });
        name
    }

    pub fn add_dense(
        &mut self,
        at: (&str, &str),
        ty: ElementType,
        shape: &[u64],
        statistics: Option<Statistics>,
        data: Sink,
    ) -> Result<String> {
        let descriptor = TensorDescriptor::dense(ty, Shape::new(shape.to_vec())?)?
            .with_statistics(statistics)?;
        Ok(self.add(at.0, at.1, descriptor, vec![data]))
    }
}

/// Rising 64-bit offsets that start at 0.
pub(super) struct Offsets {
    sink: Sink,
    pub end: u64,
}

impl Offsets {
    pub fn new(shared: &Shared) -> Result<Self> {
        let mut sink = Sink::new(shared);
        sink.append_zeros(8)?;
        Ok(Self { sink, end: 0 })
    }

    pub fn append(&mut self, mut lengths: impl Iterator<Item = u64>) -> Result<()> {
        loop {
            let ends = lengths.by_ref().take(8192).map(|length| {
                self.end += length;
                self.end
            });
            let ends: Vec<u64> = ends.collect();
            if ends.is_empty() {
                return Ok(());
            }
            self.sink.append(bytemuck::cast_slice(&ends), None)?;
        }
    }

    /// The list that holds item `item`.
    pub fn slot_of(&self, item: u64) -> u64 {
        let Sink::Spooled(spool) = &self.sink else { return 0 };
        let before = |piece: arrow::buffer::Buffer| {
            piece.typed_data::<u64>().partition_point(|&offset| offset <= item) as u64
        };
        spool.pieces().flatten().map(before).sum::<u64>() - 1
    }

    pub fn finish(self, at: (&str, &str), out: &mut Collector) -> Result<String> {
        out.add_dense(
            (at.0, &format!("{}:offsets", at.1)),
            ElementType::Int64,
            &[self.sink.len() / 8],
            None,
            self.sink,
        )
    }
}
