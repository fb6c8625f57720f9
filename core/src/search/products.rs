//! The integer products of a few queries with the rows of two blocks.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use fearless_simd::prelude::*;
#[cfg(target_arch = "x86_64")]
use fearless_simd::{i32x16, u8x64};

use super::codes::BLOCK_ROWS;

/// Four bytes of each row of a block.
pub(super) type Line = [[u8; 4]; BLOCK_ROWS];
/// For each query and each of the two blocks, a sum for each row.
pub(super) type Sums<const QUERIES: usize> = [[[i32; BLOCK_ROWS]; 2]; QUERIES];

/// With `NIBBLES`, the queries have twice as many words as the blocks have lines.
#[inline(always)]
pub(super) fn products<S: Simd, const QUERIES: usize, const NIBBLES: bool>(
    simd: S,
    blocks: [&[Line]; 2],
    queries: [&[[i8; 4]]; QUERIES],
) -> Sums<QUERIES> {
    #[cfg(target_arch = "x86_64")]
    match simd.level() {
        fearless_simd::Level::Avx512(avx512) => {
            return with_vnni::<QUERIES, NIBBLES>(avx512, blocks, queries);
        }
        fearless_simd::Level::Avx2(avx2) => {
            let mut sums = [[[0; BLOCK_ROWS]; 2]; QUERIES];
            for (index, block) in blocks.into_iter().enumerate() {
                let own = with_avx2::<QUERIES, NIBBLES>(avx2, block, queries);
                sums.iter_mut().zip(own).for_each(|(sums, own)| sums[index] = own);
            }
            return sums;
        }
        _ => {}
    }
    let _ = simd;
    let mut sums = [[[0; BLOCK_ROWS]; 2]; QUERIES];
    for (sums, query) in sums.iter_mut().zip(queries) {
        for (sums, block) in sums.iter_mut().zip(blocks) {
            if NIBBLES {
                add_products(sums, block, query, |code| code & 15);
                add_products(sums, block, &query[block.len()..], |code| code >> 4);
            } else {
                add_products(sums, block, query, |code| code);
            }
        }
    }
    sums
}

#[inline(always)]
fn add_products(
    sums: &mut [i32; BLOCK_ROWS],
    block: &[Line],
    query: &[[i8; 4]],
    unpack: impl Fn(u8) -> u8,
) {
    for (line, steps) in block.iter().zip(query) {
        for (sum, codes) in sums.iter_mut().zip(line) {
            let product = |index: usize| i32::from(unpack(codes[index])) * i32::from(steps[index]);
            *sum += product(0) + product(1) + product(2) + product(3);
        }
    }
}

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn with_vnni<const QUERIES: usize, const NIBBLES: bool>(
        avx512: Avx512,
        blocks: [&[Line]; 2],
        queries: [&[[i8; 4]]; QUERIES],
    ) -> Sums<QUERIES> {
        let lines = blocks[0].len();
        let blocks = [blocks[0], &blocks[1][..lines]];
        let low: [_; QUERIES] = std::array::from_fn(|query| &queries[query][..lines]);
        let high: [_; QUERIES] = std::array::from_fn(|query| {
            &queries[query][if NIBBLES { lines } else { 0 }..][..lines]
        });
        let mask = _mm512_set1_epi8(15);
        let mut sums = [[_mm512_setzero_si512(); 2]; QUERIES];
        for line in 0..lines {
            let load =
                |block: &[Line]| u8x64::from_slice(avx512, block[line].as_flattened()).into();
            let codes: [__m512i; 2] = [load(blocks[0]), load(blocks[1])];
            let mut add = |codes: [__m512i; 2], words: &[&[[i8; 4]]; QUERIES]| {
                for query in 0..QUERIES {
                    let steps = _mm512_set1_epi32(bytemuck::cast(words[query][line]));
                    sums[query][0] = _mm512_dpbusd_epi32(sums[query][0], codes[0], steps);
                    sums[query][1] = _mm512_dpbusd_epi32(sums[query][1], codes[1], steps);
                }
            };
            if NIBBLES {
                let upper = |codes| _mm512_and_si512(_mm512_srli_epi16::<4>(codes), mask);
                add([_mm512_and_si512(codes[0], mask), _mm512_and_si512(codes[1], mask)], &low);
                add([upper(codes[0]), upper(codes[1])], &high);
            } else {
                add(codes, &low);
            }
        }
        let mut out = [[[0; BLOCK_ROWS]; 2]; QUERIES];
        for (out, &sum) in out.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
            *out = i32x16::simd_from(avx512, sum).into();
        }
        out
    }
);

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn with_avx2<const QUERIES: usize, const NIBBLES: bool>(
        avx2: Avx2,
        block: &[Line],
        queries: [&[[i8; 4]]; QUERIES],
    ) -> [[i32; BLOCK_ROWS]; QUERIES] {
        let lines = block.len();
        let low: [_; QUERIES] = std::array::from_fn(|query| &queries[query][..lines]);
        let high: [_; QUERIES] = std::array::from_fn(|query| {
            &queries[query][if NIBBLES { lines } else { 0 }..][..lines]
        });
        let mask = _mm256_set1_epi8(15);
        let ones = _mm256_set1_epi16(1);
        let mut sums = [[_mm256_setzero_si256(); 2]; QUERIES];
        for line in 0..lines {
            let halves: [__m256i; 2] = bytemuck::cast(block[line]);
            for query in 0..QUERIES {
                let first = _mm256_set1_epi32(bytemuck::cast(low[query][line]));
                let second = _mm256_set1_epi32(bytemuck::cast(high[query][line]));
                for (sum, codes) in sums[query].iter_mut().zip(halves) {
                    let pairs = if NIBBLES {
                        let upper = _mm256_and_si256(_mm256_srli_epi16::<4>(codes), mask);
                        let lower = _mm256_maddubs_epi16(_mm256_and_si256(codes, mask), first);
                        _mm256_add_epi16(lower, _mm256_maddubs_epi16(upper, second))
                    } else {
                        _mm256_maddubs_epi16(codes, first)
                    };
                    *sum = _mm256_add_epi32(*sum, _mm256_madd_epi16(pairs, ones));
                }
            }
        }
        sums.map(bytemuck::cast)
    }
);
