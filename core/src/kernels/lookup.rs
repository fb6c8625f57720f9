//! Looking 4-bit codes up in a table of 16 floats, which fits in vector registers.

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16, u8x64, u32x8, u32x16};

/// Sets each of `out` to the entry that the low four bits of its code name.
pub(crate) fn look_up(table: &[f32; 16], codes: &[u8], out: &mut [f32]) {
    let (groups, tail) = out.as_chunks_mut::<16>();
    let (code_groups, code_tail) = codes.as_chunks::<16>();
    dispatch!(super::level(), simd => {
        let table = f32x16::from_slice(simd, table);
        for (values, codes) in groups.iter_mut().zip(code_groups) {
            entries(table, u32x16::from_fn(simd, |lane| codes[lane].into())).store_slice(values);
        }
    });
    for (value, code) in tail.iter_mut().zip(code_tail) {
        *value = table[usize::from(code & 15)];
    }
}

/// The same for codes that are still packed, with each entry multiplied by a scale. The first scale
/// covers `runs.0` groups of 16 values, and each later one `runs.1`.
pub(crate) fn look_up_scaled(
    table: &[f32; 16],
    packed: &[u8],
    scales: &[f32],
    runs: (usize, usize),
    out: &mut [f32],
) {
    dispatch!(super::level(), simd => {
        let table = f32x16::from_slice(simd, table);
        let shifts = u32x16::from_fn(simd, |lane| 4 * (lane as u32 % 8));
        let (mut scale, mut left) = (0, runs.0);
        for (values, codes) in out.as_chunks_mut::<16>().0.iter_mut().zip(packed.as_chunks::<8>().0) {
            let [low, high] = bytemuck::cast::<_, [u32; 2]>(*codes);
            let words = u32x8::splat(simd, low).combine(u32x8::splat(simd, high));
            (entries(table, words >> shifts) * scales[scale]).store_slice(values);
            (scale, left) = if left == 1 { (scale + 1, runs.1) } else { (scale, left - 1) };
        }
    });
}

#[inline(always)]
fn entries<S: Simd>(table: f32x16<S>, codes: u32x16<S>) -> f32x16<S> {
    let bytes: u8x64<S> = ((codes & 15) * 0x0404_0404 + 0x0302_0100).bitcast();
    table.bitcast::<u8x64<S>>().swizzle_dyn(bytes).bitcast()
}
