//! Looking 4-bit codes up in a table of 16 floats, which fits in vector registers.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16, u8x64, u32x16};

/// Sets each of `out` to the entry that the low four bits of its code name.
pub(crate) fn look_up(table: &[f32; 16], codes: &[u8], out: &mut [f32]) {
    let (groups, tail) = out.as_chunks_mut::<16>();
    let (code_groups, code_tail) = codes.as_chunks::<16>();
    dispatch!(super::level(), simd => {
        let table = f32x16::from_slice(simd, table);
        for (values, codes) in groups.iter_mut().zip(code_groups) {
            entries(simd, table, u32x16::from_fn(simd, |lane| codes[lane].into())).store_slice(values);
        }
    });
    for (value, code) in tail.iter_mut().zip(code_tail) {
        *value = table[usize::from(code & 15)];
    }
}

#[inline(always)]
pub(super) fn entries<S: Simd>(simd: S, table: f32x16<S>, codes: u32x16<S>) -> f32x16<S> {
    #[cfg(target_arch = "x86_64")]
    if let fearless_simd::Level::Avx2(avx2) = simd.level() {
        let (table, codes) =
            (bytemuck::cast(<[f32; 16]>::from(table)), bytemuck::cast(<[u32; 16]>::from(codes)));
        return f32x16::from_slice(
            simd,
            &bytemuck::cast::<_, [f32; 16]>(entries_avx2(avx2, table, codes)),
        );
    }
    let bytes: u8x64<S> = ((codes & 15) * 0x0404_0404 + 0x0302_0100).bitcast();
    table.bitcast::<u8x64<S>>().swizzle_dyn(bytes).bitcast()
}

// AVX2 cannot shuffle bytes across 64 of them, but it can pick among eight floats.
#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn entries_avx2(avx2: Avx2, table: [__m256; 2], codes: [__m256i; 2]) -> [__m256; 2] {
        let pick = |codes| {
            let is_high = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes));
            _mm256_blendv_ps(
                _mm256_permutevar8x32_ps(table[0], codes),
                _mm256_permutevar8x32_ps(table[1], codes),
                is_high,
            )
        };
        [pick(codes[0]), pick(codes[1])]
    }
);
