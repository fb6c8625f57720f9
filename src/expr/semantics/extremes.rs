//! `min` and `max` of floats. DataFusion's go by a NaN's sign bit, and in groups they also miss the
//! infinities and let the order of the rows decide about NaN.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{
    ArrowNativeTypeOp, ArrowPrimitiveType, DataType, Float16Type, Float32Type, Float64Type,
};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, GroupsAccumulator, ReversedUDAF, Signature,
    StatisticsArgs,
};
use datafusion_functions_aggregate_common::aggregate::groups_accumulator::prim_op::PrimitiveGroupsAccumulator;

use crate::expr::kernels::floats::{Float, canonical_array};

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct FloatExtreme {
    plain: Arc<AggregateUDF>,
    is_max: bool,
}

impl FloatExtreme {
    pub fn min() -> Self {
        Self { plain: min_udaf(), is_max: false }
    }

    pub fn max() -> Self {
        Self { plain: max_udaf(), is_max: true }
    }

    fn grouped<T: ArrowPrimitiveType<Native: Float> + Send>(&self) -> Box<dyn GroupsAccumulator> {
        let is_max = self.is_max;
        let update = move |best: &mut T::Native, value: T::Native| {
            let value = value.canonical();
            if value.is_gt(*best) == is_max {
                *best = value;
            }
        };
        let worst = if is_max { T::Native::MIN_TOTAL_ORDER } else { T::Native::MAX_TOTAL_ORDER };
        let groups = PrimitiveGroupsAccumulator::<T, _>::new(&T::DATA_TYPE, update);
        Box::new(groups.with_starting_value(worst))
    }
}

impl AggregateUDFImpl for FloatExtreme {
    fn name(&self) -> &str {
        if self.is_max { "float_max" } else { "float_min" }
    }

    fn signature(&self) -> &Signature {
        self.plain.signature()
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        self.plain.coerce_types(types)
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.plain.return_type(types)
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(OfCanonical(self.plain.accumulator(args)?)))
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(OfCanonical(self.plain.create_sliding_accumulator(args)?)))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(
        &self,
        args: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(match args.return_type() {
            DataType::Float16 => self.grouped::<Float16Type>(),
            DataType::Float32 => self.grouped::<Float32Type>(),
            _ => self.grouped::<Float64Type>(),
        })
    }

    fn value_from_stats(&self, statistics: &StatisticsArgs) -> Option<ScalarValue> {
        self.plain.value_from_stats(statistics)
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }
}

/// An accumulator that is given canonical values.
#[derive(Debug)]
struct OfCanonical(Box<dyn Accumulator>);

impl Accumulator for OfCanonical {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.update_batch(&[canonical_array(&values[0])?])
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.retract_batch(values)
    }

    fn supports_retract_batch(&self) -> bool {
        self.0.supports_retract_batch()
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.0.merge_batch(states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.0.state()
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.0.evaluate()
    }

    fn size(&self) -> usize {
        self.0.size()
    }
}
