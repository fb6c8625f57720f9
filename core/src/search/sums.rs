//! Sums over `f32` slices whose length is a multiple of [`LANES`]. Callers choose the instruction set.

pub(super) const LANES: usize = 16;

#[inline(always)]
fn sum_of(left: &[f32], right: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let mut sums = [0.0; LANES];
    for (left, right) in left.as_chunks::<LANES>().0.iter().zip(right.as_chunks::<LANES>().0) {
        for lane in 0..LANES {
            sums[lane] += term(left[lane], right[lane]);
        }
    }
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            sums[lane] += sums[lane + half];
        }
    }
    sums[0]
}

#[inline(always)]
pub(super) fn dot(left: &[f32], right: &[f32]) -> f32 {
    sum_of(
        left,
        right,
        #[inline(always)]
        |x, y| x * y,
    )
}

#[inline(always)]
pub(super) fn length(values: &[f32]) -> f32 {
    dot(values, values).sqrt()
}

#[inline(always)]
pub(super) fn distance(left: &[f32], right: &[f32]) -> f32 {
    sum_of(
        left,
        right,
        #[inline(always)]
        |x, y| (x - y) * (x - y),
    )
    .sqrt()
}

#[inline(always)]
pub(super) fn largest_magnitude(values: &[f32]) -> f32 {
    // As integers, magnitudes have a maximum that vectorizes.
    f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())))
}

/// The nearest integer to a small number, in a form that vectorizes.
#[inline(always)]
pub(super) fn nearest_integer(value: f32) -> i32 {
    const ROUNDER: f32 = (3 << 22) as f32;
    ((value + ROUNDER).to_bits() as i32).wrapping_sub(ROUNDER.to_bits() as i32)
}
