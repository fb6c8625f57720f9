//! Numeric loops, compiled for several instruction sets and chosen at run time.
//!
//! Results are accumulated in `f64`, whatever the type of the values.

mod distance;
mod lookup;
mod nibbles;
mod reduce;
mod screen;
mod summary;
mod widen;

use std::sync::LazyLock;

pub use distance::{Metric, PairSums, Query};
use fearless_simd::prelude::*;
pub(crate) use lookup::look_up;
pub(crate) use nibbles::Nibbles;
pub use reduce::Reduction;
pub use screen::Screen;
pub use summary::{Detail, Summary};

/// The best instruction set of this processor.
pub(crate) fn level() -> fearless_simd::Level {
    static LEVEL: LazyLock<fearless_simd::Level> = LazyLock::new(fearless_simd::Level::new);
    *LEVEL
}

/// Compiles a plain loop once for each instruction set. What it calls must be inlined.
macro_rules! vectorized {
    ($body:expr) => {
        fearless_simd::dispatch!($crate::kernels::level(), _simd => $body)
    };
}

pub(crate) use vectorized;

/// Vectors that a loop handles in each turn, so that one sum need not wait for the last.
const UNROLL: usize = 4;

#[inline(always)]
fn load<S: Simd, T: Copy>(
    simd: S,
    values: &[T],
    vector: usize,
    widen: impl Fn(T) -> f64,
) -> S::f64s {
    let values = &values[vector * S::f64s::LEN..][..S::f64s::LEN];
    S::f64s::from_fn(
        simd,
        #[inline(always)]
        |lane| widen(values[lane]),
    )
}

#[inline(always)]
fn total<S: Simd>([a, b, c, d]: [S::f64s; UNROLL]) -> f64 {
    ((a + b) + (c + d)).reduce_sum()
}

/// Whether a sum of squares is far enough from both ends of `f64` to have lost nothing.
#[inline(always)]
fn is_safe(squares: f64) -> bool {
    (1e-150..1e150).contains(&squares)
}

/// A power of two near the largest magnitude, by which values can be divided exactly.
fn magnitude(values: impl Iterator<Item = f64>) -> f64 {
    let largest = values.fold(0.0, |largest, value| value.abs().max(largest));
    f64::from_bits(largest.to_bits() & (0x7FF << 52)).clamp(f64::MIN_POSITIVE, 2f64.powi(1023))
}

/// The Euclidean length of values of any size.
fn rescaled_norm(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let scale = magnitude(values.clone());
    values.fold(0.0, |sum, value| sum + (value / scale).powi(2)).sqrt() * scale
}

/// Each instruction set that this processor has, for tests to run a kernel on.
#[cfg(test)]
pub(crate) fn levels() -> Vec<fearless_simd::Level> {
    let mut levels = vec![fearless_simd::Level::baseline(), level()];
    #[cfg(target_arch = "x86_64")]
    levels.extend(level().as_avx2().map(fearless_simd::Level::Avx2));
    levels
}
