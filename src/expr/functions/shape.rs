//! Functions that change how a tensor's values are arranged or typed.

use std::sync::Arc;

use arrow::array::{Array, Float64Builder, ListArray, ListBuilder};
use arrow::datatypes::Int64Type;
use datafusion::common::ScalarValue;
use hry_core::ElementType;
use hry_core::values::value_form;

use super::operand::{LOST_SHAPE, Operand, Output, axis, each, integers};
use crate::Result;
use crate::error::{ensure, invalid};
use crate::mapping::rows::{Shapes, TensorRows};
use crate::mapping::values::Numbers;

pub(super) fn shape(operand: Operand) -> Result<Output> {
    let shapes: Vec<Option<Vec<u64>>> = match operand {
        Operand::Rows(rows) => (0..rows.len())
            .map(|row| {
                rows.is_valid(row)
                    .then(|| rows.shapes.of_row(row).iter().map(|&size| size as u64).collect())
            })
            .collect(),
        Operand::Stored(tensors) => {
            each(&tensors, |tensor| Ok(Some(value_form(tensor.tensor.descriptor())?.1)))?
        }
    };
    let lists =
        shapes.into_iter().map(|shape| Some(shape?.into_iter().map(|size| Some(size as i64))));
    Ok(Output::Plain(Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists))))
}

pub(super) fn values(operand: Operand) -> Result<Output> {
    match operand {
        Operand::Rows(rows) => {
            let dimensions = rows.segments.iter().map(|segment| segment.len()).collect();
            Ok(Output::Rows(TensorRows {
                shapes: Shapes::Varying { rank: 1, dimensions },
                dim_names: None,
                ..rows
            }))
        }
        Operand::Stored(tensors) => {
            let mut lists = ListBuilder::new(Float64Builder::new());
            for values in each(&tensors, |tensor| Numbers::of(&tensor.row()?.values).map(Some))? {
                values
                    .iter()
                    .for_each(|values| lists.values().append_slice(&values.values().to_f64()));
                lists.append(values.is_some());
            }
            Ok(Output::Plain(Arc::new(lists.finish())))
        }
    }
}

/// One dimension may be -1 if the number of values is fixed.
pub(super) fn reshape(operand: Operand, shape: &ScalarValue) -> Result<Output> {
    let sizes = integers(shape)?;
    ensure!(
        sizes.iter().all(|&size| size >= -1) && sizes.iter().filter(|&&size| size < 0).count() < 2,
        "{sizes:?} is no shape"
    );
    operand.map(|rows| {
        let known = sizes
            .iter()
            .filter(|&&size| size >= 0)
            .fold(1usize, |product, &size| product.saturating_mul(size as usize));
        let inferred = match &rows.shapes {
            Shapes::Fixed(shape) => shape.iter().product::<usize>().checked_div(known),
            Shapes::Varying { .. } => None,
        };
        let shape = sizes.iter().map(|&size| {
            size.try_into()
                .ok()
                .or(inferred)
                .ok_or_else(|| invalid!("-1 needs a fixed number of values"))
        });
        TensorRows { dim_names: None, ..rows }.reshape(shape.collect::<Result<_>>()?)
    })
}

pub(super) fn transpose(operand: Operand, axes: Option<&ScalarValue>) -> Result<Output> {
    let axes = axes.map(integers).transpose()?;
    operand.map(|rows| {
        let rank = rows.shapes.rank();
        let axes = axes.clone().unwrap_or_else(|| (0..rank as i64).rev().collect());
        ensure!(axes.len() == rank, "{axes:?} does not fit a tensor of rank {rank}; {LOST_SHAPE}");
        rows.transpose(
            &axes.into_iter().map(|given| axis(given, rank)).collect::<Result<Vec<_>>>()?,
        )
    })
}

/// A type that Arrow lacks gives the values that it would store.
pub(super) fn cast(operand: Operand, target: ElementType) -> Result<Output> {
    operand.map(|rows| {
        let flat = rows.compact_values()?;
        let rows = TensorRows {
            dim_names: rows.dim_names.clone(),
            ..TensorRows::compact(flat, rows.len(), rows.compact_shapes(), rows.nulls)
        };
        // What lies under a null must not fail the cast.
        let mut numbers = Numbers::of(&rows.values)?;
        if rows.null_count() + rows.values.null_count() > 0 {
            let (width, mut bytes) = (numbers.value_type.width(), numbers.bytes.to_vec());
            let null_rows = (0..rows.len())
                .filter(|&row| !rows.is_valid(row))
                .map(|row| rows.segments[row].clone());
            let null_elements =
                (0..rows.values.len()).filter(|&at| rows.values.is_null(at)).map(|at| at..at + 1);
            null_rows
                .chain(null_elements)
                .for_each(|range| bytes[range.start * width..range.end * width].fill(0));
            numbers = Numbers::new(numbers.value_type, bytes.into());
        }
        let values = hry_core::encode::cast(numbers.values(), target)
            .map_err(|error| crate::Error::from(error).at_element(|at| rows.row_of(at)))?;
        Ok(TensorRows {
            values: Numbers::from(values).into_array(rows.values.nulls().cloned())?,
            ..rows
        })
    })
}
