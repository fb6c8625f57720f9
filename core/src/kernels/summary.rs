//! Sums, extremes and counts in one pass over memory.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::{is_safe, level, load, rescaled_norm};
use crate::descriptor::{Statistics, StatisticsMask};
use crate::values::typed::{Value, with_type};
use crate::values::{ValueType, Values};

/// Values summed before their sum joins a compensated total.
const BLOCK: usize = 8192;

/// How much of a [`Summary`] is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// All but the standard deviation and the norm.
    Basic,
    /// Everything.
    Full,
}

/// Statistics of some values, with NumPy's meanings. Summaries of pieces merge.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    count: u64,
    nonzero: u64,
    has_nan: bool,
    /// The extremes leave NaN out.
    min: f64,
    max: f64,
    sum: f64,
    /// What rounding has dropped from `sum`.
    lost: f64,
    /// The Euclidean length of the values, and of their differences from the mean.
    norm: f64,
    spread: f64,
}

impl Default for Summary {
    fn default() -> Self {
        Self { min: f64::INFINITY, max: f64::NEG_INFINITY, ..Self::ZERO }
    }
}

impl Summary {
    const ZERO: Self = Self {
        count: 0,
        nonzero: 0,
        has_nan: false,
        min: 0.0,
        max: 0.0,
        sum: 0.0,
        lost: 0.0,
        norm: 0.0,
        spread: 0.0,
    };

    /// Summarizes `values`.
    pub fn of(values: Values, detail: Detail) -> Self {
        let mut whole = Self::default();
        Self::of_each(values, std::slice::from_ref(&(0..values.len())), detail, &mut |summary| {
            whole = summary
        });
        whole
    }

    pub(crate) fn zeros(count: u64) -> Self {
        if count == 0 { Self::default() } else { Self { count, ..Self::ZERO } }
    }

    /// Passes the summary of each segment to `visit`.
    pub(super) fn of_each(
        values: Values,
        segments: &[Range<usize>],
        detail: Detail,
        visit: &mut dyn FnMut(Self),
    ) {
        with_type!(values.value_type(), T => dispatch!(level(), simd => {
            let values = values.typed::<T>();
            for segment in segments {
                let mut summary = Self::default();
                for block in values[segment.clone()].chunks(BLOCK) {
                    summary.merge(&match detail {
                        Detail::Basic => Self::of_block::<_, T, false>(simd, block),
                        Detail::Full => Self::of_block::<_, T, true>(simd, block),
                    });
                }
                visit(summary);
            }
        }));
    }

    #[inline(always)]
    fn of_block<S: Simd, T: Value, const FULL: bool>(simd: S, values: &[T]) -> Self {
        let step = S::f32s::LEN;
        let (body, tail) = values.split_at(values.len() - values.len() % step);
        let mut this = Self { count: values.len() as u64, ..Self::default() };
        // Differences from one of the values give the deviation in one pass, and cancel little:
        // their squares sum to at most the block's length times the true sum.
        let (pivot, mut shifted, mut squares) = (values[0].to_f64(), 0.0, 0.0);
        if !body.is_empty() {
            let [mut sums, mut shifts, mut products] = [[S::f64s::splat(simd, 0.0); 2]; 3];
            let (mut narrow, mut wide) =
                (Extremes::<S::f32s>::new(simd), Extremes::<S::f64s>::new(simd));
            for chunk in body.chunks_exact(step) {
                if T::FITS_F32 {
                    narrow.add(S::f32s::from_fn(
                        simd,
                        #[inline(always)]
                        |lane| chunk[lane].to_f32(),
                    ));
                }
                for vector in 0..2 {
                    let x = load(simd, chunk, vector, T::to_f64);
                    sums[vector] += x;
                    if !T::FITS_F32 {
                        wide.add(x);
                    }
                    if FULL {
                        shifts[vector] += x - pivot;
                        products[vector] = (x - pivot).mul_add(x - pivot, products[vector]);
                    }
                }
            }
            let zeros;
            (this.min, this.max, zeros) = if T::FITS_F32 { narrow.finish() } else { wide.finish() };
            this.nonzero = body.len() as u64 - zeros as u64;
            (this.sum, shifted, squares) = (
                (sums[0] + sums[1]).reduce_sum(),
                (shifts[0] + shifts[1]).reduce_sum(),
                (products[0] + products[1]).reduce_sum(),
            );
        }
        for x in tail.iter().map(|value| value.to_f64()) {
            this.sum += x;
            this.nonzero += u64::from(x != 0.0);
            (this.min, this.max) = (this.min.min(x), this.max.max(x));
            (shifted, squares) = (shifted + (x - pivot), squares + (x - pivot) * (x - pivot));
        }
        this.has_nan = this.sum.is_nan() && values.iter().any(|value| value.to_f64().is_nan());
        if this.has_nan {
            // What vector instructions make of NaN differs between processors.
            let all = || values.iter().map(|value| value.to_f64());
            (this.min, this.max) =
                (all().fold(f64::INFINITY, f64::min), all().fold(f64::NEG_INFINITY, f64::max));
        }
        if FULL && this.nonzero > 0 {
            let (mean, deviations) =
                (this.mean(), (squares - shifted * shifted / values.len() as f64).max(0.0));
            let length = deviations + this.sum * mean;
            (this.norm, this.spread) = match is_safe(length) && squares.is_finite() {
                true => (length.sqrt(), deviations.sqrt()),
                false => rescaled(values, mean),
            };
        }
        this
    }

    /// Adds the summary of more values.
    #[inline]
    pub fn merge(&mut self, other: &Self) {
        if self.count == 0 {
            *self = *other;
            return;
        }
        if other.count == 0 {
            return;
        }
        if self.norm != 0.0 || other.norm != 0.0 {
            let (ours, theirs) = (self.count as f64, other.count as f64);
            let shift = (other.mean() - self.mean()) * (ours * theirs / (ours + theirs)).sqrt();
            self.spread = self.spread.hypot(other.spread).hypot(shift);
            self.norm = self.norm.hypot(other.norm);
        }
        let sum = self.sum + other.sum;
        let theirs = sum - self.sum;
        self.lost += other.lost + (self.sum - (sum - theirs)) + (other.sum - theirs);
        self.sum = sum;
        self.count += other.count;
        self.nonzero += other.nonzero;
        self.has_nan |= other.has_nan;
        (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
    }

    /// The number of values.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The number of values that are not zero.
    pub fn nonzero(&self) -> u64 {
        self.nonzero
    }

    /// Whether any value is NaN.
    pub fn has_nan(&self) -> bool {
        self.has_nan
    }

    /// Whether any value is infinite.
    pub fn has_inf(&self) -> bool {
        self.min == f64::NEG_INFINITY || self.max == f64::INFINITY
    }

    /// The sum.
    pub fn sum(&self) -> f64 {
        if self.sum.is_finite() { self.sum + self.lost } else { self.sum }
    }

    /// The mean, which is NaN for no values.
    pub fn mean(&self) -> f64 {
        self.sum() / self.count as f64
    }

    /// The population standard deviation. It needs [`Detail::Full`].
    pub fn std(&self) -> f64 {
        if self.has_nan || self.has_inf() {
            f64::NAN
        } else {
            self.spread / (self.count as f64).sqrt()
        }
    }

    /// The Euclidean length. It needs [`Detail::Full`].
    pub fn norm(&self) -> f64 {
        if self.has_nan { f64::NAN } else { self.norm }
    }

    /// The smallest and the largest value, both NaN if any value is.
    pub fn range(&self) -> Option<(f64, f64)> {
        (self.count > 0).then_some(if self.has_nan {
            (f64::NAN, f64::NAN)
        } else {
            (self.min, self.max)
        })
    }

    /// The largest magnitude.
    pub fn abs_max(&self) -> Option<f64> {
        self.range().map(|(min, max)| min.abs().max(max.abs()))
    }

    /// A statistics section that declares only what is true of values of `value_type`.
    /// It needs [`Detail::Full`].
    pub fn statistics(&self, value_type: ValueType) -> Statistics {
        let mut section = Statistics {
            mask: StatisticsMask(StatisticsMask::NNZ.0 | StatisticsMask::NAN_INF.0),
            nnz: self.nonzero,
            has_nan: self.has_nan,
            has_inf: self.has_inf(),
            ..Statistics::default()
        };
        let Some((min, max)) = self.range() else { return section };
        section.mask.0 |= StatisticsMask::SPARSITY.0;
        section.sparsity_ratio = (self.count - self.nonzero) as f64 / self.count as f64;
        if !self.has_nan {
            // Large integers were rounded to nearest, so the range is widened to contain them.
            let rounded = |bound: f64| !value_type.is_float() && bound.abs() >= 2f64.powi(53);
            section.mask.0 |= StatisticsMask::VALUE_RANGE.0;
            section.value_min = if rounded(min) { min.next_down() } else { min };
            section.value_max = if rounded(max) { max.next_up() } else { max };
            section.value_abs_max = section.value_min.abs().max(section.value_max.abs());
        }
        if self.mean().is_finite() && self.std().is_finite() {
            section.mask.0 |= StatisticsMask::VALUE_STATS.0;
            (section.value_mean, section.value_stddev) = (self.mean(), self.std());
        }
        section
    }
}

/// The least and greatest value and the number of zeros in each lane. Types that fit in `f32` get
/// twice the lanes.
struct Extremes<V> {
    min: V,
    max: V,
    zeros: V,
    zero: V,
    one: V,
}

impl<V> Extremes<V> {
    #[inline(always)]
    fn new<S: Simd>(simd: S) -> Self
    where
        V: SimdFloat<S, Element: From<f32>>,
    {
        let splat = |value: f32| V::splat(simd, value.into());
        Self {
            min: splat(f32::INFINITY),
            max: splat(f32::NEG_INFINITY),
            zeros: splat(0.0),
            zero: splat(0.0),
            one: splat(1.0),
        }
    }

    #[inline(always)]
    fn add<S: Simd>(&mut self, x: V)
    where
        V: SimdFloat<S>,
    {
        (self.min, self.max) = (self.min.min(x), self.max.max(x));
        self.zeros += x.simd_eq(self.zero).select(self.one, self.zero);
    }

    #[inline(always)]
    fn finish<S: Simd>(self) -> (f64, f64, f64)
    where
        V: SimdFloat<S, Element: Into<f64>>,
    {
        (self.min.reduce_min().into(), self.max.reduce_max().into(), self.zeros.reduce_sum().into())
    }
}

#[cold]
fn rescaled<T: Value>(values: &[T], mean: f64) -> (f64, f64) {
    let values = values.iter().map(|value| value.to_f64());
    (rescaled_norm(values.clone()), rescaled_norm(values.map(|value| value - mean)))
}
