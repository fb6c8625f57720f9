//! The scales of quantized columns, on their way from one file to another.
//!
//! Values that are quantized with the scales that they were decoded with get their old codes. So a
//! rewrite reads values as any scan does, and hands the writer their scales as well.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, UInt64Array};
use arrow::datatypes::{DataType, UInt64Type};
use hry_core::encode::{Encoding, Parameters, Scheme, stored_parameters};

use super::reader::TensorReader;
use super::view::Table;
use crate::Result;
use crate::error::ensure;
use crate::mapping::tensor_type::item;
use crate::store::ReadOptions;

/// Where the writer finds the scales of a column.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum KeptScales {
    /// All rows have the same.
    Shared(Arc<[Parameters]>),
    /// In a column of each batch, after those of the table. A null row gets new ones.
    ByRow,
}

/// The scales of one stored column.
#[derive(Debug)]
pub(crate) struct Scales {
    parameters: Vec<Parameters>,
    /// How many each row has of its own.
    per_row: Option<usize>,
}

impl Table {
    /// How a column's values are stored, if not as they read.
    pub fn encoding(&self, column: usize) -> Option<Encoding> {
        if let Some(descriptor) = self.descriptor(column) {
            return Encoding::of(descriptor);
        }
        // The scales of ragged rows cannot follow them, so those are written out as values.
        let tensors = self.columns[column].tensors().into_iter();
        let placed = tensors.filter_map(|name| self.file.known(self.file.position(name).ok()?));
        let mut encodings = placed.filter_map(|placed| Encoding::of(&placed.descriptor));
        encodings.find(|encoding| matches!(encoding, Encoding::Cast(_)))
    }

    /// The scales of a column, if it is quantized.
    pub fn scales(&self, column: usize) -> Result<Option<Scales>> {
        let (Some(Encoding::Quantize(spec)), Some((name, _))) =
            (self.encoding(column), self.columns[column].dense())
        else {
            return Ok(None);
        };
        let reader = TensorReader::open(&self.file, &ReadOptions::default())?;
        let tensor = self.file.position(name)?;
        let descriptor = reader.descriptor(tensor)?;
        let mut buffers = vec![Vec::new(); descriptor.buffers().len()];
        for (index, buffer) in buffers.iter_mut().enumerate().skip(1) {
            reader.copy_buffer(tensor, index, buffer)?;
        }
        let parameters =
            stored_parameters(descriptor, &Vec::from_iter(buffers.iter().map(Vec::as_slice)))?;
        let is_by_row = match spec.scheme {
            Scheme::PerTensor => false,
            Scheme::PerChannel => spec.axis == Some(0),
            _ => {
                ensure!(
                    spec.axis != Some(0),
                    "its blocks of scales span rows, so no row can be taken out"
                );
                true
            }
        };
        let per_row = is_by_row.then(|| parameters.len() / self.rows.max(1) as usize);
        Ok(Some(Scales { parameters, per_row }))
    }
}

impl Scales {
    pub fn kept(&self) -> KeptScales {
        match self.per_row {
            Some(_) => KeptScales::ByRow,
            None => KeptScales::Shared(self.parameters[..].into()),
        }
    }

    /// The column for [`KeptScales::ByRow`].
    pub fn of_rows(&self, rows: Range<usize>) -> Option<ArrayRef> {
        let per_row = self.per_row?;
        let parameters = &self.parameters[rows.start * per_row..rows.end * per_row];
        let pack =
            |&(scale, zero): &Parameters| u64::from(scale.to_bits()) << 32 | u64::from(zero as u32);
        let packed = Arc::new(UInt64Array::from_iter_values(parameters.iter().map(pack)));
        Some(Arc::new(FixedSizeListArray::new(
            item(DataType::UInt64),
            per_row as i32,
            packed,
            None,
        )))
    }
}

/// Appends what a column from [`Scales::of_rows`] holds.
pub(super) fn unpack(column: &dyn Array, out: &mut Vec<Option<Parameters>>) {
    let rows = column.as_fixed_size_list();
    let packed = rows.values().as_primitive::<UInt64Type>().values();
    for (row, packed) in packed.chunks(rows.value_length() as usize).enumerate() {
        let unpack = |&bits: &u64| (f32::from_bits((bits >> 32) as u32), bits as i32);
        out.extend(packed.iter().map(|bits| rows.is_valid(row).then(|| unpack(bits))));
    }
}
