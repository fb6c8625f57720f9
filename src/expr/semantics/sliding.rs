//! Sums, means, variances and regressions of floats over a sliding window.
//!
//! DataFusion subtracts the values that leave the window. After a NaN or an infinity every later
//! result is then NaN, and after a huge value the small ones are lost. Here nothing is subtracted:
//! the window is a queue of two stacks, and each entry of the older stack sums up all newer ones
//! in it. Each value is added twice, whatever the size of the window.

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, Float64Type};
use datafusion::common::{Result, ScalarValue, internal_err};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{
    Accumulator, AggregateUDFImpl, Signature, TypeSignature, Volatility,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Statistic {
    Sum,
    Mean,
    /// With the number to take from the count: 1 for a sample, and 0 for a population.
    Variance(u8),
    Deviation(u8),
    Covariance(u8),
    Correlation,
    Slope,
    Intercept,
    Determination,
    MeanOfY,
    SquaresOfX,
    SquaresOfY,
    Products,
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
            "avg" | "regr_avgx" => Statistic::Mean,
            "var" => Statistic::Variance(1),
            "var_pop" => Statistic::Variance(0),
            "stddev" => Statistic::Deviation(1),
            "stddev_pop" => Statistic::Deviation(0),
            "covar_samp" => Statistic::Covariance(1),
            "covar_pop" => Statistic::Covariance(0),
            "corr" => Statistic::Correlation,
            "regr_slope" => Statistic::Slope,
            "regr_intercept" => Statistic::Intercept,
            "regr_r2" => Statistic::Determination,
            "regr_avgy" => Statistic::MeanOfY,
            "regr_sxx" => Statistic::SquaresOfX,
            "regr_syy" => Statistic::SquaresOfY,
            "regr_sxy" => Statistic::Products,
            _ => return None,
        };
        let floats = |count| TypeSignature::Exact(vec![DataType::Float64; count]);
        let signature = Signature::one_of(vec![floats(1), floats(2)], Volatility::Immutable);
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

/// Of pairs. A function of one argument takes it for both.
#[derive(Clone, Copy, Debug, Default)]
struct Moments {
    count: f64,
    sum_x: f64,
    sum_y: f64,
    /// The sums of products of differences from the means.
    xx: f64,
    yy: f64,
    xy: f64,
}

impl Moments {
    fn of(y: f64, x: f64) -> Self {
        let spread = |value: f64| if value.is_finite() { 0.0 } else { f64::NAN };
        let xx = spread(x);
        let yy = spread(y);
        Self { count: 1.0, sum_x: x, sum_y: y, xx, yy, xy: xx * yy }
    }

    fn merge(self, other: Self) -> Self {
        if self.count == 0.0 || other.count == 0.0 {
            return if self.count == 0.0 { other } else { self };
        }
        let count = self.count + other.count;
        let weight = self.count * other.count / count;
        let gap_x = other.sum_x / other.count - self.sum_x / self.count;
        let gap_y = other.sum_y / other.count - self.sum_y / self.count;
        Self {
            count,
            sum_x: self.sum_x + other.sum_x,
            sum_y: self.sum_y + other.sum_y,
            xx: self.xx + other.xx + gap_x * gap_x * weight,
            yy: self.yy + other.yy + gap_y * gap_y * weight,
            xy: self.xy + other.xy + gap_x * gap_y * weight,
        }
    }

    fn statistic(self, statistic: Statistic) -> Option<f64> {
        let ratio = |above: f64, below: f64| (below != 0.0).then(|| above / below);
        let freedom = |correction: u8| self.count - f64::from(correction);
        match statistic {
            _ if self.count == 0.0 => None,
            Statistic::Sum => Some(self.sum_x),
            Statistic::Mean => Some(self.sum_x / self.count),
            Statistic::MeanOfY => Some(self.sum_y / self.count),
            Statistic::Variance(correction) => ratio(self.xx, freedom(correction)),
            Statistic::Deviation(correction) => ratio(self.xx, freedom(correction)).map(f64::sqrt),
            Statistic::Covariance(correction) => ratio(self.xy, freedom(correction)),
            Statistic::Correlation => ratio(self.xy, self.xx.sqrt() * self.yy.sqrt()),
            Statistic::Slope => ratio(self.xy, self.xx),
            Statistic::Intercept => {
                ratio(self.xy, self.xx).map(|slope| (self.sum_y - slope * self.sum_x) / self.count)
            }
            Statistic::Determination => ratio(self.xy * self.xy, self.xx * self.yy),
            Statistic::SquaresOfX => Some(self.xx),
            Statistic::SquaresOfY => Some(self.yy),
            Statistic::Products => Some(self.xy),
        }
    }
}

/// The first and last arguments of each row in which neither is null.
fn pairs(arguments: &[ArrayRef]) -> impl Iterator<Item = (f64, f64)> {
    let y = arguments[0].as_primitive::<Float64Type>();
    let x = arguments[arguments.len() - 1].as_primitive::<Float64Type>();
    y.iter().zip(x).filter_map(|(y, x)| y.zip(x))
}

#[derive(Debug)]
struct Window {
    statistic: Statistic,
    /// The last entry is for the oldest value.
    older: Vec<Moments>,
    newer: Vec<(f64, f64)>,
    all_newer: Moments,
}

impl Accumulator for Window {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        for (y, x) in pairs(arguments) {
            self.newer.push((y, x));
            self.all_newer = self.all_newer.merge(Moments::of(y, x));
        }
        Ok(())
    }

    fn retract_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        for _ in pairs(arguments) {
            if self.older.is_empty() {
                let mut suffix = Moments::default();
                for (y, x) in self.newer.drain(..).rev() {
                    suffix = Moments::of(y, x).merge(suffix);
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
        Ok(ScalarValue::Float64(all.statistic(self.statistic)))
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
