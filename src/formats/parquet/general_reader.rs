//! The `parquet` crate's reader, fed with our checked pages.

use std::cell::RefCell;
use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use arrow::error::ArrowError;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReader, RowGroups};
use parquet::arrow::{ProjectionMask, parquet_to_arrow_field_levels};
use parquet::column::page::{PageIterator, PageReader};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};

use super::chunks::Chunks;
use super::long_strings::{needs_views, with_views};
use super::pages::Pages;
use super::row_limit::{RowLimit, paddings};
use crate::Result;
use crate::error::{Context, invalid};

pub(super) struct GeneralReader(ParquetRecordBatchReader);

impl GeneralReader {
    /// Reads `columns`, each given with its leaves. Those with long strings come as views.
    pub fn new(
        chunks: &Chunks,
        metadata: &ArrowReaderMetadata,
        group: &RowGroupMetaData,
        columns: &[(usize, &[usize])],
        batch_rows: usize,
    ) -> Result<Self> {
        let mut fields = metadata.schema().fields().clone();
        let mut viewed = Vec::new();
        let mut leaves = BTreeMap::new();
        for &(column, own_leaves) in columns {
            let field = &fields[column];
            let mut paddings = paddings(field).into_iter();
            for &leaf in own_leaves {
                let chunk = group.column(leaf);
                let padding = paddings.next().unwrap_or_default();
                let row_limit = RowLimit::new(chunk, padding, chunks.file_size());
                let mut pages = Pages::new(chunks, chunk, row_limit)?;
                if needs_views(chunk, pages.longest_entry().in_column(field.name())?, batch_rows) {
                    viewed.push(column);
                }
                leaves.insert(leaf, pages);
            }
        }
        if !viewed.is_empty() {
            let mut changed = fields.to_vec();
            viewed.into_iter().for_each(|column| changed[column] = with_views(&fields[column]));
            fields = changed.into();
        }
        let schema = metadata.parquet_schema();
        let mask = ProjectionMask::leaves(schema, leaves.keys().copied());
        // The crate cannot match some old layouts, which no Arrow writer makes, with their types.
        let levels = parquet_to_arrow_field_levels(schema, mask.clone(), Some(&fields))
            .or_else(|_| parquet_to_arrow_field_levels(schema, mask, None))?;
        let group = Group { file: metadata.metadata(), group, leaves: leaves.into() };
        let reader =
            ParquetRecordBatchReader::try_new_with_row_groups(&levels, &group, batch_rows, None)?;
        Ok(Self(reader))
    }

    /// The next batch, which must have `rows` rows.
    pub fn next(&mut self, rows: usize) -> Result<RecordBatch> {
        let batch = self.0.next().transpose().map_err(|error| match error {
            ArrowError::ParquetError(cause) => {
                let cause = cause.trim_start_matches("External: ");
                invalid!("the parquet crate cannot read it: {cause}")
            }
            other => other.into(),
        })?;
        batch
            .filter(|batch| batch.num_rows() == rows)
            .ok_or_else(|| invalid!("a Parquet column has fewer rows than its row group"))
    }
}

/// One row group, which gives away the pages of each leaf.
struct Group<'a> {
    file: &'a ParquetMetaData,
    group: &'a RowGroupMetaData,
    leaves: RefCell<BTreeMap<usize, Pages>>,
}

impl RowGroups for Group<'_> {
    fn num_rows(&self) -> usize {
        self.group.num_rows() as usize
    }

    fn column_chunks(&self, leaf: usize) -> Result<Box<dyn PageIterator>, ParquetError> {
        Ok(Box::new(OneChunk(self.leaves.borrow_mut().remove(&leaf))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::once(self.group))
    }

    fn metadata(&self) -> &ParquetMetaData {
        self.file
    }
}

struct OneChunk(Option<Pages>);

impl Iterator for OneChunk {
    type Item = Result<Box<dyn PageReader>, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(Ok(Box::new(self.0.take()?)))
    }
}

impl PageIterator for OneChunk {}
