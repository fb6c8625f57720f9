//! Stored codes: taking them out of a buffer, and widening them to values.
//!
//! Between the two, a sub-byte code takes a whole byte, and no code need be aligned.

use bytemuck::{Pod, cast_slice_mut, pod_read_unaligned};

use super::minifloat::{
    decode_bfloat16, decode_e8m0, decode_float16, decode_float128, value_table,
};
use super::typed::{Value, with_type};
use crate::ElementType;
use crate::kernels::{look_up, vectorized};

/// A buffer of codes, whose element 0 starts at byte `origin`.
#[derive(Clone, Copy)]
pub(crate) struct Packed<'a> {
    pub bytes: &'a [u8],
    pub origin: u64,
    pub bits: u32,
}

impl<'a> Packed<'a> {
    pub fn new(bytes: &'a [u8], bits: u32) -> Self {
        Self { bytes, origin: 0, bits }
    }

    /// Whether every element from `first` to `last` lies in the buffer.
    pub fn spans(&self, first: i128, last: i128) -> bool {
        let bit = |element: i128| {
            element.saturating_mul(self.bits.into()).saturating_add(i128::from(self.origin) * 8)
        };
        bit(first) >= 0 && bit(last.saturating_add(1)) <= self.bytes.len() as i128 * 8
    }

    fn bit(&self, element: i64) -> usize {
        (self.origin as i64 * 8 + element * i64::from(self.bits)) as usize
    }

    #[inline(always)]
    fn narrow_code(&self, element: i64) -> u8 {
        let bit = self.bit(element);
        let next = self.bytes.get(bit / 8 + 1).copied().unwrap_or(0);
        (u16::from_le_bytes([self.bytes[bit / 8], next]) >> (bit % 8)) as u8
            & ((1 << self.bits) - 1)
    }

    /// The `count` codes from `first` on, borrowed if they are whole bytes.
    pub fn run<'b>(&self, first: u64, count: usize, scratch: &'b mut Vec<u8>) -> &'b [u8]
    where
        'a: 'b,
    {
        let first = first as i64;
        if self.bits >= 8 {
            return &self.bytes[self.bit(first) / 8..self.bit(first + count as i64) / 8];
        }
        scratch.resize(count, 0);
        let aligned = |&skipped: &usize| self.bit(first + skipped as i64).is_multiple_of(8);
        let head = (0..count).find(aligned).unwrap_or(count);
        let packed = &self.bytes[self.bit(first + head as i64) / 8..];
        let out = &mut scratch[head..];
        let body = match self.bits {
            1 => unpack::<1, 8>(packed, out),
            2 => unpack::<1, 4>(packed, out),
            4 => unpack_nibbles(packed, out),
            _ => unpack::<3, 4>(packed, out),
        };
        for index in (0..head).chain(head + body..count) {
            scratch[index] = self.narrow_code(first + index as i64);
        }
        scratch
    }

    /// The codes at `elements`, in that order.
    pub fn gather(&self, elements: &[i64], out: &mut Vec<u8>) {
        out.resize(elements.len() * self.bits.div_ceil(8) as usize, 0);
        match self.bits {
            8 => self.gather_wide::<1>(elements, out),
            16 => self.gather_wide::<2>(elements, out),
            32 => self.gather_wide::<4>(elements, out),
            64 => self.gather_wide::<8>(elements, out),
            128 => self.gather_wide::<16>(elements, out),
            _ => out.iter_mut().zip(elements).for_each(|(code, &at)| *code = self.narrow_code(at)),
        }
    }

    fn gather_wide<const WIDTH: usize>(&self, elements: &[i64], out: &mut [u8]) {
        // Negative strides reach the codes before the origin.
        let (before, skipped) = (self.origin as usize / WIDTH, self.origin as usize % WIDTH);
        let codes = self.bytes.get(skipped..).unwrap_or_default().as_chunks::<WIDTH>().0;
        for (code, &element) in out.as_chunks_mut::<WIDTH>().0.iter_mut().zip(elements) {
            *code = codes[before.wrapping_add_signed(element as isize)];
        }
    }
}

/// Unpacks whole groups of `CODES` codes from `BYTES` bytes each, and returns how many codes.
fn unpack<const BYTES: usize, const CODES: usize>(packed: &[u8], out: &mut [u8]) -> usize {
    let groups = out.as_chunks_mut::<CODES>().0;
    vectorized!(for (codes, bytes) in groups.iter_mut().zip(packed.as_chunks::<BYTES>().0) {
        let bits = 8 * BYTES / CODES;
        let word = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
        *codes = std::array::from_fn(|code| (word >> (code * bits)) as u8 & ((1 << bits) - 1));
    });
    groups.len() * CODES
}

/// [`unpack`] for 4 bits, in a form that needs no shuffles.
fn unpack_nibbles(packed: &[u8], out: &mut [u8]) -> usize {
    let pairs = out.as_chunks_mut::<2>().0;
    vectorized!(for (pair, &byte) in pairs.iter_mut().zip(packed) {
        *pair = ((u16::from(byte) | u16::from(byte) << 4) & 0x0F0F).to_le_bytes();
    });
    2 * pairs.len()
}

#[inline(always)]
fn map<C: Pod, T>(codes: &[u8], out: &mut [T], convert: impl Fn(C) -> T) {
    for (value, code) in out.iter_mut().zip(codes.chunks_exact(size_of::<C>())) {
        *value = convert(pod_read_unaligned(code));
    }
}

#[inline(always)]
fn sign_extend(code: u8, bits: u32) -> i8 {
    (code << (8 - bits)).cast_signed() >> (8 - bits)
}

/// Widens codes to the value type of `storage`. `out` is aligned for that type.
pub(crate) fn widen(storage: ElementType, codes: &[u8], out: &mut [u8]) {
    use ElementType::*;
    match storage {
        Int4 | Int2 => map(codes, out, |code| sign_extend(code, storage.bits()).cast_unsigned()),
        Float128 => map(codes, cast_slice_mut(out), decode_float128),
        BFloat16 | Float8E4M3 | Float8E5M2 | Float8E8M0 | Float4E2M1 | Float6E2M3 | Float6E3M2 => {
            widen_to_f32(storage, codes, cast_slice_mut(out));
        }
        _ => out.copy_from_slice(codes),
    }
}

/// Converts codes of any real type to `f32`.
pub(crate) fn widen_to_f32(storage: ElementType, codes: &[u8], out: &mut [f32]) {
    use ElementType::*;
    match (storage, value_table(storage), storage.value_type()) {
        (BFloat16, ..) => {
            vectorized!(map(codes, out, decode_bfloat16));
        }
        (Float16, ..) => vectorized!(map(codes, out, decode_float16)),
        (Float8E8M0, ..) => vectorized!(map(codes, out, decode_e8m0)),
        (Int4, ..) => vectorized!(map(codes, out, |code| sign_extend(code, 4).into())),
        (Int2, ..) => vectorized!(map(codes, out, |code| sign_extend(code, 2).into())),
        (Float4E2M1, Some(table), _) => look_up(&table.as_chunks().0[0], codes, out),
        (_, Some(table), _) => map(codes, out, |code: u8| table[usize::from(code)]),
        (.., Some(value_type)) => with_type!(value_type, T => vectorized!(
            map(codes, out, |code: T| Value::to_f64(code) as f32)
        )),
        (.., None) => out.fill(f32::NAN),
    }
}
