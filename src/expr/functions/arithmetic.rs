//! Element-wise arithmetic between tensors of one shape, or a tensor and a number.

use arrow::array::{ArrayRef, Datum, Scalar};
use arrow::buffer::NullBuffer;
use arrow::compute::kernels::numeric;

use arrow::datatypes::DataType;

use super::operand::{Operand, Output};
use crate::Result;
use crate::error::{Context, invalid};
use crate::mapping::rows::{Shapes, TensorRows};
use crate::mapping::stored::Named;
use crate::mapping::values::cast;
use crate::mapping::view::{View, row_major_strides};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
}

pub(super) fn call(operator: Operator, left: Operand, right: Operand) -> Result<Output> {
    let len = left.common_len(&right);
    let names = match (&left, &right) {
        (Operand::Rows(left), Operand::Rows(right)) => {
            return combine(operator, left, right, len).map(Output::Rows);
        }
        (Operand::Stored(names), _) | (_, Operand::Stored(names)) => names,
    };
    let row = |row: usize| {
        let Some(((left, right), named)) =
            left.row(row)?.zip(right.row(row)?).zip(names[row.min(names.len() - 1)].as_ref())
        else {
            return Ok(None);
        };
        combine(operator, &left, &right, 1)
            .and_then(|rows| Named::of_row(&named.name, &rows.masking_null_elements()))
            .in_tensor(&named.name)
    };
    (0..len).map(row).collect::<Result<_>>().map(Output::Stored)
}

/// A number does not widen a float tensor, as in NumPy. Integers are 64-bit and never wrap.
fn result_type(operator: Operator, sides: [&TensorRows; 2]) -> DataType {
    let decides = |side: &&TensorRows| {
        side.shapes.rank() > 0 || sides.iter().all(|side| side.shapes.rank() == 0)
    };
    let types: Vec<_> =
        sides.into_iter().filter(decides).map(|side| side.values.data_type()).collect();
    if types.iter().all(|of| of.is_floating()) {
        return types
            .into_iter()
            .max_by_key(|of| of.primitive_width())
            .cloned()
            .unwrap_or(DataType::Float64);
    }
    match operator == Operator::Divide
        || sides.iter().any(|side| side.values.data_type().is_floating())
    {
        true => DataType::Float64,
        false if types.iter().all(|of| **of == DataType::UInt64) => DataType::UInt64,
        false => DataType::Int64,
    }
}

fn combine(
    operator: Operator,
    left: &TensorRows,
    right: &TensorRows,
    len: usize,
) -> Result<TensorRows> {
    let data_type = result_type(operator, [left, right]);
    let at = |side: &TensorRows, row: usize| row.min(side.len() - 1);
    let nulls: NullBuffer = (0..len)
        .map(|row| left.is_valid(at(left, row)) && right.is_valid(at(right, row)))
        .collect();
    let nulls = Some(nulls).filter(|nulls| nulls.null_count() > 0);
    // The side with the shape, preferring one whose type fixes it.
    let lead = std::cmp::max_by_key(right, left, |side| {
        (side.shapes.rank(), matches!(side.shapes, Shapes::Fixed(_)))
    });
    let repeated = |side: &TensorRows| {
        let shapes = match &side.shapes {
            Shapes::Varying { rank, dimensions } if side.len() != len => {
                Shapes::Varying { rank: *rank, dimensions: dimensions.repeat(len) }
            }
            shapes => shapes.clone(),
        };
        TensorRows {
            segments: (0..len).map(|row| side.segments[at(side, row)].clone()).collect(),
            shapes,
            nulls: nulls.clone(),
            ..side.clone()
        }
    };
    let lead = repeated(lead);
    let shapes = lead.compact_shapes();

    let values = |side: &TensorRows| -> Result<Box<dyn Datum>> {
        if side.shapes.rank() == 0 && side.len() == 1 && lead.shapes.rank() > 0 {
            return Ok(Box::new(Scalar::new(cast(&side.compact_values()?, &data_type)?)));
        }
        let mut side = repeated(side);
        if side.shapes.rank() == 0 {
            side.shapes = lead.shapes.clone();
            side = side.select(lead.shapes.rank(), |shape| {
                Ok(View { start: 0, shape: shape.to_vec(), strides: vec![0; shape.len()] })
            })?;
        } else if let Some(row) =
            side.valid_rows().find(|&row| side.shapes.of_row(row) != lead.shapes.of_row(row))
        {
            let (own, other) = (side.shapes.of_row(row), lead.shapes.of_row(row));
            return Err(invalid!(
                "the shapes {other:?} and {own:?} differ; use tensor_reshape if they should not"
            )
            .at_row(row as u64));
        } else {
            side.shapes = lead.shapes.clone();
            side = side.select(lead.shapes.rank(), |shape| {
                Ok(View { start: 0, shape: shape.to_vec(), strides: row_major_strides(shape) })
            })?;
        }
        Ok(Box::new(cast(&side.values, &data_type)?))
    };
    let (left, right) = (values(left)?, values(right)?);
    let result: ArrayRef = match operator {
        Operator::Add => numeric::add(&*left, &*right),
        Operator::Subtract => numeric::sub(&*left, &*right),
        Operator::Multiply => numeric::mul(&*left, &*right),
        Operator::Divide => numeric::div(&*left, &*right),
    }?;
    Ok(TensorRows { dim_names: lead.dim_names, ..TensorRows::compact(result, len, shapes, nulls) })
}
