//! `cosine_distance`, `inner_product` and `array_distance`.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Float64Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::Field;
use datafusion::logical_expr::ScalarUDF;
use hry_core::kernels::{Metric, PairSums, Query};
use hry_core::values::Decoder;

use super::operand::{Operand, Output};
use super::{Operation, TensorFunction};
use crate::Result;
use crate::error::ensure;
use crate::mapping::dense_tensor;
use crate::mapping::rows::{Shapes, TensorRows};
use crate::mapping::values::Numbers;
use crate::runtime::workers::compute;

pub(crate) fn metric_of(function: &ScalarUDF) -> Option<Metric> {
    if let Operation::Distance(metric) =
        function.inner().downcast_ref::<TensorFunction>()?.operation
    {
        Some(metric)
    } else {
        None
    }
}

pub(crate) fn function(metric: Metric) -> ScalarUDF {
    super::udf(Operation::Distance(metric))
}

/// The one row of `vector` as a query, if it is a plain list without nulls.
pub(crate) fn flat_query(metric: Metric, field: &Field, vector: &ArrayRef) -> Option<Query> {
    let Operand::Rows(rows) = Operand::new(field, vector).ok()? else {
        return None;
    };
    let rows = Some(rows.masking_null_elements())
        .filter(|rows| rows.is_valid(0) && rows.shapes.rank() == 1)?;
    Some(Query::new(metric, Numbers::of(&rows.compact_values().ok()?).ok()?.values()))
}

/// NaN becomes NULL, so that a corrupt vector never ranks first.
pub(crate) fn without_nan(distances: Float64Array) -> ArrayRef {
    let values = distances.values();
    if !values.iter().fold(false, |any, value| any | value.is_nan()) {
        return Arc::new(distances);
    }
    let numbers =
        NullBuffer::new(BooleanBuffer::collect_bool(values.len(), |row| !values[row].is_nan()));
    Arc::new(Float64Array::new(
        values.clone(),
        NullBuffer::union(distances.nulls(), Some(&numbers)),
    ))
}

fn check_shapes<T: PartialEq + std::fmt::Debug>(
    shapes: [&[T]; 2],
    lengths: [u64; 2],
) -> Result<()> {
    let [left, right] = shapes;
    ensure!(
        lengths[0] == lengths[1],
        "the vectors must have the same length, but have {} and {}",
        lengths[0],
        lengths[1]
    );
    ensure!(
        left.len() < 2 || right.len() < 2 || left == right,
        "the tensors have the shapes {left:?} and {right:?}"
    );
    Ok(())
}

pub(super) fn call(metric: Metric, left: Operand, right: Operand) -> Result<Output> {
    let len = left.common_len(&right);
    let distances = match (left, right) {
        (Operand::Rows(left), Operand::Rows(right)) if left.len() == 1 && right.len() != 1 => {
            of_rows(metric, right, left)?
        }
        (Operand::Rows(left), Operand::Rows(right)) => of_rows(metric, left, right)?,
        (left, right) => (0..len)
            .map(|row| of_stored(metric, decoder(&left, row)?, decoder(&right, row)?))
            .collect::<Result<_>>()?,
    };
    Ok(Output::Plain(without_nan(Float64Array::from(distances))))
}

fn of_rows(metric: Metric, rows: TensorRows, queries: TensorRows) -> Result<Vec<f64>> {
    ensure!(
        rows.shapes.rank() > 0 && queries.shapes.rank() > 0,
        "it takes tensors or lists, not single numbers"
    );
    let (rows, queries) = (rows.masking_null_elements(), queries.masking_null_elements());
    let (values, query_values) = (Numbers::of(&rows.values)?, Numbers::of(&queries.values)?);
    let (mut out, mut row, mut query) = (vec![f64::NAN; rows.len()], 0, None);
    while row < rows.len() {
        let (other, mut end) = (row.min(queries.len() - 1), row + 1);
        if rows.is_valid(row) && queries.is_valid(other) {
            let (segment, vector) = (&rows.segments[row], &queries.segments[other]);
            let lengths = [segment.len() as u64, vector.len() as u64];
            check_shapes([rows.shapes.of_row(row), queries.shapes.of_row(other)], lengths)
                .map_err(|error| error.at_row(row as u64))?;
            // A join, or DataFusion's C interface, repeats one vector for many rows.
            let vector = query_values.values().slice(vector.clone());
            query.take_if(|(known, _): &mut (&[u8], _)| {
                queries.len() > 1 && *known != vector.bytes()
            });
            let (_, query) =
                query.get_or_insert_with(|| (vector.bytes(), Query::new(metric, vector)));
            // Rows of one shape that lie end to end go to the kernel together.
            let continues = |next: usize| {
                let alike = matches!(rows.shapes, Shapes::Fixed(_))
                    || rows.shapes.of_row(next) == rows.shapes.of_row(row);
                alike
                    && rows.is_valid(next)
                    && rows.segments[next].start == rows.segments[next - 1].end
            };
            while queries.len() == 1 && end < rows.len() && continues(end) {
                end += 1;
            }
            query.compare(
                values.values().slice(segment.start..rows.segments[end - 1].end),
                &mut out[row..end],
            );
        }
        row = end;
    }
    Ok(out)
}

fn decoder(operand: &Operand, row: usize) -> Result<Option<Decoder<'static>>> {
    if let Operand::Stored(tensors) = operand {
        return tensors[row.min(tensors.len() - 1)]
            .as_ref()
            .map(|tensor| tensor.decoder())
            .transpose();
    }
    let row = operand.row(row)?.filter(|row| row.values.null_count() == 0);
    row.map(|row| Ok(Decoder::new(dense_tensor(&row.values, row.shapes.of_row(0))?)?)).transpose()
}

/// Neither tensor is decoded whole.
fn of_stored(metric: Metric, left: Option<Decoder>, right: Option<Decoder>) -> Result<f64> {
    const PIECE: u64 = 1 << 14;
    let Some((left, right)) = left.zip(right) else { return Ok(f64::NAN) };
    check_shapes([left.shape(), right.shape()], [left.len(), right.len()])?;
    let count = left.len().div_ceil(PIECE) as usize;
    let piece = move |index| {
        let start = index as u64 * PIECE;
        let range = start..left.len().min(start + PIECE);
        PairSums::of(left.decode(range.clone()).values(), right.decode(range).values())
    };
    let mut sums = PairSums::default();
    compute(count, piece)?.iter().for_each(|piece| sums.merge(piece));
    Ok(sums.finish(metric))
}
