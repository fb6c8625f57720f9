//! Looking 4-bit codes up in a table of 16 floats, which fits in vector registers.

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16, u8x64, u32x16};

/// Sets each of `out` to the entry that the low four bits of its code name.
pub(crate) fn look_up(table: &[f32; 16], codes: &[u8], out: &mut [f32]) {
    let (groups, tail) = out.as_chunks_mut::<16>();
    let (code_groups, code_tail) = codes.as_chunks::<16>();
    dispatch!(super::level(), simd => {
        let entries: u8x64<_> = f32x16::from_slice(simd, table).bitcast();
        for (values, codes) in groups.iter_mut().zip(code_groups) {
            let indices = u32x16::from_fn(simd, |lane| u32::from(codes[lane] & 15));
            let bytes: u8x64<_> = (indices * 0x0404_0404 + 0x0302_0100).bitcast();
            entries.swizzle_dyn(bytes).bitcast::<f32x16<_>>().store_slice(values);
        }
    });
    for (value, code) in tail.iter_mut().zip(code_tail) {
        *value = table[usize::from(code & 15)];
    }
}
