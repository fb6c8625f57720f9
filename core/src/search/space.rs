//! Vectors as points, and distances as scores.

use super::sums::{self, LANES};
use crate::kernels::{Metric, vectorized};
use crate::values::Values;
use crate::values::typed::{Value, with_type};

/// The integer products of longer vectors could overflow.
pub const MAX_DIMENSIONS: usize = 1 << 15;
/// Outside of these, sums in `f32` may overflow or lose everything.
const SAFE_SQUARES: std::ops::Range<f32> = 1e-24..1e28;
/// More than all that a vector of the smallest safe length can hold.
const NEGLIGIBLE: f32 = 1e-11;
/// Far more than the share of a score by which its exact computation, in `f64`, is rounded.
const EXACT_ROUNDING: f32 = 1e-9;

/// Where the vectors of one column lie, and how they are compared.
#[derive(Clone, Debug)]
pub struct Space {
    metric: Metric,
    dimensions: usize,
    /// With zeros up to the width.
    mean: Vec<f32>,
    mean_length: f32,
    /// A sign for each dimension, in the size that makes the rotation keep lengths.
    signs: Vec<f32>,
}

/// A vector that is centred and rotated.
#[derive(Clone, Debug, Default)]
pub struct Point {
    pub(super) values: Vec<f32>,
    scratch: Vec<f32>,
    pub(super) length: f32,
    /// Its own term of any score, when it is a row.
    pub(super) constant: f32,
    /// At least its length and the mean's before centring, which rounding errors grow with.
    pub(super) size: f32,
}

/// A query as 8-bit steps.
#[derive(Clone, Debug)]
pub struct Probe {
    pub(super) values: Vec<f32>,
    pub(super) steps: Vec<i8>,
    pub(super) step: f32,
    pub(super) sum: i32,
    /// At least its distance from the true point.
    pub(super) error: f32,
    /// The share of `error` that is rounding in `f32`.
    pub(super) rounding: f32,
    pub(super) metric: Metric,
    /// What a score has besides the distance, less some room for rounding.
    offset: f64,
}

/// A fixed random bit, by the finalizer of SplitMix64. Stored indexes depend on it.
fn is_flipped(dimension: usize) -> bool {
    let mut bits = (dimension as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits >> 63 == 1
}

impl Metric {
    /// Whether a query lies near the centroids of its winners, so that errors are best measured from
    /// those. The largest products are with the longest rows, which may lie far from it.
    pub(super) fn keeps_queries_near(self) -> bool {
        self != Self::InnerProduct
    }
}

impl Space {
    /// The space around `mean`, which has one value for each dimension. Any finite mean is right,
    /// and one near the vectors gives tight bounds.
    pub fn new(metric: Metric, mean: &[f32]) -> Self {
        let width = mean.len().next_multiple_of(LANES).max(LANES);
        let mut padded = mean.to_vec();
        padded.resize(width, 0.0);
        let size = 0.5f64.powf(f64::from(width.ilog2()) / 2.0) as f32;
        Self {
            metric,
            dimensions: mean.len(),
            mean_length: sums::length(&padded),
            mean: padded,
            signs: (0..width).map(|index| if is_flipped(index) { -size } else { size }).collect(),
        }
    }

    /// The space around the mean of those `vectors` that can be bounded.
    pub fn around<'a>(
        metric: Metric,
        dimensions: usize,
        vectors: impl Iterator<Item = Values<'a>>,
    ) -> Self {
        let origin = Self::new(metric, &vec![0.0; dimensions]);
        let mut point = Point::default();
        let mut sums = vec![0.0f64; dimensions];
        let mut count = 0.0;
        for vector in vectors {
            if origin.load(vector, &mut point) {
                vectorized!(for (sum, &value) in sums.iter_mut().zip(&point.values) {
                    *sum += f64::from(value);
                });
                count += 1.0;
            }
        }
        Self::new(
            metric,
            &Vec::from_iter(sums.iter().map(|sum| (sum / f64::max(count, 1.0)) as f32)),
        )
    }

    /// How vectors are compared.
    pub fn metric(&self) -> Metric {
        self.metric
    }

    /// The centre.
    pub fn mean(&self) -> &[f32] {
        &self.mean[..self.dimensions]
    }

    /// The number of values of a point.
    pub fn width(&self) -> usize {
        self.mean.len()
    }

    /// The most that rounding moves any of our sums, relative to the lengths that go into it.
    pub(super) fn rounding(&self) -> f32 {
        (self.width() / 8 + 64) as f32 * f32::EPSILON
    }

    /// The length by which the rounding of a point is multiplied in its constant.
    pub(super) fn leverage(&self, point: &Point) -> f32 {
        if self.metric == Metric::InnerProduct { self.mean_length } else { point.length }
    }

    pub(super) fn exact_rounding(point: &Point) -> f32 {
        EXACT_ROUNDING * point.size * point.size
    }

    /// Makes `point` the vector in `f32`, with length 1 for cosines, if it can be bounded.
    fn load(&self, vector: Values, point: &mut Point) -> bool {
        point.values.resize(self.width(), 0.0);
        let (values, padding) = point.values.split_at_mut(self.dimensions);
        padding.fill(0.0);
        with_type!(vector.value_type(), T => vectorized!(
            for (out, &value) in values.iter_mut().zip(vector.typed::<T>()) {
                *out = Value::to_f64(value) as f32;
            }
        ));
        let squares = vectorized!(sums::dot(&point.values, &point.values));
        if self.metric != Metric::Cosine {
            point.size = squares.sqrt() + self.mean_length;
            return squares < SAFE_SQUARES.end && self.dimensions <= MAX_DIMENSIONS;
        }
        let inverse = squares.sqrt().recip();
        vectorized!(point.values.iter_mut().for_each(|value| *value *= inverse));
        point.size = 1.0 + self.mean_length;
        SAFE_SQUARES.contains(&squares) && self.dimensions <= MAX_DIMENSIONS
    }

    /// Makes `point` that of `vector`. It gives false if no score of the vector can be bounded, as
    /// for one that is huge or has a NaN.
    pub fn place(&self, vector: Values, point: &mut Point) -> bool {
        if !self.load(vector, point) {
            return false;
        }
        let Point { values, scratch, length, constant, .. } = point;
        vectorized!({
            values.iter_mut().zip(&self.mean).for_each(|(value, mean)| *value -= mean);
            *length = sums::length(values);
            *constant = match self.metric {
                Metric::InnerProduct => sums::dot(values, &self.mean),
                _ => -0.5 * *length * *length,
            };
            self.rotate(values, scratch);
        });
        true
    }

    /// Random signs, then a Walsh–Hadamard transform in the form that suits any even width.
    #[inline(always)]
    fn rotate(&self, values: &mut Vec<f32>, scratch: &mut Vec<f32>) {
        scratch.resize(values.len(), 0.0);
        values.iter_mut().zip(&self.signs).for_each(|(value, sign)| *value *= sign);
        for _ in 0..values.len().ilog2() {
            let (first, second) = values.split_at(values.len() / 2);
            for ((out, x), y) in scratch.as_chunks_mut().0.iter_mut().zip(first).zip(second) {
                *out = [x + y, x - y];
            }
            std::mem::swap(values, scratch);
        }
    }

    pub(super) fn rotated_mean(&self) -> Vec<f32> {
        let mut mean = self.mean.clone();
        self.rotate(&mut mean, &mut Vec::new());
        mean
    }

    /// The most by which rounding has moved `point`, or anything of `more` length that it is added to.
    pub(super) fn drift(&self, point: &Point, more: f32) -> f32 {
        self.rounding() * (point.size + more) + NEGLIGIBLE
    }

    /// Prepares a query. If its scores cannot be bounded, no row is ruled out for it.
    pub fn probe(&self, vector: Values) -> Probe {
        let mut point = Point::default();
        if !self.place(vector, &mut point) {
            point.values.fill(0.0);
            return Probe { error: f32::INFINITY, ..self.probe_at(&point) };
        }
        let vector = vector.to_f64();
        let norm = match self.metric {
            Metric::Cosine => vector.iter().map(|value| value * value).sum::<f64>().sqrt(),
            _ => 1.0,
        };
        let pairs =
            vector.iter().zip(&self.mean).map(|(value, &mean)| (value / norm, f64::from(mean)));
        let offset: f64 = match self.metric {
            Metric::InnerProduct => pairs.map(|(value, mean)| -value * mean).sum(),
            _ => pairs.map(|(value, mean)| 0.5 * (value - mean) * (value - mean)).sum(),
        };
        let mut probe = self.probe_at(&point);
        let lost = |(value, &steps): (&f32, &i8)| (value - f32::from(steps) * probe.step).powi(2);
        probe.rounding = 2.0 * self.drift(&point, 0.0);
        probe.error = probe.values.iter().zip(&probe.steps).map(lost).sum::<f32>().sqrt() * 1.01
            + probe.rounding;
        probe.offset = offset - f64::from(Self::exact_rounding(&point));
        probe
    }

    /// A probe that only estimates, which is enough to find the centroid of a row.
    pub fn probe_at(&self, point: &Point) -> Probe {
        let mut steps = vec![0; point.values.len()];
        let (step, sum) = vectorized!({
            let step = (sums::largest_magnitude(&point.values) / 127.0).max(f32::MIN_POSITIVE);
            let inverse = step.recip();
            for (out, value) in steps.iter_mut().zip(&point.values) {
                *out = sums::nearest_integer(value * inverse) as i8;
            }
            (step, steps.iter().map(|&steps| i32::from(steps)).sum())
        });
        let values = point.values.clone();
        Probe {
            values,
            steps,
            step,
            sum,
            error: 0.0,
            rounding: 0.0,
            metric: self.metric,
            offset: 0.0,
        }
    }
}

impl Probe {
    /// No more than the score of any row that is as near as `distance`, or as similar.
    pub fn score(&self, distance: f64) -> f32 {
        let nearness = match self.metric {
            Metric::Cosine => -distance,
            Metric::InnerProduct => distance,
            Metric::Euclidean => -0.5 * distance * distance,
        };
        ((nearness + self.offset) as f32).next_down()
    }
}
