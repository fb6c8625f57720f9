//! What the functions take and give.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Int64Type};
use datafusion::common::ScalarValue;
use hry_core::values::Decoder;

use crate::Result;
use crate::error::{Context, ensure, invalid};
use crate::mapping::rows::{Shapes, TensorRows};
use crate::mapping::stored::{self, Named};
use crate::mapping::tensor_type::{has_lost_shape, item};
use crate::mapping::values::value_type;
use crate::mapping::{dense_tensor, flat_values};

pub(super) enum Operand {
    Rows(TensorRows),
    Stored(Vec<Option<Named>>),
}

pub(super) enum Output {
    Plain(ArrayRef),
    Rows(TensorRows),
    Stored(Vec<Option<Named>>),
}

impl Named {
    pub(super) fn decoder(&self) -> Result<Decoder<'static>> {
        Decoder::new(self.tensor.clone()).in_tensor(&self.name)
    }

    /// All values as one row.
    pub(super) fn row(&self) -> Result<TensorRows> {
        let decoder = self.decoder()?;
        check_held(decoder.len() as usize)?;
        let values = flat_values(&self.tensor, &decoder, 0..decoder.len()).into_array(None)?;
        let shape = decoder.shape().iter().map(|&size| size as usize).collect();
        Ok(TensorRows::compact(values, 1, Shapes::Fixed(shape), None))
    }

    /// A dense tensor of the one row in `rows`.
    pub(crate) fn of_row(name: &str, rows: &TensorRows) -> Result<Option<Self>> {
        let tensor = rows
            .is_valid(0)
            .then(|| dense_tensor(&rows.compact_values()?, rows.shapes.of_row(0)))
            .transpose()?;
        Ok(tensor.map(|tensor| Self { name: name.to_owned(), tensor }))
    }
}

pub(super) fn check_held(values: usize) -> Result<()> {
    ensure!(
        i32::try_from(values).is_ok(),
        "it has too many values to hold at once; take a smaller tensor_slice"
    );
    Ok(())
}

/// Applies `work` to each tensor that is not null.
pub(super) fn each<T>(
    tensors: &[Option<Named>],
    work: impl Fn(&Named) -> Result<Option<T>>,
) -> Result<Vec<Option<T>>> {
    tensors
        .iter()
        .map(|row| row.as_ref().map_or(Ok(None), |row| work(row).in_tensor(&row.name)))
        .collect()
}

impl Operand {
    pub fn new(field: &Field, array: &ArrayRef) -> Result<Self> {
        if stored::is_stored(array.data_type()) {
            return stored::from_array(array).map(Self::Stored);
        }
        let untyped = || new_null_array(&DataType::List(item(DataType::Float64)), array.len());
        let array = &if array.data_type().is_null() { untyped() } else { Arc::clone(array) };
        let plain = Field::new("", array.data_type().clone(), true);
        let mut rows = TensorRows::new(if has_lost_shape(field) { &plain } else { field }, array)?;
        let element = rows.values.data_type();
        if value_type(element).is_none() {
            ensure!(
                element.is_numeric() || element.is_null(),
                "it takes tensors or lists of numbers, not {}",
                array.data_type()
            );
            rows.values = cast(&rows.values, &DataType::Float64)?;
        }
        Ok(Self::Rows(rows))
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Rows(rows) => rows.len(),
            Self::Stored(tensors) => tensors.len(),
        }
    }

    /// The number of rows of a result. An operand of one row is a constant for all of them.
    pub fn common_len(&self, other: &Self) -> usize {
        if self.len() == 1 { other.len() } else { self.len() }
    }

    /// One row alone, or `None` if it is null.
    pub fn row(&self, row: usize) -> Result<Option<TensorRows>> {
        let row = row.min(self.len() - 1);
        match self {
            Self::Stored(tensors) => {
                tensors[row].as_ref().map(|tensor| tensor.row().in_tensor(&tensor.name)).transpose()
            }
            Self::Rows(rows) => Ok(rows.is_valid(row).then(|| {
                let values = rows.values.slice(rows.segments[row].start, rows.segments[row].len());
                TensorRows::compact(
                    values,
                    1,
                    Shapes::Fixed(rows.shapes.of_row(row).to_vec()),
                    None,
                )
            })),
        }
    }

    /// Applies `work` to the rows, or to each stored tensor as one row.
    pub fn map(self, work: impl Fn(TensorRows) -> Result<TensorRows>) -> Result<Output> {
        match self {
            Self::Rows(rows) => work(rows).map(Output::Rows),
            Self::Stored(tensors) => {
                each(&tensors, |tensor| Named::of_row(&tensor.name, &work(tensor.row()?)?))
                    .map(Output::Stored)
            }
        }
    }
}

impl Output {
    pub fn field(&self, name: &str) -> Result<Field> {
        match self {
            Self::Plain(array) => Ok(Field::new(name, array.data_type().clone(), true)),
            Self::Rows(rows) => rows.field(name),
            Self::Stored(_) => Ok(stored::field(name)),
        }
    }

    pub fn into_array(self) -> Result<ArrayRef> {
        match self {
            Self::Plain(array) => Ok(array),
            Self::Rows(rows) => rows.to_array(),
            Self::Stored(tensors) => stored::to_array(&tensors),
        }
    }
}

/// The whole numbers of a constant list, or of one number.
pub(super) fn integers(value: &ScalarValue) -> Result<Vec<i64>> {
    let array = value.to_array()?;
    let values = TensorRows::new(&Field::new("", array.data_type().clone(), true), &array)?
        .compact_values()?;
    ensure!(
        values.is_empty() || (values.data_type().is_integer() && values.null_count() == 0),
        "expected whole numbers, found {value}"
    );
    Ok(cast(&values, &DataType::Int64)?.as_primitive::<Int64Type>().values().to_vec())
}

/// An axis as NumPy counts them: a negative one is counted from the end.
pub(super) fn axis(axis: i64, rank: usize) -> Result<usize> {
    let counted = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis })
        .ok()
        .filter(|&axis| axis < rank);
    counted.ok_or_else(|| invalid!("a tensor of rank {rank} has no axis {axis}; {LOST_SHAPE}"))
}

pub(super) const LOST_SHAPE: &str = "if SQL has dropped its shape, restore it with tensor_reshape";
