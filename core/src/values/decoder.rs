use std::ops::Range;

use super::merged::{Merged, Patch};
use super::sparse::Entry;
use super::stored::{Bytes, Stored};
use super::{PIECE, ValueBuffer, ValueType, Values, value_form};
use crate::error::ensure;
use crate::kernels::{Detail, Nibbles, Summary};
use crate::layout::Composition;
use crate::limits::check_expansion;
use crate::{ElementType, Result, Tensor};

enum Source<'a> {
    Stored(Box<Stored<'a>>),
    Merged(Merged<'a>),
}

/// Reads any range of a tensor's values, in row-major order.
///
/// Everything that could send a read out of bounds is checked by [`Decoder::new`]. Ranges count
/// values, so a complex element counts twice, and a range past the end panics as a slice would.
pub struct Decoder<'a> {
    element_type: ElementType,
    value_type: ValueType,
    shape: Vec<u64>,
    quantized: bool,
    source: Source<'a>,
}

impl<'a> Decoder<'a> {
    /// Validates the buffers against the descriptor.
    pub fn new<B: std::ops::Deref<Target = [u8]> + Send + Sync + 'a>(
        tensor: Tensor<B>,
    ) -> Result<Self> {
        let (elements, bytes) = (tensor.descriptor().shape().elements()?, tensor.stored_bytes());
        let decoder = Self::validate(tensor)?;
        check_expansion(bytes, elements, "values").map(|()| decoder)
    }

    fn validate<B: std::ops::Deref<Target = [u8]> + Send + Sync + 'a>(
        tensor: Tensor<B>,
    ) -> Result<Self> {
        let (descriptor, buffers, members) = tensor.into_parts();
        let (value_type, shape) = value_form(&descriptor)?;
        let element_type = descriptor.element_type();
        let source = if let Some(rule) = descriptor.layout().composition() {
            let mut patches = Vec::with_capacity(members.len());
            for (position, member) in members.into_iter().enumerate() {
                let offset = member.descriptor().shard().map(|shard| shard.offset.clone());
                let correction = rule.is_overlay() && position > 0;
                patches.push(Patch {
                    offset: offset.unwrap_or_default(),
                    shape: member.descriptor().shape().to_vec(),
                    adds: correction && rule == Composition::OverlayAdd,
                    stored_only: correction,
                    decoder: Self::validate(member)?,
                });
            }
            patches.retain(|patch| !patch.decoder.is_empty());
            let shape = descriptor.shape().to_vec();
            Source::Merged(Merged { element_type, value_type, shape, patches })
        } else {
            let buffers = buffers.into_iter().map(|buffer| Box::new(buffer) as Bytes).collect();
            Source::Stored(Box::new(Stored::new(&descriptor, buffers)?))
        };
        let quantized = descriptor.quantization().is_some();
        Ok(Self { element_type, value_type, shape, quantized, source })
    }

    /// The type of the values.
    pub fn value_type(&self) -> ValueType {
        self.value_type
    }

    /// The shape of the values.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// The number of values.
    pub fn len(&self) -> u64 {
        self.shape.iter().product()
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    fn lanes(&self) -> u64 {
        1 + u64::from(self.element_type.is_complex())
    }

    fn stored(&self) -> Option<&Stored<'a>> {
        match &self.source {
            Source::Stored(stored) => Some(stored),
            Source::Merged(_) => None,
        }
    }

    pub(crate) fn scaled_rows(&self, width: u64) -> Option<(&[i8], &[[u8; 4]])> {
        self.stored()?.scaled_rows(width)
    }

    /// Passes `range` to `visit` undecoded, if it is stored as scaled 4-bit codes.
    pub(crate) fn with_nibbles(
        &self,
        range: Range<u64>,
        visit: impl FnOnce(Nibbles),
    ) -> Option<()> {
        self.stored()?.nibbles(range, &mut Default::default()).map(visit)
    }

    pub(crate) fn bfloat16_codes(&self) -> Option<&[[u8; 2]]> {
        self.stored()?.bfloat16_codes()
    }

    pub(super) fn is_quantized(&self) -> bool {
        self.quantized
    }

    pub(super) fn entries(&self, elements: Range<u64>) -> Option<&[Entry]> {
        self.stored()?.entries(elements)
    }

    /// The bytes of buffer 0 that are the values in `range` as they stand, aligned, if any are.
    pub fn verbatim_range(&self, range: Range<u64>) -> Option<Range<usize>> {
        self.verbatim(range).map(|(_, bytes)| bytes)
    }

    fn verbatim(&self, range: Range<u64>) -> Option<(Values<'_>, Range<usize>)> {
        let (buffer, whole) = self.stored()?.verbatim(0..self.len() / self.lanes())?;
        let byte = |value: u64| whole.start + value as usize * self.value_type.width();
        let bytes = byte(range.start)..byte(range.end);
        Some((Values::new(self.value_type, &buffer[bytes.clone()])?, bytes))
    }

    /// Decodes the values from `start` on into `out`, which is aligned for their type.
    pub fn read(&self, start: u64, out: &mut [u8]) {
        let (width, lanes) = (self.value_type.width(), self.lanes());
        let end = start + (out.len() / width) as u64;
        assert!(end <= self.len(), "values {start}..{end} lie past the end of the tensor");
        if out.is_empty() {
            return;
        }
        if !start.is_multiple_of(lanes) || !end.is_multiple_of(lanes) {
            let pairs = self.decode(start - start % lanes..end.next_multiple_of(lanes));
            return out
                .copy_from_slice(&pairs.as_ref()[(start % lanes) as usize * width..][..out.len()]);
        }
        let (start, width) = (start / lanes, width * lanes as usize);
        match &self.source {
            Source::Stored(stored) => stored.read(start, width, out),
            Source::Merged(merged) => {
                // Long pieces spread the cost of finding each member's share.
                const STEP: usize = 16 * PIECE;
                for (out, start) in out.chunks_mut(STEP * width).zip((start..).step_by(STEP)) {
                    merged.read(start, width, out);
                }
            }
        }
    }

    /// Decodes the values in `range` into a new buffer.
    pub fn decode(&self, range: Range<u64>) -> ValueBuffer {
        let mut values = ValueBuffer::zeroed(self.value_type, (range.end - range.start) as usize);
        self.read(range.start, values.bytes_mut());
        values
    }

    /// Passes the values in `range` to `visit` in cache-sized pieces, each a whole number of
    /// `unit`s. Values that are stored as they are read are not copied.
    pub fn for_each_piece(&self, range: Range<u64>, unit: usize, mut visit: impl FnMut(Values)) {
        if let Some((values, _)) = self.verbatim(range.clone()) {
            return visit(values);
        }
        let merged = matches!(self.source, Source::Merged(_));
        let step = (if merged { 16 * PIECE } else { PIECE } / unit).max(1) * unit;
        let mut scratch =
            ValueBuffer::zeroed(self.value_type, step.min((range.end - range.start) as usize));
        for start in range.clone().step_by(step) {
            let count = step.min((range.end - start) as usize);
            self.read(start, &mut scratch.bytes_mut()[..count * self.value_type.width()]);
            visit(scratch.values().slice(0..count));
        }
    }

    /// Summarizes the values in `range`. A sparse tensor costs only its stored entries.
    pub fn summarize(&self, range: Range<u64>, detail: Detail) -> Summary {
        let mut summary = Summary::default();
        let entries = self.entries(range.clone()).filter(|_| self.lanes() == 1);
        if let Some((entries, stored)) = entries.zip(self.stored()) {
            for entries in entries.chunks(PIECE) {
                let values = stored.read_entries(entries, self.value_type.width());
                summary.merge(&Summary::of(values.reinterpret(self.value_type).values(), detail));
            }
            summary.merge(&Summary::zeros(range.end - range.start - entries.len() as u64));
        } else {
            self.for_each_piece(range, 1, |values| summary.merge(&Summary::of(values, detail)));
        }
        summary
    }

    /// Checks the rules that reading does not depend on: scales, zero points and reserved codes.
    pub fn check_codes(&self) -> Result<()> {
        if let (ElementType::Float8E8M0, Some(_)) = (self.element_type, self.stored()) {
            let mut valid = true;
            self.for_each_piece(0..self.len(), 1, |values| {
                valid &=
                    values.typed::<f32>().iter().all(|value| value.is_normal() || *value == 0.0);
            });
            ensure!(valid, "it holds a reserved float8_e8m0 code, 0x00 or 0xFF");
        }
        match &self.source {
            Source::Stored(stored) => stored.check_parameters(),
            Source::Merged(merged) => {
                merged.patches.iter().try_for_each(|patch| patch.decoder.check_codes())
            }
        }
    }
}
