//! Bounds on distances, from `f32` sums that cost a fraction of the exact ones.
//!
//! A search computes exact distances only for the rows whose bounds leave them a chance.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::widen::Widen;
use super::{Metric, Query, UNROLL, is_safe, level, vectorized};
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
    length: f64,
    /// Twice the most that rounding moves a sum, relative to the lengths of its two vectors.
    slack: f64,
}

impl Screen {
    /// Gives `None` for a query whose distances cannot be bounded.
    pub fn new(query: &Query) -> Option<Self> {
        let (vector, metric) = (query.vector(), query.metric());
        let squares: f64 = vector.iter().map(|value| value * value).sum();
        (is_safe(squares) && vector.len() <= MAX_DIMENSIONS).then(|| Self {
            metric,
            unit: vector.iter().map(|value| (value / squares.sqrt()) as f32).collect(),
            length: squares.sqrt(),
            slack: (vector.len() + 16) as f64 * f64::from(f32::EPSILON),
        })
    }

    /// The length of the vector.
    pub fn dimensions(&self) -> usize {
        self.unit.len()
    }

    /// For each row of a stored matrix from `first_row` on, sets `out` to the row's inner product
    /// with the query's direction, and its sum of squares.
    pub fn sum_stored(&self, matrix: &Decoder, first_row: u64, mut out: &mut [[f32; 2]]) {
        let (width, first) = (self.dimensions(), first_row as usize);
        if let Some((codes, scales)) = matrix.scaled_rows(width as u64) {
            dispatch!(level(), simd => self.sum_rows(simd, &codes[first * width..], out));
            for ([dot, squares], &scale) in out.iter_mut().zip(&scales[first..]) {
                let scale = f32::from_le_bytes(scale);
                (*dot, *squares) = (*dot * scale, *squares * scale * scale);
            }
        } else if let Some(codes) = matrix.bfloat16_codes() {
            dispatch!(level(), simd => self.sum_rows(simd, &codes[first * width..], out));
        } else {
            let range = first_row * width as u64..(first_row + out.len() as u64) * width as u64;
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
