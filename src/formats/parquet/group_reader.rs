//! The columns of one row group, from the dense and general readers, in batches of bounded size.

use std::ops::Range;

use arrow::array::ArrayRef;
use arrow::datatypes::SchemaRef;

use super::dense_reader::DenseReader;
use super::general_reader::GeneralReader;
use super::long_strings;
use crate::Result;
use crate::error::Context;

pub(super) struct GroupReader {
    pub stored: SchemaRef,
    /// For each column, its own reader if it has one, and the expected bytes of a row.
    pub dense: Vec<(Option<DenseReader>, usize)>,
    pub general: GeneralReader,
    pub file_size: u64,
}

impl GroupReader {
    /// The row count and the columns of each batch, of which none has more than `batch_rows`.
    pub fn batches(
        mut self,
        mut rows_left: usize,
        batch_rows: usize,
    ) -> impl Iterator<Item = Result<(usize, Vec<ArrayRef>)>> {
        let mut decoded = Vec::new();
        let mut pieces = Vec::new().into_iter();
        let mut next = move || {
            if pieces.len() == 0 && rows_left > 0 {
                let rows = rows_left.min(batch_rows);
                rows_left -= rows;
                decoded = self.decode(rows)?;
                pieces = long_strings::cut(&decoded, 0..rows).into_iter();
            }
            let Some(rows) = pieces.next() else { return Ok(None) };
            let columns = self.piece(&decoded, &rows)?;
            if pieces.len() == 0 {
                // The next batch can then reuse the memory.
                decoded.clear();
            }
            Ok(Some((rows.len(), columns)))
        };
        std::iter::from_fn(move || next().transpose())
    }

    fn decode(&mut self, rows: usize) -> Result<Vec<ArrayRef>> {
        let others = self.general.next(rows)?;
        let mut others = others.columns().iter().cloned();
        let mut columns = Vec::new();
        for ((reader, row_bytes), field) in self.dense.iter_mut().zip(self.stored.fields()) {
            match reader {
                Some(reader) => {
                    columns.push(reader.next(rows, rows * *row_bytes).in_column(field.name())?)
                }
                None => columns.extend(others.next()),
            }
        }
        Ok(columns)
    }

    fn piece(&self, decoded: &[ArrayRef], rows: &Range<usize>) -> Result<Vec<ArrayRef>> {
        let columns = decoded.iter().zip(self.stored.fields()).map(|(column, field)| {
            long_strings::piece(column, rows.clone(), field.data_type(), self.file_size)
                .in_column(field.name())
        });
        columns.collect()
    }
}
