//! Distances between vectors.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::{UNROLL, is_safe, level, load, magnitude, rescaled_norm, total};
use crate::values::minifloat::decode_bfloat16;
use crate::values::typed::{Value, with_type};
use crate::values::{Decoder, Values};

/// How two vectors are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Metric {
    /// One minus the cosine of their angle; NaN if either is zero.
    Cosine,
    /// The sum of their products.
    InnerProduct,
    /// The length of their difference.
    Euclidean,
}

impl Metric {
    /// The name by which users choose it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cosine => "cosine",
            Self::InnerProduct => "dot",
            Self::Euclidean => "l2",
        }
    }
}

impl std::str::FromStr for Metric {
    type Err = crate::Error;

    fn from_str(name: &str) -> crate::Result<Self> {
        let all = [Self::Cosine, Self::InnerProduct, Self::Euclidean];
        let found = all.into_iter().find(|metric| metric.name().eq_ignore_ascii_case(name));
        found
            .ok_or_else(|| crate::error::invalid!("unknown metric `{name}`; use cosine, dot or l2"))
    }
}

/// A vector prepared for comparison with many others.
#[derive(Clone, Debug)]
pub struct Query {
    metric: Metric,
    vector: Vec<f64>,
    squares: f64,
}

impl Query {
    /// Prepares `vector`.
    pub fn new(metric: Metric, vector: Values) -> Self {
        let vector = vector.to_f64();
        let squares = match metric {
            Metric::Cosine => {
                dispatch!(level(), simd => sums::<_, _, true, false>(simd, &vector, &vector, f64::to_f64).0)
            }
            _ => 0.0,
        };
        Self { metric, vector, squares }
    }

    /// The length of the vector.
    pub fn dimensions(&self) -> usize {
        self.vector.len()
    }

    /// Its values.
    pub fn vector(&self) -> &[f64] {
        &self.vector
    }

    /// How it compares.
    pub fn metric(&self) -> Metric {
        self.metric
    }

    /// Compares the query with each of `out.len()` vectors that lie end to end in `rows`.
    pub fn compare(&self, rows: Values, out: &mut [f64]) {
        self.compare_at(level(), rows, out);
    }

    /// Compares the query with the rows of a stored matrix from `first_row` on, decoding them in
    /// cache-sized pieces.
    pub fn compare_stored(&self, matrix: &Decoder, first_row: u64, mut out: &mut [f64]) {
        let width = self.dimensions();
        if width == 0 {
            return self.compare(Values::from(&[0f32; 0][..]), out);
        }
        if let Some((codes, scales)) = matrix.scaled_rows(width as u64) {
            // The commonest quantization is undone in registers, with the same rounding.
            let (codes, scales) =
                (&codes[first_row as usize * width..], &scales[first_row as usize..]);
            let widen = |row: usize| {
                let scale = f32::from_le_bytes(scales[row]);
                move |code: i8| f64::from(scale * f32::from(code))
            };
            return dispatch!(level(), simd => self.compare_rows(simd, codes, out, widen));
        }
        if let Some(codes) = matrix.bfloat16_codes() {
            let (codes, widen) = (&codes[first_row as usize * width..], |code| {
                decode_bfloat16(u16::from_le_bytes(code)).into()
            });
            return dispatch!(level(), simd => self.compare_rows(simd, codes, out, |_| widen));
        }
        let range = first_row * width as u64..(first_row + out.len() as u64) * width as u64;
        matrix.for_each_piece(range, width, |rows| {
            let (done, rest) = std::mem::take(&mut out).split_at_mut(rows.len() / width);
            self.compare(rows, done);
            out = rest;
        });
    }

    fn compare_at(&self, level: Level, rows: Values, out: &mut [f64]) {
        assert_eq!(rows.len(), out.len() * self.dimensions(), "rows have the query's length");
        with_type!(rows.value_type(), T => dispatch!(level, simd => self.compare_rows(simd, rows.typed::<T>(), out, |_| <T as Value>::to_f64)));
    }

    /// `widen` gives the value of an element of the row with the given index.
    #[inline(always)]
    fn compare_rows<S: Simd, T: Copy, W: Fn(T) -> f64 + Copy>(
        &self,
        simd: S,
        rows: &[T],
        out: &mut [f64],
        widen: impl Fn(usize) -> W,
    ) {
        let query = &self.vector[..];
        for (index, out) in out.iter_mut().enumerate() {
            let (row, widen) = (&rows[index * query.len()..][..query.len()], widen(index));
            let (result, exact) = match self.metric {
                Metric::Cosine => {
                    let (dot, squares) = sums::<S, T, true, false>(simd, row, query, widen);
                    (
                        cosine(dot, (squares * self.squares).sqrt()),
                        is_safe(squares) && is_safe(self.squares),
                    )
                }
                Metric::InnerProduct => {
                    let dot = sums::<S, T, false, false>(simd, row, query, widen).0;
                    (dot, dot.is_finite())
                }
                Metric::Euclidean => {
                    let squares = sums::<S, T, false, true>(simd, row, query, widen).0;
                    (squares.sqrt(), is_safe(squares))
                }
            };
            *out = if exact { result } else { rescaled(row, query, widen).finish(self.metric) };
        }
    }
}

#[inline(always)]
fn cosine(dot: f64, norms: f64) -> f64 {
    1.0 - (dot / norms).clamp(-1.0, 1.0)
}

/// The sum of products, or of squared `DIFFERENCES`, and with `NORM` the row's sum of squares.
#[inline(always)]
fn sums<S: Simd, T: Copy, const NORM: bool, const DIFFERENCES: bool>(
    simd: S,
    row: &[T],
    query: &[f64],
    widen: impl Fn(T) -> f64 + Copy,
) -> (f64, f64) {
    let step = UNROLL * S::f64s::LEN;
    let (mut main, mut squares) = (0.0, 0.0);
    if row.len() >= step {
        let mut mains = [S::f64s::splat(simd, 0.0); UNROLL];
        let mut norms = mains;
        for (row, query) in row.chunks_exact(step).zip(query.chunks_exact(step)) {
            for vector in 0..UNROLL {
                let (x, q) =
                    (load(simd, row, vector, widen), load(simd, query, vector, f64::to_f64));
                let (left, right) = if DIFFERENCES { (x - q, x - q) } else { (x, q) };
                mains[vector] = left.mul_add(right, mains[vector]);
                if NORM {
                    norms[vector] = x.mul_add(x, norms[vector]);
                }
            }
        }
        (main, squares) = (total::<S>(mains), total::<S>(norms));
    }
    let done = row.len() - row.len() % step;
    for (&x, &q) in row[done..].iter().zip(&query[done..]) {
        let x = widen(x);
        main += if DIFFERENCES { (x - q) * (x - q) } else { x * q };
        squares += x * x;
    }
    (main, squares)
}

/// The Euclidean length of each segment.
pub(super) fn norms(values: Values, segments: &[std::ops::Range<usize>], out: &mut [f64]) {
    const ORIGIN: &[f64] = &[0.0; 2048];
    with_type!(values.value_type(), T => dispatch!(level(), simd => for (out, segment) in out.iter_mut().zip(segments) {
        let (row, mut squares) = (&values.typed::<T>()[segment.clone()], 0.0);
        for piece in row.chunks(ORIGIN.len()) {
            squares += sums::<_, T, true, false>(simd, piece, &ORIGIN[..piece.len()], <T as Value>::to_f64).1;
        }
        *out = if is_safe(squares) { squares.sqrt() } else { rescaled_norm(row.iter().map(|&value| Value::to_f64(value))) };
    }));
}

#[cold]
fn rescaled<T: Copy>(row: &[T], query: &[f64], widen: impl Fn(T) -> f64) -> PairSums {
    PairSums::rescaled(&row.iter().copied().map(widen).collect::<Vec<_>>(), query)
}

/// What every metric needs to know about two vectors, in a form that cannot overflow and that
/// adds up over their pieces.
#[derive(Clone, Copy, Debug, Default)]
pub struct PairSums {
    norms: [f64; 2],
    /// The inner product divided by both norms, or 0 if a norm is.
    cosine: f64,
    dot: f64,
    distance: f64,
}

impl PairSums {
    /// The sums of two pieces of equal length.
    pub fn of(left: Values, right: Values) -> Self {
        let (left, right) = (left.to_f64(), right.to_f64());
        let ((dot, left_squares), (differences, right_squares)) = dispatch!(level(), simd => (
            sums::<_, _, true, false>(simd, &left, &right, f64::to_f64),
            sums::<_, _, true, true>(simd, &right, &left, f64::to_f64),
        ));
        if !is_safe(left_squares) || !is_safe(right_squares) {
            return Self::rescaled(&left, &right);
        }
        let cosine = dot / (left_squares * right_squares).sqrt();
        Self {
            norms: [left_squares.sqrt(), right_squares.sqrt()],
            cosine,
            dot,
            distance: differences.sqrt(),
        }
    }

    fn rescaled(left: &[f64], right: &[f64]) -> Self {
        let scales = [left, right].map(|vector| magnitude(vector.iter().copied()));
        let scaled = left.iter().zip(right).map(|(x, y)| (x / scales[0], y / scales[1]));
        let (dot, xx, yy) = scaled
            .fold((0.0, 0.0, 0.0), |(dot, xx, yy), (x, y)| (dot + x * y, xx + x * x, yy + y * y));
        Self {
            norms: [xx.sqrt() * scales[0], yy.sqrt() * scales[1]],
            cosine: if xx * yy == 0.0 { 0.0 } else { dot / (xx * yy).sqrt() },
            dot: dot * scales[0].min(scales[1]) * scales[0].max(scales[1]),
            distance: rescaled_norm(left.iter().zip(right).map(|(x, y)| x - y)),
        }
    }

    /// Adds the sums of further pieces.
    pub fn merge(&mut self, other: &Self) {
        let norms = [0, 1].map(|side| self.norms[side].hypot(other.norms[side]));
        let share = |part: &Self| match part.cosine {
            0.0 => 0.0,
            cosine => cosine * (part.norms[0] / norms[0]) * (part.norms[1] / norms[1]),
        };
        let distance = self.distance.hypot(other.distance);
        *self =
            Self { norms, cosine: share(self) + share(other), dot: self.dot + other.dot, distance };
    }

    /// The metric of the whole vectors.
    pub fn finish(&self, metric: Metric) -> f64 {
        match metric {
            Metric::Cosine if self.norms.contains(&0.0) => f64::NAN,
            Metric::Cosine => cosine(self.cosine, 1.0),
            Metric::InnerProduct => self.dot,
            Metric::Euclidean => self.distance,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::levels;

    fn distance(level: Level, metric: Metric, row: Values, query: &[f64]) -> f64 {
        let mut out = [0.0];
        Query::new(metric, query.into()).compare_at(level, row, &mut out);
        out[0]
    }

    #[test]
    fn every_instruction_set_matches_the_plain_formulas() {
        for (level, length) in
            levels().into_iter().flat_map(|l| [1, 3, 31, 32, 100, 1537].map(|n| (l, n)))
        {
            let row: Vec<f32> = (0..length).map(|i| (i as f32 + 0.5).sin()).collect();
            let query: Vec<f64> = (0..length).map(|i| f64::from(3 * i).cos()).collect();
            let sum = |term: fn(f64, f64) -> f64| -> f64 {
                row.iter().zip(&query).map(|(&x, &q)| term(x.into(), q)).sum()
            };
            let norms = sum(|x, _| x * x).sqrt() * sum(|_, q| q * q).sqrt();
            for (metric, expected) in [
                (Metric::Cosine, 1.0 - sum(|x, q| x * q) / norms),
                (Metric::InnerProduct, sum(|x, q| x * q)),
                (Metric::Euclidean, sum(|x, q| (x - q).powi(2)).sqrt()),
            ] {
                let found = distance(level, metric, row[..].into(), &query);
                assert!(
                    (found - expected).abs() < 1e-11,
                    "{metric:?} {length}: {found} {expected}"
                );
            }
        }
    }

    #[test]
    fn very_large_and_very_small_values_stay_right() {
        for scale in [1e300, 1e-300, 2f64.powi(-1000) * 2f64.powi(-60)] {
            let row = [3.0 * scale, 4.0 * scale];
            let of = |metric, query: [f64; 2]| distance(level(), metric, row[..].into(), &query);
            assert!((of(Metric::Cosine, [scale, 0.0]) - 0.4).abs() < 1e-12);
            assert!((of(Metric::Euclidean, [0.0, 0.0]) / scale - 5.0).abs() < 1e-12);
            assert!(of(Metric::Cosine, [0.0, 0.0]).is_nan());
        }
        let cancelling = [1e300, 1e300];
        assert_eq!(
            distance(level(), Metric::InnerProduct, cancelling[..].into(), &[1e10, -1e10]).abs(),
            0.0
        );
    }
}
