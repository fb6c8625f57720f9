//! `sum` of integers and decimals, in 128 bits. Only a total that does not fit its type is an error,
//! so the outcome does not depend on the order of the rows.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Decimal128Array, ListArray, PrimitiveArray,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::prep_null_mask_filter;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Decimal32Type, Decimal64Type, Decimal128Type, Field, FieldRef,
    Int64Type, UInt64Type,
};
use datafusion::common::{DataFusionError, Result, ScalarValue, exec_datafusion_err};
use datafusion::functions_aggregate::sum::Sum;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDFImpl, EmitTo, GroupsAccumulator, ReversedUDAF, Signature,
};
use datafusion_functions_aggregate_common::aggregate::groups_accumulator::accumulate::NullState;

use foldhash::HashMap;

use crate::mapping::tensor_type::item;

/// Partial sums travel in this type, whatever the scale of their values.
const STATE: DataType = DataType::Decimal128(38, 0);

/// Evaluates `$body` with `$values` as the primitive array that `$array` is.
macro_rules! with_exact_numbers {
    ($array:expr, $values:ident => $body:expr) => {
        match $array.data_type() {
            DataType::Int64 => with_exact_numbers!($array, Int64Type, $values => $body),
            DataType::UInt64 => with_exact_numbers!($array, UInt64Type, $values => $body),
            DataType::Decimal32(..) => with_exact_numbers!($array, Decimal32Type, $values => $body),
            DataType::Decimal64(..) => with_exact_numbers!($array, Decimal64Type, $values => $body),
            _ => with_exact_numbers!($array, Decimal128Type, $values => $body),
        }
    };
    ($array:expr, $type:ty, $values:ident => $body:expr) => {{
        let $values = $array.as_primitive::<$type>();
        $body
    }};
}

pub(super) fn supports(data_type: &DataType) -> bool {
    use DataType::*;
    matches!(data_type, Int64 | UInt64 | Decimal32(..) | Decimal64(..) | Decimal128(..))
}

fn overflow(data_type: &DataType) -> DataFusionError {
    exec_datafusion_err!(
        "overflow: a sum does not fit {data_type}; cast its values to DOUBLE or a wider DECIMAL"
    )
}

fn widen<T: ArrowPrimitiveType<Native: Into<i128>>>(values: &PrimitiveArray<T>) -> Decimal128Array {
    values.unary::<_, Decimal128Type>(Into::into).with_data_type(STATE)
}

fn states(sums: Vec<i128>, nulls: Option<NullBuffer>) -> Decimal128Array {
    Decimal128Array::new(sums.into(), nulls).with_data_type(STATE)
}

/// The sums in the type that the query promised.
fn narrow(sums: &Decimal128Array, data_type: &DataType) -> Result<ArrayRef> {
    fn to<T: ArrowPrimitiveType<Native: TryFrom<i128>>>(
        sums: &Decimal128Array,
        data_type: &DataType,
    ) -> Result<ArrayRef> {
        let narrowed =
            sums.try_unary::<_, T, _>(|sum| sum.try_into().or(Err(overflow(data_type))))?;
        Ok(Arc::new(narrowed.with_data_type(data_type.clone())))
    }
    if let DataType::Decimal32(digits, _)
    | DataType::Decimal64(digits, _)
    | DataType::Decimal128(digits, _) = data_type
    {
        sums.validate_decimal_precision(*digits).map_err(|_| overflow(data_type))?;
    }
    match data_type {
        DataType::Int64 => to::<Int64Type>(sums, data_type),
        DataType::UInt64 => to::<UInt64Type>(sums, data_type),
        DataType::Decimal32(..) => to::<Decimal32Type>(sums, data_type),
        DataType::Decimal64(..) => to::<Decimal64Type>(sums, data_type),
        _ => to::<Decimal128Type>(sums, data_type),
    }
}

fn scalar(sum: Option<i128>, data_type: &DataType) -> Result<ScalarValue> {
    ScalarValue::try_from_array(&narrow(&Decimal128Array::from(vec![sum]), data_type)?, 0)
}

/// The sum of one batch, or `None` if it overflows.
fn batch_sum(array: &ArrayRef) -> Option<i128> {
    if let Some(values) = array.as_primitive_opt::<Int64Type>().filter(|_| array.null_count() == 0)
    {
        // The halves of fewer than 2³¹ values cannot overflow, and adding them is vectorized.
        let halves = |values: &[i64]| {
            let add =
                |(high, low), value: &i64| (high + (value >> 32), low + (value & 0xFFFF_FFFF));
            let (high, low) = values.iter().fold((0i64, 0i64), add);
            (i128::from(high) << 32) + i128::from(low)
        };
        return Some(values.values().chunks(1 << 30).map(halves).sum());
    }
    fn sum<T: ArrowPrimitiveType<Native: Into<i128>>>(values: &PrimitiveArray<T>) -> Option<i128> {
        values.iter().flatten().try_fold(0i128, |sum, value| sum.checked_add(value.into()))
    }
    with_exact_numbers!(array, values => sum(values))
}

#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct CheckedSum(Sum);

impl AggregateUDFImpl for CheckedSum {
    fn name(&self) -> &str {
        "checked_sum"
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.0.return_type(types)
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let data_type = if args.is_distinct { DataType::List(item(STATE)) } else { STATE };
        Ok(vec![Field::new(format!("{}[sum]", args.name), data_type, true).into()])
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let data_type = args.return_type().clone();
        if args.is_distinct {
            return Ok(Box::new(DistinctTotal { data_type, counts: HashMap::default() }));
        }
        Ok(Box::new(Total { data_type, sum: 0, count: 0 }))
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs) -> bool {
        !args.is_distinct
    }

    fn create_groups_accumulator(
        &self,
        args: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        let data_type = args.return_type().clone();
        Ok(Box::new(Totals { data_type, sums: Vec::new(), nulls: NullState::new() }))
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }
}

#[derive(Debug)]
struct Total {
    data_type: DataType,
    sum: i128,
    /// The values that are not null. Without any, the sum is null.
    count: usize,
}

impl Accumulator for Total {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let sum = batch_sum(&values[0]).and_then(|batch| self.sum.checked_add(batch));
        self.sum = sum.ok_or_else(|| overflow(&self.data_type))?;
        self.count += values[0].len() - values[0].null_count();
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let sum = batch_sum(&values[0]).and_then(|batch| self.sum.checked_sub(batch));
        self.sum = sum.ok_or_else(|| overflow(&self.data_type))?;
        self.count -= values[0].len() - values[0].null_count();
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![ScalarValue::Decimal128((self.count > 0).then_some(self.sum), 38, 0)])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        scalar((self.count > 0).then_some(self.sum), &self.data_type)
    }

    fn size(&self) -> usize {
        size_of_val(self)
    }
}

#[derive(Debug)]
struct DistinctTotal {
    data_type: DataType,
    /// How often each value has come, so that a sliding window knows when its last has gone.
    counts: HashMap<i128, usize>,
}

impl Accumulator for DistinctTotal {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for value in with_exact_numbers!(values[0], values => widen(values)).iter().flatten() {
            *self.counts.entry(value).or_default() += 1;
        }
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for value in with_exact_numbers!(values[0], values => widen(values)).iter().flatten() {
            match self.counts.get_mut(&value) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(self.counts.remove(&value)),
            }
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let mut lists = states[0].as_list::<i32>().iter().flatten();
        lists.try_for_each(|values| self.update_batch(&[values]))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let values = states(self.counts.keys().copied().collect(), None);
        let offsets = OffsetBuffer::from_lengths([values.len()]);
        let list = ListArray::try_new(item(STATE), offsets, Arc::new(values), None)?;
        Ok(vec![ScalarValue::List(list.into())])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let sum = self.counts.keys().try_fold(0i128, |sum, &value| sum.checked_add(value));
        let sum = sum.ok_or_else(|| overflow(&self.data_type))?;
        scalar((!self.counts.is_empty()).then_some(sum), &self.data_type)
    }

    fn size(&self) -> usize {
        size_of_val(self) + self.counts.capacity() * size_of::<(i128, usize)>()
    }
}

struct Totals {
    data_type: DataType,
    sums: Vec<i128>,
    nulls: NullState,
}

impl Totals {
    fn add<T: ArrowPrimitiveType<Native: Into<i128>> + Send>(
        &mut self,
        values: &PrimitiveArray<T>,
        groups: &[usize],
        filter: Option<&BooleanArray>,
    ) -> Result<()> {
        let mut overflowed = false;
        let sums = &mut self.sums[..];
        self.nulls.accumulate(groups, values, filter, sums.len(), |group, value| {
            let (sum, wrapped) = sums[group].overflowing_add(value.into());
            sums[group] = sum;
            overflowed |= wrapped;
        });
        if overflowed { Err(overflow(&self.data_type)) } else { Ok(()) }
    }

    fn take(&mut self, groups: EmitTo) -> Decimal128Array {
        states(groups.take_needed(&mut self.sums), self.nulls.build(groups))
    }
}

impl GroupsAccumulator for Totals {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        group_count: usize,
    ) -> Result<()> {
        self.sums.resize(group_count, 0);
        with_exact_numbers!(values[0], values => self.add(values, groups, filter))
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.update_batch(states, groups, None, count)
    }

    fn state(&mut self, groups: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![Arc::new(self.take(groups))])
    }

    fn evaluate(&mut self, groups: EmitTo) -> Result<ArrayRef> {
        narrow(&self.take(groups), &self.data_type)
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        let (_, sums, nulls) = with_exact_numbers!(values[0], values => widen(values)).into_parts();
        let nulls = NullBuffer::union(nulls.as_ref(), filter.map(filter_to_nulls).as_ref());
        Ok(vec![Arc::new(Decimal128Array::new(sums, nulls).with_data_type(STATE))])
    }

    fn size(&self) -> usize {
        self.sums.capacity() * size_of::<i128>() + self.nulls.size()
    }
}

/// The rows that `filter` does not pass, as nulls.
pub(crate) fn filter_to_nulls(filter: &BooleanArray) -> NullBuffer {
    let passed = if filter.null_count() > 0 { &prep_null_mask_filter(filter) } else { filter };
    NullBuffer::new(passed.values().clone())
}
