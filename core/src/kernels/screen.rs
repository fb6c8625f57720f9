//! Bounds on distances, from `f32` sums that cost a fraction of the exact ones.
//!
//! A search computes exact distances only for the rows whose bounds leave them a chance.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::widen::Widen;
use super::{Metric, Nibbles, Query, UNROLL, is_safe, level, vectorized};
use crate::values::Decoder;
use crate::values::typed::with_type;

/// Past this length, the bounds would be too wide to rule anything out.
const MAX_DIMENSIONS: usize = 1 << 16;
/// A row's sum of squares in this range has neither overflowed nor lost anything that matters.
const SAFE_SQUARES: std::ops::Range<f32> = 1e-24..1e30;

/// A query prepared for bounding its distances.
#[derive(Clone, Debug)]
pub struct Screen {
    metric: Metric,
    unit: Vec<f32>,
    integers: Option<IntegerQuery>,
    length: f64,
    /// Twice the most that rounding moves a sum, relative to the lengths of its two vectors.
    slack: f64,
}

/// The query's direction in steps, by which `int8` codes are multiplied 16 to an instruction.
#[derive(Clone, Debug)]
struct IntegerQuery {
    steps: Vec<i16>,
    step: f32,
    /// Its distance from the true direction.
    error: f64,
}

impl IntegerQuery {
    fn new(unit: &[f32]) -> Option<Self> {
        // Sums must fit in 32 bits, which would leave a longer query too few steps.
        let most = (i32::MAX as usize / 128 / unit.len()).min(i16::MAX as usize) as f32;
        let step = unit.iter().fold(0.0, |largest, value| value.abs().max(largest)) / most;
        let steps: Vec<_> = unit.iter().map(|value| (value / step).round() as i16).collect();
        let miss =
            |(&value, &steps): (&f32, &i16)| f64::from(value) - f64::from(steps) * f64::from(step);
        let error = unit.iter().zip(&steps).map(|pair| miss(pair).powi(2)).sum::<f64>().sqrt();
        (most >= 2048.0).then_some(Self { steps, step, error })
    }

    fn sum_rows(&self, codes: &[i8], scales: &[[u8; 4]], out: &mut [[f32; 2]]) {
        let rows = codes.chunks_exact(self.steps.len()).zip(scales);
        vectorized!(for (out, (row, &scale)) in out.iter_mut().zip(rows) {
            let (mut dot, mut squares, scale) = (0, 0, f32::from_le_bytes(scale));
            for (&code, &steps) in row.iter().zip(&self.steps) {
                dot += i32::from(code) * i32::from(steps);
                squares += i32::from(code) * i32::from(code);
            }
            *out = [dot as f32 * self.step * scale, squares as f32 * scale * scale];
        });
    }
}

impl Screen {
    /// Gives `None` for a query whose distances cannot be bounded.
    pub fn new(query: &Query) -> Option<Self> {
        let (vector, metric) = (query.vector(), query.metric());
        let squares: f64 = vector.iter().map(|value| value * value).sum();
        if !is_safe(squares) || vector.len() > MAX_DIMENSIONS {
            return None;
        }
        let unit: Vec<_> = vector.iter().map(|value| (value / squares.sqrt()) as f32).collect();
        let integers = IntegerQuery::new(&unit);
        let rounding = (vector.len() + 16) as f64 * f64::from(f32::EPSILON);
        let slack = rounding + integers.as_ref().map_or(0.0, |integers| 2.0 * integers.error);
        Some(Self { metric, unit, integers, length: squares.sqrt(), slack })
    }

    /// The length of the vector.
    pub fn dimensions(&self) -> usize {
        self.unit.len()
    }

    /// For each row of a stored matrix from `first_row` on, sets `out` to the row's inner product
    /// with the query's direction, and its sum of squares.
    pub fn sum_stored(&self, matrix: &Decoder, first_row: u64, mut out: &mut [[f32; 2]]) {
        let (width, first) = (self.dimensions(), first_row as usize);
        let range = first_row * width as u64..(first_row + out.len() as u64) * width as u64;
        if let Some((integers, (codes, scales))) =
            self.integers.as_ref().zip(matrix.scaled_rows(width as u64))
        {
            integers.sum_rows(&codes[first * width..], &scales[first..], out);
        } else if let Some(codes) = matrix.bfloat16_codes() {
            dispatch!(level(), simd => self.sum_rows(simd, &codes[first * width..], out));
        } else if !width.is_multiple_of(Nibbles::GROUP)
            || matrix
                .with_nibbles(range.clone(), |nibbles| nibbles.sum_rows(&self.unit, out))
                .is_none()
        {
            matrix.for_each_piece(range, width, |rows| {
                let done = out.split_off_mut(..rows.len() / width).unwrap_or_default();
with_type!(rows.value_type(), T => dispatch!(level(), simd => self.sum_rows(simd, rows.typed::<T>(), done)));
            });
        }
    }

    #[inline(always)]
    fn sum_rows<S: Simd, T: Widen>(&self, simd: S, rows: &[T], out: &mut [[f32; 2]]) {
        let (unit, lanes, zero) = (&self.unit[..], S::f32s::LEN, S::f32s::splat(simd, 0.0));
        let (unrolled, whole) =
            (unit.len() - unit.len() % (UNROLL * lanes), unit.len() - unit.len() % lanes);
        for (out, row) in out.iter_mut().zip(rows.chunks_exact(unit.len())) {
            let (mut dots, mut norms) = ([zero; UNROLL], [zero; UNROLL]);
            macro_rules! add {
                ($sum:expr, $row:expr, $unit:expr) => {{
                    let x = T::vector(simd, &$row[..lanes]);
                    let unit = S::f32s::from_slice(simd, &$unit[..lanes]);
                    (dots[$sum], norms[$sum]) =
                        (x.mul_add(unit, dots[$sum]), x.mul_add(x, norms[$sum]));
                }};
            }
            for (row, unit) in
                row.chunks_exact(UNROLL * lanes).zip(unit.chunks_exact(UNROLL * lanes))
            {
                for sum in 0..UNROLL {
                    add!(sum, row[sum * lanes..], unit[sum * lanes..]);
                }
            }
            for (row, unit) in
                row[unrolled..].chunks_exact(lanes).zip(unit[unrolled..].chunks_exact(lanes))
            {
                add!(0, row, unit);
            }
            let (mut dot, mut squares) = (0.0, 0.0);
            if whole > 0 {
                dot = ((dots[0] + dots[1]) + (dots[2] + dots[3])).reduce_sum();
                squares = ((norms[0] + norms[1]) + (norms[2] + norms[3])).reduce_sum();
            }
            for (x, &q) in row[whole..].iter().map(|x| x.scalar()).zip(&unit[whole..]) {
                (dot, squares) = (dot + x * q, squares + x * x);
            }
            *out = [dot, squares];
        }
    }

    /// From [`Self::sum_stored`], the least and the most that each row's rank can be, or NaN if
    /// that is unknown. Ranks order rows as their exact results do.
    pub fn bounds(&self, sums: &[[f32; 2]]) -> Vec<[f64; 2]> {
        let (&Self { length, slack, .. }, mut out) = (self, vec![[0.0; 2]; sums.len()]);
        macro_rules! each {
            (|$dot:ident, $norm:ident| $rank_and_error:expr) => {
                vectorized!(for (out, &[dot, squares]) in out.iter_mut().zip(sums) {
                    let is_safe = SAFE_SQUARES.contains(&squares);
                    let ($dot, $norm) = (
                        f64::from(dot),
                        f64::from(if is_safe { squares.sqrt() } else { f32::NAN }),
                    );
                    let (rank, error) = $rank_and_error;
                    *out = [rank - error, rank + error];
                })
            };
        }
        match self.metric {
            Metric::Cosine => each!(|dot, norm| (-dot / norm, 2.0 * slack)),
            Metric::InnerProduct => each!(|dot, norm| (dot, slack * norm)),
            Metric::Euclidean => each!(|dot, norm| (
                norm * norm - 2.0 * dot * length,
                slack * (norm + length) * (norm + length)
            )),
        }
        out
    }
}
