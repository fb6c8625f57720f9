//! Reducing each of many segments to one number.

use std::ops::Range;

use super::{Detail, Summary, vectorized};
use crate::Result;
use crate::error::unsupported;
use crate::values::typed::{Value, with_type};
use crate::values::{ValueBuffer, ValueType, Values};

/// A reduction, with NumPy's meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// The sum. That of integers is exact, or an error if it overflows.
    Sum,
    /// The mean.
    Mean,
    /// The population standard deviation.
    Std,
    /// The smallest value, or NaN if there is one.
    Min,
    /// The largest value, or NaN if there is one.
    Max,
    /// The largest magnitude, or NaN if there is one.
    AbsMax,
    /// The position of the first NaN, or else of the first largest value.
    ArgMax,
    /// The Euclidean length.
    Norm,
    /// The number of values that are not zero.
    Nnz,
    /// Whether any value is NaN.
    HasNan,
    /// Whether any value is infinite.
    HasInf,
}

impl Reduction {
    /// The type of the result for values of type `input`.
    pub fn output_type(self, input: ValueType) -> ValueType {
        match self {
            Self::Min | Self::Max => input,
            Self::Sum | Self::AbsMax if input.is_float() => ValueType::F64,
            Self::Sum if input.is_signed() || input == ValueType::Bool => ValueType::I64,
            Self::Sum | Self::AbsMax => ValueType::U64,
            Self::Mean | Self::Std | Self::Norm => ValueType::F64,
            Self::ArgMax | Self::Nnz => ValueType::I64,
            Self::HasNan | Self::HasInf => ValueType::Bool,
        }
    }

    /// Whether there is no result for no values.
    pub fn needs_values(self) -> bool {
        matches!(self, Self::Min | Self::Max | Self::AbsMax | Self::ArgMax)
    }

    /// The result as a summary has it. A summary has no position of the largest value.
    pub fn of_summary(self, summary: &Summary) -> Option<f64> {
        Some(match self {
            Self::Sum => summary.sum(),
            Self::Mean => summary.mean(),
            Self::Std => summary.std(),
            Self::Min => summary.range()?.0,
            Self::Max => summary.range()?.1,
            Self::AbsMax => summary.abs_max()?,
            Self::ArgMax => return None,
            Self::Norm => summary.norm(),
            Self::Nnz => summary.nonzero() as f64,
            Self::HasNan => summary.has_nan().into(),
            Self::HasInf => summary.has_inf().into(),
        })
    }

    /// Reduces each segment of `values`. Where there is no result, the output is zero.
    pub fn apply(self, values: Values, segments: &[Range<usize>]) -> Result<ValueBuffer> {
        let input = values.value_type();
        let output = self.output_type(input);
        let mut out = ValueBuffer::zeroed(output, segments.len());
        if self == Self::Norm {
            super::distance::norms(values, segments, out.typed_mut());
            return Ok(out);
        }
        if !input.is_float() && (self == Self::Sum || self.needs_values()) {
            let exact: Vec<i128> = with_type!(input, T => vectorized!(
                segments.iter().map(#[inline(always)] |segment| self.of_integers(&values.typed::<T>()[segment.clone()])).collect()
            ));
            with_type!(output, T => for (out, &result) in out.typed_mut::<T>().iter_mut().zip(&exact) {
                *out = T::from_i128(result);
                if out.to_i128() != result {
                    return Err(unsupported!("the sum {result} overflows {}", output.element_type()));
                }
            });
            return Ok(out);
        }
        let detail = if self == Self::Std { Detail::Full } else { Detail::Basic };
        let mut results = Vec::with_capacity(segments.len());
        let first = if self == Self::ArgMax { Self::Max } else { self };
        Summary::of_each(values, segments, detail, &mut |summary| {
            results.push(first.of_summary(&summary).unwrap_or(0.0));
        });
        if self == Self::ArgMax {
            with_type!(input, T => for (result, segment) in results.iter_mut().zip(segments) {
                let is_max = |&value: &T| Value::to_f64(value) == *result || Value::to_f64(value).is_nan();
                *result = values.typed::<T>()[segment.clone()].iter().position(is_max).unwrap_or(0) as f64;
            });
        }
        with_type!(output, T => for (out, &result) in out.typed_mut::<T>().iter_mut().zip(&results) {
            *out = Value::from_f64(result);
        });
        Ok(out)
    }

    /// The sums or means along the middle axis of `[any, length, inner]` values, added a line at a
    /// time. Gives `None` for other reductions, and where that would not be as exact as [`Self::apply`].
    pub fn apply_across(self, values: Values, length: usize, inner: usize) -> Option<ValueBuffer> {
        let (input, output) = (values.value_type(), self.output_type(values.value_type()));
        let exact = (input.is_float() || input.width() < 8) && (1..=8192).contains(&length);
        if !matches!(self, Self::Sum | Self::Mean) || !exact || inner < 8 {
            return None;
        }
        let mut sums = vec![0.0; values.len() / length];
        with_type!(input, T => vectorized!(for (sums, block) in sums.chunks_exact_mut(inner).zip(values.typed::<T>().chunks_exact(length * inner)) {
            for line in block.chunks_exact(inner) {
                sums.iter_mut().zip(line).for_each(|(sum, &value)| *sum += Value::to_f64(value));
            }
        }));
        let (divisor, mut out) = (
            if self == Self::Mean { length as f64 } else { 1.0 },
            ValueBuffer::zeroed(output, sums.len()),
        );
        with_type!(output, T => vectorized!(for (out, &sum) in out.typed_mut::<T>().iter_mut().zip(&sums) {
            *out = Value::from_f64(sum / divisor);
        }));
        Some(out)
    }

    #[inline(always)]
    fn of_integers<T: Value>(self, values: &[T]) -> i128 {
        let Some(&first) = values.first() else { return 0 };
        let min = || values.iter().fold(first, |min, &value| if value < min { value } else { min });
        let max = || values.iter().fold(first, |max, &value| if value > max { value } else { max });
        match self {
            Self::Min => min().to_i128(),
            Self::Max => max().to_i128(),
            Self::AbsMax => min().to_i128().abs().max(max().to_i128()),
            Self::ArgMax => {
                let max = max();
                values.iter().position(|&value| value == max).unwrap_or(0) as i128
            }
            _ if size_of::<T>() == 8 => values.iter().map(|value| value.to_i128()).sum(),
            // Narrow values cannot overflow 64 bits within a chunk, and that sum vectorizes.
            _ => {
                let mut sum = 0;
                for chunk in values.chunks(1 << 30) {
                    sum +=
                        i128::from(chunk.iter().map(|value| value.to_i128() as i64).sum::<i64>());
                }
                sum
            }
        }
    }
}
