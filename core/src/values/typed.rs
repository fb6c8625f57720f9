//! Slices of numbers whose type is known at run time.

use std::ops::Range;

use bytemuck::Pod;
use half::f16;

use super::minifloat::{FLOAT16, decode_float16};
use crate::ElementType;

/// The type of a decoded value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the variants are Rust's own number types")]
pub enum ValueType {
    /// One byte, 0 or 1.
    Bool,
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
}

/// Evaluates `$body` with `$alias` standing for the Rust type of a [`ValueType`].
macro_rules! with_type {
    ($value_type:expr, $alias:ident => $body:expr) => {
        $crate::values::typed::with_type!(@ $value_type, $alias, $body;
            Bool | U8: u8, I8: i8, I16: i16, U16: u16, I32: i32, U32: u32, I64: i64, U64: u64,
            F16: half::f16, F32: f32, F64: f64)
    };
    (@ $value_type:expr, $alias:ident, $body:expr; $($($variant:ident)|+: $native:ty),*) => {
        match $value_type {
            $($($crate::values::ValueType::$variant)|+ => {
                type $alias = $native;
                $body
            })*
        }
    };
}

pub(crate) use with_type;

impl ValueType {
    /// Bytes per value.
    pub fn width(self) -> usize {
        with_type!(self, T => size_of::<T>())
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32 | Self::F64)
    }

    /// Whether this is a signed integer type.
    pub fn is_signed(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    /// The element type that stores these values unchanged.
    pub fn element_type(self) -> ElementType {
        match self {
            Self::Bool => ElementType::Bool,
            Self::I8 => ElementType::Int8,
            Self::U8 => ElementType::Uint8,
            Self::I16 => ElementType::Int16,
            Self::U16 => ElementType::Uint16,
            Self::I32 => ElementType::Int32,
            Self::U32 => ElementType::Uint32,
            Self::I64 => ElementType::Int64,
            Self::U64 => ElementType::Uint64,
            Self::F16 => ElementType::Float16,
            Self::F32 => ElementType::Float32,
            Self::F64 => ElementType::Float64,
        }
    }
}

pub(crate) trait Value: Pod + PartialOrd {
    /// Whether [`Self::to_f32`] is exact.
    const FITS_F32: bool;
    fn to_f64(self) -> f64;
    fn to_f32(self) -> f32;
    /// Exact for integers; floats are truncated.
    fn to_i128(self) -> i128;
    /// Wraps integers.
    fn from_i128(value: i128) -> Self;
    fn from_f64(value: f64) -> Self;
}

macro_rules! native_values {
    ($($native:ty),*) => {$(
        impl Value for $native {
            const FITS_F32: bool = size_of::<Self>() <= 2 || (size_of::<Self>() == 4 && 0.5 as Self != 0 as Self);
            #[inline(always)]
            fn to_f64(self) -> f64 {
                self as f64
            }
            #[inline(always)]
            fn to_f32(self) -> f32 {
                self as f32
            }
            #[inline(always)]
            fn to_i128(self) -> i128 {
                self as i128
            }
            #[inline(always)]
            fn from_i128(value: i128) -> Self {
                value as Self
            }
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }
        }
    )*};
}

native_values!(i8, u8, i16, u16, i32, u32, i64, u64, f32, f64);

impl Value for f16 {
    const FITS_F32: bool = true;
    #[inline(always)]
    fn to_f64(self) -> f64 {
        decode_float16(self.to_bits()).into()
    }
    #[inline(always)]
    fn to_f32(self) -> f32 {
        decode_float16(self.to_bits())
    }
    fn to_i128(self) -> i128 {
        Value::to_f64(self) as i128
    }
    fn from_i128(value: i128) -> Self {
        Value::from_f64(value as f64)
    }
    fn from_f64(value: f64) -> Self {
        Self::from_bits(FLOAT16.encode(value) as u16)
    }
}

/// Borrowed values of one type.
#[derive(Clone, Copy, Debug)]
pub struct Values<'a> {
    value_type: ValueType,
    bytes: &'a [u8],
}

impl<'a> Values<'a> {
    /// Views `bytes` as values, or gives `None` if they are not aligned for the type.
    pub fn new(value_type: ValueType, bytes: &'a [u8]) -> Option<Self> {
        let width = value_type.width();
        let aligned = bytes.is_empty() || bytes.as_ptr().addr().is_multiple_of(width);
        (aligned && bytes.len().is_multiple_of(width)).then_some(Self { value_type, bytes })
    }

    /// The type of the values.
    pub fn value_type(&self) -> ValueType {
        self.value_type
    }

    /// The little-endian bytes.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.bytes.len() / self.value_type.width()
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The values in `range`.
    pub fn slice(&self, range: Range<usize>) -> Self {
        let width = self.value_type.width();
        Self { bytes: &self.bytes[range.start * width..range.end * width], ..*self }
    }

    /// The values as `f64`, which rounds only integers past 2⁵³.
    pub fn to_f64(&self) -> Vec<f64> {
        with_type!(self.value_type, T => crate::kernels::vectorized!(
            self.typed::<T>().iter().map(|&value| Value::to_f64(value)).collect()
        ))
    }

    /// Adds each value to its own one of `sums`.
    pub fn add_to(&self, sums: &mut [f64]) {
        with_type!(self.value_type, T => crate::kernels::vectorized!(
            for (sum, &value) in sums.iter_mut().zip(self.typed::<T>()) {
                *sum += Value::to_f64(value);
            }
        ))
    }

    pub(crate) fn typed<T: Pod>(&self) -> &'a [T] {
        if self.bytes.is_empty() { &[] } else { bytemuck::cast_slice(self.bytes) }
    }
}

macro_rules! values_from {
    ($($native:ty: $variant:ident),*) => {$(
        impl<'a> From<&'a [$native]> for Values<'a> {
            fn from(values: &'a [$native]) -> Self {
                Self { value_type: ValueType::$variant, bytes: bytemuck::cast_slice(values) }
            }
        }
    )*};
}

values_from!(f32: F32, f64: F64);

/// Owned values of one type.
#[derive(Clone, Debug)]
pub struct ValueBuffer {
    value_type: ValueType,
    len: usize,
    words: Vec<u64>,
}

impl ValueBuffer {
    /// `len` zeros.
    pub fn zeroed(value_type: ValueType, len: usize) -> Self {
        Self { value_type, len, words: vec![0; (len * value_type.width()).div_ceil(8)] }
    }

    /// The values.
    pub fn values(&self) -> Values<'_> {
        Values { value_type: self.value_type, bytes: self.as_ref() }
    }

    /// The little-endian bytes, to fill in.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len * self.value_type.width()]
    }

    /// The allocation, whose leading bytes are the values.
    pub fn into_words(self) -> Vec<u64> {
        self.words
    }

    /// The same bytes as values of another type.
    pub(crate) fn reinterpret(self, value_type: ValueType) -> Self {
        Self { value_type, len: self.as_ref().len() / value_type.width(), words: self.words }
    }

    pub(crate) fn typed_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.bytes_mut())
    }
}

impl AsRef<[u8]> for ValueBuffer {
    fn as_ref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len * self.value_type.width()]
    }
}
