//! Sums, means and variances of floats over a sliding window.
//!
//! DataFusion subtracts the values that leave the window. After a NaN or an infinity every later
//! result is then NaN, and after a huge value the small ones are lost. Here nothing is subtracted:
//! the window is a queue of two stacks, and each entry of the older stack sums up all newer ones
//! in it. Each value is added twice, whatever the size of the window.

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, Float64Type};
use datafusion::common::{Result, ScalarValue, internal_err};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{Accumulator, AggregateUDFImpl, Signature, Volatility};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Statistic {
    Sum,
    Mean,
    /// With the number to take from the count: 1 for a sample, and 0 for a population.
    Variance(u8),
    Deviation(u8),
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Sliding {
    name: String,
    statistic: Statistic,
    signature: Signature,
}

impl Sliding {
    /// The stand-in for DataFusion's aggregate `name`, if it needs one.
    pub fn new(name: &str) -> Option<Self> {
        let statistic = match name {
            "sum" => Statistic::Sum,
            "avg" => Statistic::Mean,
            "var" => Statistic::Variance(1),
            "var_pop" => Statistic::Variance(0),
            "stddev" => Statistic::Deviation(1),
            "stddev_pop" => Statistic::Deviation(0),
            _ => return None,
        };
        let signature = Signature::exact(vec![DataType::Float64], Volatility::Immutable);
        Some(Self { name: format!("sliding_{name}"), statistic, signature })
    }
}

impl AggregateUDFImpl for Sliding {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Float64)
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Window {
            statistic: self.statistic,
            older: Vec::new(),
            newer: Vec::new(),
            all_newer: Moments::default(),
        }))
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Moments {
    count: f64,
    sum: f64,
    /// The sum of squared differences from the mean.
    squares: f64,
}

impl Moments {
    fn of(value: f64) -> Self {
        Self { count: 1.0, sum: value, squares: if value.is_finite() { 0.0 } else { f64::NAN } }
    }

    fn merge(self, other: Self) -> Self {
        if self.count == 0.0 || other.count == 0.0 {
            return if self.count == 0.0 { other } else { self };
        }
        let count = self.count + other.count;
        let gap = other.sum / other.count - self.sum / self.count;
        let squares = self.squares + other.squares + gap * gap * self.count * other.count / count;
        Self { count, sum: self.sum + other.sum, squares }
    }

    fn variance(self, correction: u8) -> Option<f64> {
        let freedom = self.count - f64::from(correction);
        (freedom > 0.0).then(|| self.squares / freedom)
    }
}

#[derive(Debug)]
struct Window {
    statistic: Statistic,
    /// The last entry is for the oldest value.
    older: Vec<Moments>,
    newer: Vec<f64>,
    all_newer: Moments,
}

impl Accumulator for Window {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for value in values[0].as_primitive::<Float64Type>().iter().flatten() {
            self.newer.push(value);
            self.all_newer = self.all_newer.merge(Moments::of(value));
        }
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for _ in 0..values[0].len() - values[0].null_count() {
            if self.older.is_empty() {
                let mut suffix = Moments::default();
                for value in self.newer.drain(..).rev() {
                    suffix = Moments::of(value).merge(suffix);
                    self.older.push(suffix);
                }
                self.all_newer = Moments::default();
            }
            self.older.pop();
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let all = self.older.last().copied().unwrap_or_default().merge(self.all_newer);
        Ok(ScalarValue::Float64(match self.statistic {
            _ if all.count == 0.0 => None,
            Statistic::Sum => Some(all.sum),
            Statistic::Mean => Some(all.sum / all.count),
            Statistic::Variance(correction) => all.variance(correction),
            Statistic::Deviation(correction) => all.variance(correction).map(f64::sqrt),
        }))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        internal_err!("a window is never split")
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> Result<()> {
        internal_err!("a window is never split")
    }

    fn size(&self) -> usize {
        size_of_val(self) + size_of_val(&self.older[..]) + size_of_val(&self.newer[..])
    }
}
