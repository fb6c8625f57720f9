//! `tensor_avg`: the element-wise mean over rows.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, ListArray, new_empty_array, new_null_array};
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type, UInt64Type};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDFImpl, Signature, Volatility};

use super::operand::{Operand, Output};
use crate::Result;
use crate::error::ensure;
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
        Ok(Box::new(Sums {
            input: Arc::clone(self.bound.as_ref().unwrap_or(&args.expr_fields[0])),
            shape: Vec::new(),
            sums: Vec::new(),
            count: 0,
        }))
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

#[derive(Debug)]
struct Sums {
    input: FieldRef,
    shape: Vec<usize>,
    sums: Vec<f64>,
    count: u64,
}

impl Sums {
    fn add(&mut self, shape: &[usize], values: &[f64], count: u64) -> Result<()> {
        if self.count == 0 {
            (self.shape, self.sums) = (shape.to_vec(), vec![0.0; values.len()]);
        }
        ensure!(self.shape == shape, "{NAME}: the shapes {:?} and {shape:?} differ", self.shape);
        self.sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
        self.count += count;
        Ok(())
    }

    fn add_rows(&mut self, rows: TensorRows) -> Result<()> {
        let (rows, values) = (rows.clone().masking_null_elements(), Numbers::of(&rows.values)?);
        rows.valid_rows().try_for_each(|row| {
            self.add(
                rows.shapes.of_row(row),
                &values.values().slice(rows.segments[row].clone()).to_f64(),
                1,
            )
        })
    }
}

impl Accumulator for Sums {
    fn update_batch(&mut self, values: &[ArrayRef]) -> SqlResult<()> {
        Ok(match Operand::new(&self.input, &values[0])? {
            Operand::Rows(rows) => self.add_rows(rows),
            stored => (0..stored.len())
                .try_for_each(|row| stored.row(row)?.map_or(Ok(()), |row| self.add_rows(row))),
        }?)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> SqlResult<()> {
        for (row, &count) in states[2]
            .as_primitive::<UInt64Type>()
            .values()
            .iter()
            .enumerate()
            .filter(|(_, count)| **count > 0)
        {
            let (shape, sums) =
                (states[0].as_list::<i32>().value(row), states[1].as_list::<i32>().value(row));
            let shape: Vec<_> = shape
                .as_primitive::<UInt64Type>()
                .values()
                .iter()
                .map(|&size| size as usize)
                .collect();
            self.add(&shape, sums.as_primitive::<Float64Type>().values(), count)?;
        }
        Ok(())
    }

    fn state(&mut self) -> SqlResult<Vec<ScalarValue>> {
        let shape = ListArray::from_iter_primitive::<UInt64Type, _, _>([Some(
            self.shape.iter().map(|&size| Some(size as u64)),
        )]);
        let sums = ListArray::from_iter_primitive::<Float64Type, _, _>([Some(
            self.sums.iter().copied().map(Some),
        )]);
        Ok(vec![ScalarValue::List(shape.into()), ScalarValue::List(sums.into()), self.count.into()])
    }

    fn evaluate(&mut self) -> SqlResult<ScalarValue> {
        let means: ArrayRef = Arc::new(Float64Array::from_iter_values(
            self.sums.iter().map(|sum| sum / self.count as f64),
        ));
        let array = match empty_output(&self.input)? {
            empty if self.count == 0 => new_null_array(empty.field(NAME)?.data_type(), 1),
            Output::Rows(TensorRows { shapes: Shapes::Varying { rank, .. }, .. }) => {
                TensorRows::compact(
                    means,
                    1,
                    Shapes::Varying { rank, dimensions: self.shape.clone() },
                    None,
                )
                .to_array()?
            }
            Output::Rows(rows) => TensorRows::compact(means, 1, rows.shapes, None).to_array()?,
            _ => Output::Stored(vec![Some(Named {
                name: NAME.into(),
                tensor: dense_tensor(&means, &self.shape)?,
            })])
            .into_array()?,
        };
        ScalarValue::try_from_array(&array, 0)
    }

    fn size(&self) -> usize {
        size_of_val(self) + size_of_val(&self.sums[..])
    }
}
