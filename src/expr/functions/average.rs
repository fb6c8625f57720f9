//! `tensor_avg`: the element-wise mean over rows.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BooleanArray, Float64Array, ListArray, UInt64Array, new_empty_array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, FieldRef, UInt64Type};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDFImpl, EmitTo, GroupsAccumulator, Signature, Volatility,
};
use hry_core::values::Values;

use super::operand::{Operand, Output};
use crate::Result;
use crate::error::ensure;
use crate::expr::semantics::sum::filter_to_nulls;
use crate::mapping::dense_tensor;
use crate::mapping::rows::{Shapes, TensorRows};
use crate::mapping::stored::Named;
use crate::mapping::tensor_type::item;
use crate::mapping::values::Numbers;

const NAME: &str = "tensor_avg";

type SqlResult<T> = datafusion::common::Result<T>;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct TensorAverage {
    pub signature: Signature,
    /// The argument's field, for a plan whose own has lost its metadata.
    pub bound: Option<FieldRef>,
}

impl Default for TensorAverage {
    fn default() -> Self {
        Self { signature: Signature::any(1, Volatility::Immutable), bound: None }
    }
}

impl TensorAverage {
    fn groups(&self, args: &AccumulatorArgs, count: usize) -> Groups {
        let input = Arc::clone(self.bound.as_ref().unwrap_or(&args.expr_fields[0]));
        Groups { input, groups: vec![Sums::default(); count], values: 0 }
    }
}

/// The result for no rows, which shows its type.
fn empty_output(field: &Field) -> Result<Output> {
    let floats = new_empty_array(&DataType::Float64);
    Operand::new(field, &new_empty_array(field.data_type()))?
        .map(|rows| Ok(TensorRows { values: Arc::clone(&floats), ..rows }))
}

impl AggregateUDFImpl for TensorAverage {
    fn name(&self) -> &str {
        NAME
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> SqlResult<DataType> {
        Ok(self.return_field(&[Field::new("", types[0].clone(), true).into()])?.data_type().clone())
    }

    fn return_field(&self, fields: &[FieldRef]) -> SqlResult<FieldRef> {
        Ok(empty_output(self.bound.as_ref().unwrap_or(&fields[0]))?.field(NAME)?.into())
    }

    fn accumulator(&self, args: AccumulatorArgs) -> SqlResult<Box<dyn Accumulator>> {
        ensure!(!args.is_distinct, "{NAME} does not take DISTINCT");
        Ok(Box::new(OneGroup(self.groups(&args, 1))))
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs) -> bool {
        !args.is_distinct
    }

    fn create_groups_accumulator(
        &self,
        args: AccumulatorArgs,
    ) -> SqlResult<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(self.groups(&args, 0)))
    }

    fn state_fields(&self, args: StateFieldsArgs) -> SqlResult<Vec<FieldRef>> {
        let parts = [
            ("shape", DataType::List(item(DataType::UInt64))),
            ("sums", DataType::List(item(DataType::Float64))),
            ("count", DataType::UInt64),
        ];
        Ok(parts
            .map(|(part, data_type)| {
                Field::new(format!("{}[{part}]", args.name), data_type, true).into()
            })
            .into())
    }
}

#[derive(Clone, Debug, Default)]
struct Sums {
    shape: Vec<usize>,
    sums: Vec<f64>,
    count: u64,
}

impl Sums {
    fn into_means(self) -> impl Iterator<Item = f64> {
        self.sums.into_iter().map(move |sum| sum / self.count as f64)
    }
}

#[derive(Debug)]
struct Groups {
    input: FieldRef,
    groups: Vec<Sums>,
    /// The sums that all groups hold.
    values: usize,
}

impl Groups {
    fn add(&mut self, group: usize, shape: &[usize], values: Values, count: u64) -> Result<()> {
        let group = &mut self.groups[group];
        if group.count == 0 {
            *group = Sums { shape: shape.to_vec(), sums: vec![0.0; values.len()], count: 0 };
            self.values += values.len();
        }
        ensure!(group.shape == shape, "{NAME}: the shapes {:?} and {shape:?} differ", group.shape);
        values.add_to(&mut group.sums);
        group.count += count;
        Ok(())
    }

    /// Adds each row to the group that `group_of` gives it, if any.
    fn add_rows(
        &mut self,
        rows: TensorRows,
        group_of: impl Fn(usize) -> Option<usize>,
    ) -> Result<()> {
        let numbers = Numbers::of(&rows.values)?;
        let rows = rows.masking_null_elements();
        for row in rows.valid_rows() {
            if let Some(group) = group_of(row) {
                let values = numbers.values().slice(rows.segments[row].clone());
                self.add(group, rows.shapes.of_row(row), values, 1)?;
            }
        }
        Ok(())
    }

    fn update(
        &mut self,
        array: &ArrayRef,
        group_of: impl Fn(usize) -> Option<usize>,
    ) -> Result<()> {
        let stored = match Operand::new(&self.input, array)? {
            Operand::Rows(rows) => return self.add_rows(rows, group_of),
            stored => stored,
        };
        for (row, group) in (0..stored.len()).filter_map(|row| Some((row, group_of(row)?))) {
            stored.row(row)?.map_or(Ok(()), |tensor| self.add_rows(tensor, |_| Some(group)))?;
        }
        Ok(())
    }

    fn merge(&mut self, states: &[ArrayRef], group_of: impl Fn(usize) -> usize) -> Result<()> {
        let counts = states[2].as_primitive::<UInt64Type>().values();
        for (row, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            let shape = states[0].as_list::<i32>().value(row);
            let shape = shape.as_primitive::<UInt64Type>().values();
            let shape: Vec<_> = shape.iter().map(|&size| size as usize).collect();
            let sums = Numbers::of(&states[1].as_list::<i32>().value(row))?;
            self.add(group_of(row), &shape, sums.values(), count)?;
        }
        Ok(())
    }

    fn take(&mut self, groups: EmitTo) -> Vec<Sums> {
        let taken = groups.take_needed(&mut self.groups);
        self.values -= taken.iter().map(|group| group.sums.len()).sum::<usize>();
        taken
    }

    /// Each group is freed as it is copied.
    fn means(&self, groups: Vec<Sums>) -> Result<ArrayRef> {
        let Output::Rows(empty) = empty_output(&self.input)? else {
            let stored = |group: Sums| {
                let shape = Some(group.shape.clone()).filter(|_| group.count > 0);
                let means: ArrayRef = Arc::new(Float64Array::from_iter_values(group.into_means()));
                let tensor = shape.map(|shape| dense_tensor(&means, &shape)).transpose()?;
                Ok(tensor.map(|tensor| Named { name: NAME.into(), tensor }))
            };
            return Output::Stored(groups.into_iter().map(stored).collect::<Result<_>>()?)
                .into_array();
        };
        let nulls = NullBuffer::from_iter(groups.iter().map(|group| group.count > 0));
        let mut shapes = empty.shapes;
        if let Shapes::Varying { rank, dimensions } = &mut shapes {
            for group in &groups {
                dimensions
                    .extend(group.shape.iter().copied().chain(std::iter::repeat(0)).take(*rank));
            }
        }
        let length = |row| shapes.of_row(row).iter().product::<usize>();
        let count = groups.len();
        let mut means = Vec::with_capacity((0..count).map(length).sum());
        for (row, group) in groups.into_iter().enumerate() {
            let end = means.len() + length(row);
            means.extend(group.into_means());
            means.resize(end, 0.0);
        }
        TensorRows::compact(Arc::new(Float64Array::from(means)), count, shapes, Some(nulls))
            .to_array()
    }
}

fn states(groups: Vec<Sums>) -> Vec<ArrayRef> {
    let shapes = groups.iter().map(|group| Some(group.shape.iter().map(|&size| Some(size as u64))));
    let shapes = ListArray::from_iter_primitive::<UInt64Type, _, _>(shapes);
    let counts = UInt64Array::from_iter_values(groups.iter().map(|group| group.count));
    let offsets = OffsetBuffer::from_lengths(groups.iter().map(|group| group.sums.len()));
    let sums = Float64Array::from_iter_values(groups.into_iter().flat_map(|group| group.sums));
    let sums = ListArray::new(item(DataType::Float64), offsets, Arc::new(sums), None);
    vec![Arc::new(shapes), Arc::new(sums), Arc::new(counts)]
}

impl GroupsAccumulator for Groups {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        group_count: usize,
    ) -> SqlResult<()> {
        self.groups.resize_with(group_count, Sums::default);
        let passed = filter.map(filter_to_nulls);
        let is_passed = |row| passed.as_ref().is_none_or(|passed| passed.is_valid(row));
        Ok(self.update(&values[0], |row| is_passed(row).then(|| groups[row]))?)
    }

    fn merge_batch(
        &mut self,
        states: &[ArrayRef],
        groups: &[usize],
        count: usize,
    ) -> SqlResult<()> {
        self.groups.resize_with(count, Sums::default);
        Ok(self.merge(states, |row| groups[row])?)
    }

    fn state(&mut self, groups: EmitTo) -> SqlResult<Vec<ArrayRef>> {
        Ok(states(self.take(groups)))
    }

    fn evaluate(&mut self, groups: EmitTo) -> SqlResult<ArrayRef> {
        let taken = self.take(groups);
        Ok(self.means(taken)?)
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> SqlResult<Vec<ArrayRef>> {
        let rows = Vec::from_iter(0..values[0].len());
        let mut each = Self { input: Arc::clone(&self.input), groups: Vec::new(), values: 0 };
        each.update_batch(values, &rows, filter, rows.len())?;
        each.state(EmitTo::All)
    }

    fn size(&self) -> usize {
        self.groups.capacity() * size_of::<Sums>() + self.values * size_of::<f64>()
    }
}

/// For a query without `GROUP BY`, and for windows, which ask for a result more than once.
#[derive(Debug)]
struct OneGroup(Groups);

impl Accumulator for OneGroup {
    fn update_batch(&mut self, values: &[ArrayRef]) -> SqlResult<()> {
        Ok(self.0.update(&values[0], |_| Some(0))?)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> SqlResult<()> {
        Ok(self.0.merge(states, |_| 0)?)
    }

    fn state(&mut self) -> SqlResult<Vec<ScalarValue>> {
        states(self.0.groups.clone())
            .iter()
            .map(|state| ScalarValue::try_from_array(state, 0))
            .collect()
    }

    fn evaluate(&mut self) -> SqlResult<ScalarValue> {
        ScalarValue::try_from_array(&self.0.means(self.0.groups.clone())?, 0)
    }

    fn size(&self) -> usize {
        self.0.size()
    }
}
