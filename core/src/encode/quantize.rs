//! Choosing scales, and the codes that go with them.

use super::{QuantizeSpec, Scheme};
use crate::kernels::vectorized;
use crate::quantization::NF4_LEVELS;
use crate::values::minifloat::{Minifloat, power_of_two};

/// The least and greatest of some values and of zero.
pub(super) type Extent = (f32, f32);

/// A scale and a zero point.
pub type Parameters = (f32, i32);

#[inline(always)]
pub(super) fn extend((least, greatest): Extent, values: &[f64]) -> Extent {
    // As integers, the magnitudes of each sign have a maximum that vectorizes.
    let (mut negative, mut positive) = (least.abs().to_bits(), greatest.to_bits());
    for &value in values {
        let magnitude = (value as f32).abs().to_bits();
        negative = negative.max(if value < 0.0 { magnitude } else { 0 });
        positive = positive.max(if value < 0.0 { 0 } else { magnitude });
    }
    (-f32::from_bits(negative), f32::from_bits(positive))
}

/// A scale next to `scale` that is chosen again when the values that it decodes to are quantized,
/// as they are when a query copies them. `levels` are those of the two ends of the `extent`.
fn repeatable(scale: f32, levels: [f32; 2], extent: [f32; 2]) -> f32 {
    let decoded = |scale: f32| levels.map(|level| scale * level);
    let first_that_gives = |ends: [f32; 2]| {
        let near = (-3..=3).map(|step| f32::from_bits(scale.to_bits().wrapping_add_signed(step)));
        near.filter(|scale| scale.is_normal()).find(|&scale| decoded(scale) == ends)
    };
    first_that_gives(extent).or_else(|| first_that_gives(decoded(scale))).unwrap_or(scale)
}

/// `scale`, or a slightly smaller one if an end of the `extent` lies midway between two codes. It
/// must round outwards, or the values that it decodes to would have a shorter extent.
fn reaching(scale: f32, levels: [f32; 2], extent: [f64; 2]) -> f32 {
    let reaches = |scale: &f32| {
        let falls_short = |end: usize| {
            extent[end].abs() / f64::from(*scale) < f64::from(levels[end].abs()) - 0.5 + 1e-9
        };
        scale.is_normal() && !falls_short(0) && !falls_short(1)
    };
    let smaller = std::iter::successors(Some(scale), |scale| Some(scale.next_down()));
    smaller.take(4).find(reaches).unwrap_or(scale)
}

impl QuantizeSpec {
    fn code_range(&self) -> (f64, f64) {
        match (self.storage.integer_range(), Minifloat::of(self.storage)) {
            (Some((min, max)), _) => (min as f64, max as f64),
            (None, format) => format.map_or((0.0, 0.0), |f| (-f64::from(f.max()), f.max().into())),
        }
    }

    /// The smallest scale under which nothing in `extent` is clipped.
    pub(super) fn parameters(&self, (least, greatest): Extent) -> Parameters {
        let (min_code, max_code) = self.code_range();
        let (least, greatest) = (f64::from(least), f64::from(greatest));
        let largest = greatest.max(-least);
        let usable = |span: f64, steps: f64| {
            // The top code must not round to infinity when it is scaled back.
            let top = (steps * largest / span).round().max(1.0);
            let (scale, most) =
                ((span / steps) as f32, ((f64::from(f32::MAX) / top) as f32).next_down());
            if span == 0.0 {
                1.0
            } else if scale.is_normal() {
                scale.min(most)
            } else {
                // Subnormals are coarse. A power of two clips nothing, and divides any larger one.
                (span / steps).log2().ceil().max(-149.0).exp2() as f32
            }
        };
        match self.scheme {
            Scheme::Nf4 => (largest as f32, 0),
            Scheme::Mxfp => {
                let most = (f64::from(f32::MAX) / max_code).log2().floor();
                (
                    power_of_two((largest / max_code).log2().ceil().clamp(-126.0, most) as i32)
                        as f32,
                    0,
                )
            }
            _ if self.has_zero_points() => {
                let scale = usable(greatest - least, max_code - min_code);
                let zero_point = (min_code - least / f64::from(scale)).round().min(max_code);
                let levels = [min_code, max_code].map(|code| (code - zero_point) as f32);
                let scale = reaching(scale, levels, [least, greatest]);
                (repeatable(scale, levels, [least as f32, greatest as f32]), zero_point as i32)
            }
            _ => (usable(largest, max_code), 0),
        }
    }

    /// Unpacked codes for values that are already divided by their scales and shifted.
    pub(super) fn codes(&self, levels: &[f64]) -> Vec<u8> {
        let (min, max) = self.code_range();
        let mut codes = vec![0; levels.len() * self.storage.code_width()];
        // Adding this leaves the nearest integer in the low bits.
        const ROUNDER: f64 = (3u64 << 51) as f64;
        let integer = |level: f64| (level.max(min).min(max) + ROUNDER).to_bits();
        match (self.scheme, Minifloat::of(self.storage), self.storage.bits()) {
            (Scheme::Nf4, ..) => {
                let midpoints: [f32; 15] =
                    std::array::from_fn(|at| NF4_LEVELS[at].midpoint(NF4_LEVELS[at + 1]));
                vectorized!(for (code, &level) in codes.iter_mut().zip(levels) {
                    *code = midpoints
                        .iter()
                        .map(|&midpoint| u32::from(level as f32 > midpoint))
                        .sum::<u32>() as u8;
                });
            }
            (_, Some(format), _) => {
                vectorized!(for (code, &level) in codes.iter_mut().zip(levels) {
                    *code = format.encode(level.max(min).min(max)) as u8;
                })
            }
            (.., 16) => {
                vectorized!(for (code, &level) in codes.as_chunks_mut().0.iter_mut().zip(levels) {
                    *code = (integer(level) as u16).to_le_bytes();
                })
            }
            (.., bits) => vectorized!(for (code, &level) in codes.iter_mut().zip(levels) {
                *code = (integer(level) & ((1 << bits) - 1)) as u8;
            }),
        }
        codes
    }
}
