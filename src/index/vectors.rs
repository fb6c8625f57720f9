//! The rows of an array as flat vectors.

use arrow::array::ArrayRef;
use arrow::datatypes::Field;
use hry_core::values::Values;

use crate::Result;
use crate::error::{ensure, invalid};
use crate::mapping::rows::TensorRows;
use crate::mapping::tensor_type::leaf_type;
use crate::mapping::values::{Numbers, value_type};

pub(crate) struct Vectors {
    rows: TensorRows,
    numbers: Numbers,
}

impl Vectors {
    pub fn new(field: &Field, array: &ArrayRef) -> Result<Self> {
        let rows = TensorRows::new(field, array).ok().filter(|rows| {
            rows.shapes.rank() > 0 && value_type(leaf_type(rows.values.data_type())).is_some()
        });
        let rows =
            rows.ok_or_else(|| invalid!("it holds {}, not vectors of numbers", field.data_type()))?;
        let rows = rows.masking_null_elements();
        Ok(Self { numbers: Numbers::of(&rows.values)?, rows })
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// A row, unless it or any of its elements is NULL.
    pub fn get(&self, row: usize) -> Option<Values<'_>> {
        self.rows
            .is_valid(row)
            .then(|| self.numbers.values().slice(self.rows.segments[row].clone()))
    }

    pub fn iter(&self) -> impl Iterator<Item = Values<'_>> {
        (0..self.len()).filter_map(|row| self.get(row))
    }

    /// The length of the first vector.
    pub fn dimensions(&self) -> Option<usize> {
        self.iter().next().map(|vector| vector.len())
    }

    pub fn check_dimensions(&self, expected: usize) -> Result<()> {
        for found in self.iter().map(|vector| vector.len()) {
            ensure!(
                found == expected,
                "the vectors must have the same length, but have {found} and {expected}"
            );
        }
        Ok(())
    }
}
