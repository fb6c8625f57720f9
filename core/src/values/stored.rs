//! Decoding a tensor that has buffers of its own.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::addressing::{Addressing, Slots};
use super::codes::{Packed, widen};
use super::dequantize::{self, Dequantizer, ParameterMap};
use super::sparse::{Entries, Entry};
use super::{PIECE, ValueBuffer, ValueType, has_bytewise_size, padding};
use crate::descriptor::TensorDescriptor;
use crate::error::ensure;
use crate::kernels::Nibbles;
use crate::layout::LayoutDescriptor;
use crate::shape::row_major_strides;
use crate::{ElementType, Result};

pub(super) type Bytes<'a> = Box<dyn std::ops::Deref<Target = [u8]> + Send + Sync + 'a>;

enum Placement {
    Contiguous,
    Addressed { addressing: Addressing, line_terms: Vec<i64> },
    Sparse(Entries),
}

pub(super) struct Stored<'a> {
    buffers: Vec<Bytes<'a>>,
    storage: ElementType,
    /// Bits per stored code, which differs from the type's only for bytewise booleans.
    bits: u32,
    origin: u64,
    shape: Vec<u64>,
    placement: Placement,
    dequantizer: Option<Dequantizer>,
}

impl<'a> Stored<'a> {
    pub fn new(descriptor: &TensorDescriptor, buffers: Vec<Bytes<'a>>) -> Result<Self> {
        let slices: Vec<&[u8]> = buffers.iter().map(|buffer| &***buffer).collect();
        let (storage, shape, layout) =
            (descriptor.element_type(), descriptor.shape(), descriptor.layout());
        let bytewise = has_bytewise_size(descriptor) && slices[0].iter().all(|&byte| byte <= 1);
        let bits = if bytewise { 8 } else { storage.bits() };
        let data = Packed { bytes: slices[0], origin: descriptor.byte_offset(), bits };

        let mut slots = None;
        let placement = if let Some(nnz) = layout.nnz() {
            ensure!(data.spans(0, i128::from(nnz) - 1), "its buffer is too short for {nnz} values");
            Placement::Sparse(Entries::read(layout, shape, &slices[1..])?)
        } else if shape.contains(&0) {
            Placement::Contiguous
        } else {
            let addressing = if let LayoutDescriptor::BlockPaged(paging) = layout {
                let read = Slots::read(paging, shape, data, [slices[1], slices[2]])?;
                Addressing::Paged {
                    slots: slots.insert(read).clone(),
                    strides: row_major_strides(shape),
                }
            } else if let Some(strides) = padding::padded_strides(descriptor, data)? {
                Addressing::Strided(strides)
            } else {
                Addressing::new(layout, shape)?
            };
            addressing.check_bounds(shape, data)?;
            match addressing {
                Addressing::Strided(strides) if strides == row_major_strides(shape) => {
                    Placement::Contiguous
                }
                addressing => Placement::Addressed {
                    line_terms: addressing.line_terms(shape, data),
                    addressing,
                },
            }
        };
        let scheme = descriptor.quantization().filter(|_| !shape.contains(&0));
        let dequantizer = scheme.map(|scheme| {
            let map = ParameterMap::new(shape, scheme.parameter_buffers(), slots);
            Dequantizer::new(scheme, storage, map, &slices)
        });
        let (dequantizer, origin) = (dequantizer.transpose()?, data.origin);
        Ok(Self { buffers, storage, bits, origin, shape: shape.to_vec(), placement, dequantizer })
    }

    fn buffer(&self, index: usize) -> &[u8] {
        &self.buffers[index]
    }

    fn data(&self) -> Packed<'_> {
        Packed { bytes: self.buffer(0), origin: self.origin, bits: self.bits }
    }

    /// Where in buffer 0 the elements in `range` lie, if those bytes are their values.
    pub fn verbatim(&self, range: Range<u64>) -> Option<(&[u8], Range<usize>)> {
        let native = self.storage.is_complex()
            || self.storage.value_type().map(ValueType::element_type) == Some(self.storage);
        let plain = matches!(self.placement, Placement::Contiguous) && self.dequantizer.is_none();
        let byte = |element: u64| (self.origin + element * u64::from(self.bits / 8)) as usize;
        (native && plain && self.bits >= 8)
            .then(|| (self.buffer(0), byte(range.start)..byte(range.end)))
    }

    /// The codes and the scales, if each row of `width` is `int8` codes times one scale.
    pub fn scaled_rows(&self, width: u64) -> Option<(&[i8], &[[u8; 4]])> {
        let fits =
            self.storage == ElementType::Int8 && matches!(self.placement, Placement::Contiguous);
        let scales = self.dequantizer.as_ref().filter(|_| fits)?.scale_per_run(width)?;
        Some((
            bytemuck::cast_slice(&self.buffer(0)[self.origin as usize..]),
            self.buffer(scales).as_chunks().0,
        ))
    }

    pub fn nibbles<'b>(
        &'b self,
        range: Range<u64>,
        scratch: &'b mut dequantize::Scratch,
    ) -> Option<Nibbles<'b>> {
        let dequantizer = self
            .dequantizer
            .as_ref()
            .filter(|_| matches!(self.placement, Placement::Contiguous))?;
        dequantizer.nibbles(|index| self.buffer(index), self.data(), range, scratch)
    }

    /// The codes, if they are `bfloat16` in row-major order.
    pub fn bfloat16_codes(&self) -> Option<&[[u8; 2]]> {
        let fits = self.storage == ElementType::BFloat16
            && matches!(self.placement, Placement::Contiguous);
        fits.then(|| self.buffer(0)[self.origin as usize..].as_chunks().0)
    }

    /// The stored entries in `range`, if the layout is sparse.
    pub fn entries(&self, range: Range<u64>) -> Option<&[Entry]> {
        match &self.placement {
            Placement::Sparse(entries) => Some(entries.within(range)),
            _ => None,
        }
    }

    /// Decodes the values of `entries`, `width` bytes each.
    pub fn read_entries(&self, entries: &[Entry], width: usize) -> ValueBuffer {
        let mut values = ValueBuffer::zeroed(ValueType::U8, entries.len() * width);
        let mut codes = Vec::new();
        self.data().gather(&entries.iter().map(|entry| entry.slot).collect::<Vec<_>>(), &mut codes);
        match &self.dequantizer {
            _ if entries.is_empty() => {}
            Some(dequantizer) => dequantizer.apply_at(
                |index| self.buffer(index),
                entries.iter().map(|entry| entry.position),
                &codes,
                values.typed_mut(),
                &mut dequantize::Scratch::default(),
            ),
            None => widen(self.storage, &codes, values.bytes_mut()),
        }
        values
    }

    /// Decodes the elements from `start` on into `out`, `width` bytes each.
    pub fn read(&self, start: u64, width: usize, out: &mut [u8]) {
        if let Some(entries) = self.entries(start..start + (out.len() / width) as u64) {
            out.fill(0);
            for entries in entries.chunks(PIECE) {
                let values = self.read_entries(entries, width);
                for (entry, value) in entries.iter().zip(values.as_ref().chunks_exact(width)) {
                    out[(entry.position - start) as usize * width..][..width]
                        .copy_from_slice(value);
                }
            }
            return;
        }
        let (mut offsets, mut gathered) = (Vec::new(), Vec::new());
        let mut scratch = dequantize::Scratch::default();
        for (out, start) in out.chunks_mut(PIECE * width).zip((start..).step_by(PIECE)) {
            let count = out.len() / width;
            if let Some(nibbles) = self.nibbles(start..start + count as u64, &mut scratch) {
                nibbles.decode(cast_slice_mut(out));
                continue;
            }
            let codes = if let Placement::Addressed { addressing, line_terms } = &self.placement {
                addressing.locate(
                    &self.shape,
                    line_terms,
                    start..start + count as u64,
                    &mut offsets,
                );
                self.data().gather(&offsets, &mut gathered);
                &gathered
            } else {
                self.data().run(start, count, &mut gathered)
            };
            match &self.dequantizer {
                Some(dequantizer) => {
                    let buffer = |index| self.buffer(index);
                    dequantizer.apply(buffer, start, codes, cast_slice_mut(out), &mut scratch);
                }
                None => widen(self.storage, codes, out),
            }
        }
    }

    pub fn check_parameters(&self) -> Result<()> {
        self.dequantizer
            .iter()
            .try_for_each(|scheme| scheme.check_parameters(|index| self.buffer(index)))
    }
}
