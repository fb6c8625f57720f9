//! Loading stored numbers into vectors of `f32`.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256, _mm256_cvtph_ps};

use fearless_simd::prelude::*;
use half::f16;

use crate::values::minifloat::decode_bfloat16;
use crate::values::typed::Value;

pub(super) trait Widen: Copy {
    fn scalar(self) -> f32;

    /// `values` holds one value for each lane.
    #[inline(always)]
    fn vector<S: Simd>(simd: S, values: &[Self]) -> S::f32s {
        by_lane(simd, values)
    }
}

#[inline(always)]
fn by_lane<S: Simd>(simd: S, values: &[impl Widen]) -> S::f32s {
    S::f32s::from_fn(
        simd,
        #[inline(always)]
        |lane| values[lane].scalar(),
    )
}

macro_rules! widen_natively {
    ($($native:ty),*) => {$(
        impl Widen for $native {
            #[inline(always)]
            fn scalar(self) -> f32 {
                Value::to_f32(self)
            }
        }
    )*};
}

widen_natively!(i8, u8, i16, u16, i32, u32, i64, u64, f32, f64);

/// A `bfloat16` code.
impl Widen for [u8; 2] {
    #[inline(always)]
    fn scalar(self) -> f32 {
        decode_bfloat16(u16::from_le_bytes(self))
    }
}

impl Widen for f16 {
    #[inline(always)]
    fn scalar(self) -> f32 {
        Value::to_f32(self)
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn vector<S: Simd>(simd: S, values: &[Self]) -> S::f32s {
        let Some(avx2) = simd.level().as_avx2() else { return by_lane(simd, values) };
        let mut floats = [0.0; 16];
        for (floats, &halves) in floats.as_chunks_mut::<8>().0.iter_mut().zip(values.as_chunks().0)
        {
            *floats = bytemuck::cast(convert_halves(avx2, halves));
        }
        S::f32s::from_slice(simd, &floats[..S::f32s::LEN])
    }
}

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn convert_halves(avx2: Avx2, halves: [f16; 8]) -> __m256 {
        _mm256_cvtph_ps(bytemuck::cast(halves))
    }
);
