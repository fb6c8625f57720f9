//! Working on 4-bit codes while they are still packed.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16, u32x8, u32x16};

use super::level;
use super::lookup::entries;

/// Codes whose values are table entries times scales, in groups that share a scale.
#[derive(Clone, Copy)]
pub(crate) struct Nibbles<'a> {
    pub table: &'a [f32; 16],
    pub groups: &'a [[u8; Nibbles::GROUP / 2]],
    pub scales: &'a [f32],
    /// The groups that the first scale still covers, and that each later one does.
    pub left: usize,
    pub run: usize,
}

/// Byte `n` of every entry of a table, for each `n`.
type Planes = [[u8; 16]; 4];

impl Nibbles<'_> {
    pub const GROUP: usize = 32;

    pub fn decode(self, out: &mut [f32]) {
        dispatch!(level(), simd => {
            let (mut nibbles, planes) = (self, self.planes());
            for (out, codes) in out.as_chunks_mut::<{ Nibbles::GROUP }>().0.iter_mut().zip(self.groups) {
                let [low, high] = nibbles.next_values(simd, &planes, codes);
                low.store_slice(&mut out[..16]);
                high.store_slice(&mut out[16..]);
            }
        });
    }

    /// For each row, which is as long as `query`: its inner product with that, and with itself.
    pub fn sum_rows(self, query: &[f32], out: &mut [[f32; 2]]) {
        dispatch!(level(), simd => {
            let (mut nibbles, planes) = (self, self.planes());
            let query = query.as_chunks::<{ Nibbles::GROUP }>().0;
            for (out, row) in out.iter_mut().zip(self.groups.chunks_exact(query.len())) {
                let [mut dot, mut squares] = [f32x16::splat(simd, 0.0); 2];
                for (codes, query) in row.iter().zip(query) {
                    let [low, high] = nibbles.next_values(simd, &planes, codes);
                    dot = low.mul_add(f32x16::from_slice(simd, &query[..16]), dot);
                    dot = high.mul_add(f32x16::from_slice(simd, &query[16..]), dot);
                    squares = high.mul_add(high, low.mul_add(low, squares));
                }
                *out = [dot.reduce_sum(), squares.reduce_sum()];
            }
        });
    }

    fn planes(&self) -> Planes {
        [0, 1, 2, 3].map(|byte| self.table.map(|entry| entry.to_le_bytes()[byte]))
    }

    #[inline(always)]
    fn next_values<S: Simd>(
        &mut self,
        simd: S,
        planes: &Planes,
        codes: &[u8; 16],
    ) -> [f32x16<S>; 2] {
        let ([low, high], scale) = (self.levels(simd, planes, codes), self.scales[0]);
        self.left -= 1;
        if self.left == 0 {
            (self.scales, self.left) = (&self.scales[1..], self.run);
        }
        [low * scale, high * scale]
    }

    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    fn levels<S: Simd>(&self, simd: S, planes: &Planes, codes: &[u8; 16]) -> [f32x16<S>; 2] {
        #[cfg(target_arch = "x86_64")]
        if let fearless_simd::Level::Avx2(avx2) = simd.level() {
            let [low, high]: [[f32; 16]; 2] = bytemuck::cast(levels_avx2(avx2, planes, codes));
            return [f32x16::from_slice(simd, &low), f32x16::from_slice(simd, &high)];
        }
        let shifts = u32x16::from_fn(
            simd,
            #[inline(always)]
            |lane| 4 * (lane as u32 % 8),
        );
        let (table, [a, b, c, d]) =
            (f32x16::from_slice(simd, self.table), bytemuck::cast::<_, [u32; 4]>(*codes));
        let low = u32x8::splat(simd, a).combine(u32x8::splat(simd, b));
        let high = u32x8::splat(simd, c).combine(u32x8::splat(simd, d));
        [entries(simd, table, low >> shifts), entries(simd, table, high >> shifts)]
    }
}

// Shuffles of bytes cost a third of what picking among floats does, so each byte is looked up alone.
#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn levels_avx2(avx2: Avx2, planes: &Planes, codes: &[u8; 16]) -> [__m256; 4] {
        let twice = |bytes: &[u8; 16]| _mm256_broadcastsi128_si256(bytemuck::cast(*bytes));
        // Unpacking keeps to the halves of a vector, so those get alternate runs of four codes.
        // A high byte of 0x80 widens each pair of codes to 16 bits.
        const DEAL: [u16; 16] = [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15];
        let deal = _mm256_or_si256(bytemuck::cast(DEAL), _mm256_set1_epi16(i16::MIN));
        let pairs = _mm256_shuffle_epi8(twice(codes), deal);
        let codes = _mm256_and_si256(
            _mm256_or_si256(pairs, _mm256_slli_epi16::<4>(pairs)),
            _mm256_set1_epi8(15),
        );
        let byte = |plane: usize| _mm256_shuffle_epi8(twice(&planes[plane]), codes);
        let (a, b, c, d) = (byte(0), byte(1), byte(2), byte(3));
        let (first_low, first_high) = (_mm256_unpacklo_epi8(a, b), _mm256_unpacklo_epi8(c, d));
        let (last_low, last_high) = (_mm256_unpackhi_epi8(a, b), _mm256_unpackhi_epi8(c, d));
        bytemuck::cast([
            _mm256_unpacklo_epi16(first_low, first_high),
            _mm256_unpackhi_epi16(first_low, first_high),
            _mm256_unpacklo_epi16(last_low, last_high),
            _mm256_unpackhi_epi16(last_low, last_high),
        ])
    }
);
