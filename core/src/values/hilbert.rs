//! Positions along a Hilbert curve, by Skilling's transform, which the specification makes
//! normative. Many points take each step together, so that the loops vectorize.

use std::ops::Range;

use crate::kernels::vectorized;

const POINTS: usize = 256;

/// Appends the offsets of the row-major positions `range` in a cube whose side is 2^`order`.
pub(super) fn locate(rank: usize, order: u32, range: Range<u64>, out: &mut Vec<i64>) {
    // A cube has at least two axes and under 2⁶⁴ elements, so coordinates fit in 32 bits.
    let mut axes = vec![[0; POINTS]; rank];
    for start in range.clone().step_by(POINTS) {
        let offsets = vectorized!(offsets(&mut axes, order, start));
        out.extend(&offsets[..POINTS.min((range.end - start) as usize)]);
    }
}

#[inline(always)]
fn offsets(axes: &mut [[u32; POINTS]], order: u32, start: u64) -> [i64; POINTS] {
    for (axis, shift) in axes.iter_mut().rev().zip((0..).step_by(order as usize)) {
        for (point, x) in axis.iter_mut().enumerate() {
            *x = ((start + point as u64) >> shift) as u32 & ((1 << order) - 1);
        }
    }
    let (first, rest) = axes.split_at_mut(1);
    for level in (1..order).rev() {
        let below = (1 << level) - 1;
        for x in &mut first[0] {
            *x ^= below & (*x >> level & 1).wrapping_neg();
        }
        for axis in &mut *rest {
            for (x, y) in first[0].iter_mut().zip(axis) {
                let set = (*y >> level & 1).wrapping_neg();
                let exchanged = (*x ^ *y) & below & !set;
                *x ^= exchanged | (below & set);
                *y ^= exchanged;
            }
        }
    }
    // Interleaving the axes leaves the Gray code of the offset.
    let mut codes = [0; POINTS];
    for level in (0..order).rev() {
        for axis in &*axes {
            for (code, x) in codes.iter_mut().zip(axis) {
                *code = *code << 1 | i64::from(x >> level & 1);
            }
        }
    }
    for code in &mut codes {
        *code = [1, 2, 4, 8, 16, 32].iter().fold(*code as u64, |code, by| code ^ code >> by) as i64;
    }
    codes
}
