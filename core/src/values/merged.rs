//! Merging the members of a partition or overlay.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::minifloat::Minifloat;
use super::typed::{Value, with_type};
use super::{Decoder, ValueBuffer, ValueType};
use crate::ElementType;
use crate::limits::MAX_RANK;
use crate::shape::unravel;

/// A member that is not empty, and its place in the head.
pub(super) struct Patch<'a> {
    pub decoder: Decoder<'a>,
    pub offset: Vec<u64>,
    pub shape: Vec<u64>,
    pub adds: bool,
    /// Whether only stored entries count, as in a sparse correction.
    pub stored_only: bool,
}

impl Patch<'_> {
    /// How many of the member's elements come before position `flat` of the head.
    fn count_before(&self, head: &[u64], flat: u64) -> u64 {
        let mut volume: u64 = self.shape.iter().product();
        let mut head_volume: u64 = head.iter().product();
        if flat == head_volume {
            return volume;
        }
        let mut before = 0;
        for (axis, &size) in self.shape.iter().enumerate() {
            (volume, head_volume) = (volume / size, head_volume / head[axis]);
            let Some(local) = (flat / head_volume % head[axis]).checked_sub(self.offset[axis])
            else {
                break;
            };
            before += local.min(size) * volume;
            if local >= size {
                break;
            }
        }
        before
    }

    /// The position in the head of the member's element `local`.
    fn position(&self, head: &[u64], local: u64) -> u64 {
        let index = &mut [0; MAX_RANK][..head.len()];
        unravel(local, &self.shape, index);
        (0..head.len()).fold(0, |flat, axis| flat * head[axis] + self.offset[axis] + index[axis])
    }

    /// How many of the member's elements lie side by side in the head.
    fn run_length(&self, head: &[u64]) -> u64 {
        let partial = (0..head.len()).rfind(|&axis| self.shape[axis] != head[axis]);
        self.shape[partial.unwrap_or(0)..].iter().product()
    }
}

pub(super) struct Merged<'a> {
    pub element_type: ElementType,
    pub value_type: ValueType,
    pub shape: Vec<u64>,
    pub patches: Vec<Patch<'a>>,
}

impl Merged<'_> {
    /// Decodes the elements from `start` on into `out`, `width` bytes each.
    pub fn read(&self, start: u64, width: usize, out: &mut [u8]) {
        let head = &self.shape[..];
        let end = start + (out.len() / width) as u64;
        for patch in &self.patches {
            let local = patch.count_before(head, start)..patch.count_before(head, end);
            if local.is_empty() {
                continue;
            }
            let values = self.in_head_type(patch, local.clone());
            let mut place = |first: u64, count: u64| {
                let bytes = count as usize * width;
                let source = &values.as_ref()[(first - local.start) as usize * width..][..bytes];
                let target =
                    &mut out[(patch.position(head, first) - start) as usize * width..][..bytes];
                if patch.adds { self.add(source, target) } else { target.copy_from_slice(source) }
            };
            if let Some(entries) =
                patch.decoder.entries(local.clone()).filter(|_| patch.stored_only)
            {
                entries.iter().for_each(|entry| place(entry.position, 1));
                continue;
            }
            let (run, mut at) = (patch.run_length(head), local.start);
            while at < local.end {
                let count = (run - at % run).min(local.end - at);
                place(at, count);
                at += count;
            }
        }
    }

    /// A quantized member yields `f32`, which is rounded to the head's type.
    fn in_head_type(&self, patch: &Patch, elements: Range<u64>) -> ValueBuffer {
        let lanes = 1 + u64::from(self.element_type.is_complex());
        let values = patch.decoder.decode(elements.start * lanes..elements.end * lanes);
        if !patch.decoder.is_quantized() || self.element_type == ElementType::Float32 {
            return values;
        }
        let mut converted = ValueBuffer::zeroed(self.value_type, values.values().len());
        with_type!(self.value_type, T => {
            for (out, &value) in converted.typed_mut::<T>().iter_mut().zip(values.values().typed::<f32>()) {
                *out = Value::from_f64(self.round(value.into()));
            }
        });
        converted
    }

    fn round(&self, value: f64) -> f64 {
        Minifloat::of(self.element_type)
            .map_or(value, |format| format.decode(format.encode(value)).into())
    }

    /// Adds in the head's type: floats round to it, integers wrap, and booleans saturate.
    fn add(&self, source: &[u8], target: &mut [u8]) {
        let integers = self.element_type.integer_range();
        with_type!(self.value_type, T => {
            for (sum, &term) in cast_slice_mut::<u8, T>(target).iter_mut().zip(cast_slice::<u8, T>(source)) {
                *sum = match integers {
                    Some((min, max)) => {
                        T::from_i128((sum.to_i128() + term.to_i128() - min).rem_euclid(max - min + 1) + min)
                    }
                    None if self.value_type == ValueType::Bool => T::from_i128(sum.to_i128() | term.to_i128()),
                    None => Value::from_f64(self.round(Value::to_f64(*sum) + Value::to_f64(term))),
                };
            }
        });
    }
}
