//! Reductions, to a scalar or along an axis.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, Int64Array, StructArray};
use arrow::buffer::NullBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field};
use datafusion::common::ScalarValue;
use hry_core::kernels::{Detail, Reduction, Summary};
use hry_core::values::{Decoder, ValueType};

use super::operand::{Operand, Output, axis, each, integers};
use crate::Result;
use crate::error::{ensure, invalid};
use crate::mapping::rows::{Shapes, TensorRows};
use crate::mapping::tensor_type::permute;
use crate::mapping::values::{Numbers, data_type};
use crate::runtime::workers::compute;

/// Values that one core summarizes at a time.
const PIECE: u64 = 1 << 20;

const SUMMARY: [(&str, Reduction); 10] = {
    use Reduction::*;
    [
        ("sum", Sum),
        ("mean", Mean),
        ("std", Std),
        ("min", Min),
        ("max", Max),
        ("abs_max", AbsMax),
        ("norm", Norm),
        ("nnz", Nnz),
        ("has_nan", HasNan),
        ("has_inf", HasInf),
    ]
};

pub(super) fn is_summary(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Struct(fields) if fields.iter().map(|field| field.name()).eq(SUMMARY.map(|(name, _)| name)))
}

pub(super) fn call(
    reduction: Reduction,
    operand: Operand,
    along: Option<&ScalarValue>,
) -> Result<Output> {
    match (operand, along.map(integers).transpose()?.as_deref()) {
        (operand, Some(&[along])) => operand.map(|rows| along_axis(reduction, rows, along)),
        (_, Some(_)) => Err(invalid!("it takes one axis")),
        (Operand::Rows(rows), None) => {
            let rows = rows.masking_null_elements();
            let defined = |row: usize| {
                rows.is_valid(row) && !(reduction.needs_values() && rows.segments[row].is_empty())
            };
            let nulls = Some((0..rows.len()).map(defined).collect::<NullBuffer>())
                .filter(|nulls| nulls.null_count() > 0);
            let segments: Vec<_> = (0..rows.len())
                .map(|row| if defined(row) { rows.segments[row].clone() } else { 0..0 })
                .collect();
            Numbers::from(reduction.apply(Numbers::of(&rows.values)?.values(), &segments)?)
                .into_array(nulls)
                .map(Output::Plain)
        }
        (Operand::Stored(tensors), None) if reduction == Reduction::ArgMax => {
            Ok(Output::Plain(Arc::new(Int64Array::from(each(&tensors, |tensor| {
                arg_max(&tensor.decoder()?)
            })?))))
        }
        (stored, None) => pick(reduction, &summarize(stored)?),
    }
}

fn along_axis(reduction: Reduction, rows: TensorRows, along: i64) -> Result<TensorRows> {
    let rank = rows.shapes.rank();
    let along = axis(along, rank)?;
    let order: Vec<usize> = (0..rank).filter(|&axis| axis != along).chain([along]).collect();
    let rows = rows.masking_null_elements();
    if let Shapes::Fixed(shape) = &rows.shapes
        && let Some(sums) = reduction.apply_across(
            Numbers::of(&rows.compact_values()?)?.values(),
            shape[along],
            shape[along + 1..].iter().product(),
        )
    {
        let (kept, values) = (&order[..rank - 1], Numbers::from(sums).into_array(None)?);
        let dim_names = rows.dim_names.as_ref().map(|names| permute(names, kept));
        return Ok(TensorRows {
            dim_names,
            ..TensorRows::compact(
                values,
                rows.len(),
                Shapes::Fixed(permute(shape, kept)),
                rows.nulls.clone(),
            )
        });
    }
    let rows = rows.transpose(&order)?;
    let (mut segments, mut dimensions) = (Vec::new(), Vec::new());
    let fixed = matches!(rows.shapes, Shapes::Fixed(_));
    for row in 0..rows.len() {
        let (valid, start) = (rows.is_valid(row), rows.segments[row].start);
        let (kept, length) =
            (&rows.shapes.of_row(row)[..rank - 1], rows.shapes.of_row(row)[rank - 1]);
        ensure!(
            !valid || length > 0 || !reduction.needs_values(),
            "axis {along} is empty, so there is no result"
        );
        let lines = if valid || fixed || rank == 1 { kept.iter().product() } else { 0 };
        segments.extend((0..lines).map(|line| {
            if valid { start + line * length..start + (line + 1) * length } else { 0..0 }
        }));
        dimensions.extend(kept.iter().filter(|_| !fixed).map(|&size| if valid { size } else { 0 }));
    }
    let shapes = match &rows.shapes {
        Shapes::Fixed(shape) => Shapes::Fixed(shape[..rank - 1].to_vec()),
        _ if rank == 1 => Shapes::Fixed(Vec::new()),
        _ => Shapes::Varying { rank: rank - 1, dimensions },
    };
    let values = Numbers::from(reduction.apply(Numbers::of(&rows.values)?.values(), &segments)?)
        .into_array(None)?;
    let dim_names = rows.dim_names.map(|names| names[..rank - 1].to_vec());
    Ok(TensorRows {
        dim_names,
        ..TensorRows::compact(values, rows.segments.len(), shapes, rows.nulls)
    })
}

fn summary_of(decoder: Decoder) -> Result<Summary> {
    let len = decoder.len();
    // A sparse tensor can be vast, and then long pieces cost no more than short ones.
    let step = PIECE.max(len >> 16);
    let piece = move |index| {
        let start = index as u64 * step;
        decoder.summarize(start..len.min(start + step), Detail::Full)
    };
    let mut whole = Summary::default();
    compute(len.div_ceil(step) as usize, piece)?.iter().for_each(|piece| whole.merge(piece));
    Ok(whole)
}

/// One pass over each stored tensor.
pub(super) fn summarize(operand: Operand) -> Result<ArrayRef> {
    let Operand::Stored(tensors) = operand else {
        return Err(invalid!("it takes the catalog's `tensor`"));
    };
    let summaries = each(&tensors, |tensor| summary_of(tensor.decoder()?).map(Some))?;
    let mut columns = Vec::new();
    for (name, reduction) in SUMMARY {
        let results: Float64Array =
            summaries.iter().map(|summary| reduction.of_summary(summary.as_ref()?)).collect();
        let result_type = data_type(reduction.output_type(ValueType::F64));
        columns.push((
            Arc::new(Field::new(name, result_type.clone(), true)),
            cast(&results, &result_type)?,
        ));
    }
    Ok(Arc::new(StructArray::from(columns)))
}

pub(super) fn pick(reduction: Reduction, summaries: &ArrayRef) -> Result<Output> {
    let column = SUMMARY
        .iter()
        .position(|(_, known)| *known == reduction)
        .ok_or_else(|| invalid!("a summary does not have it"))?;
    Ok(Output::Plain(Arc::clone(summaries.as_struct().column(column))))
}

fn arg_max(decoder: &Decoder) -> Result<Option<i64>> {
    // The winners of the pieces, in their own type, then compete in the same way.
    let (mut winners, mut positions, mut start, mut outcome) = (Vec::new(), Vec::new(), 0, Ok(()));
    let best = |values: hry_core::values::Values| -> Result<usize> {
        let position = Reduction::ArgMax.apply(values, std::slice::from_ref(&(0..values.len())))?;
        Ok(bytemuck::pod_read_unaligned::<i64>(position.as_ref()) as usize)
    };
    decoder.for_each_piece(0..decoder.len(), 1, |values| match best(values) {
        Ok(_) if values.is_empty() => {}
        Ok(position) => {
            winners.extend_from_slice(values.slice(position..position + 1).bytes());
            positions.push((start + position) as i64);
            start += values.len();
        }
        Err(error) => outcome = Err(error),
    });
    outcome?;
    Ok(positions.get(best(Numbers::new(decoder.value_type(), winners.into()).values())?).copied())
}
