//! A Parquet file as batches of bounded size.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, SchemaRef};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReaderBuilder};
use parquet::basic::Type;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};

use super::chunks::Chunks;
use super::dense_reader::DenseReader;
use super::footer;
use crate::Result;
use crate::error::{Context, invalid};
use crate::formats::ipc::logical_batch;
use crate::formats::{BatchFile, Batches};
use crate::mapping::import::logical_schema;
use crate::store::{Ends, Object, ReadOptions, Source};
use crate::table::{BATCH_BYTES, ZoneStats, row_bytes};

const MAX_BATCH_ROWS: usize = 1 << 16;

#[derive(Debug)]
pub(crate) struct ParquetFile {
    object: Arc<Object>,
    metadata: ArrowReaderMetadata,
    schema: SchemaRef,
    /// The leaves of each column.
    leaves: Vec<Vec<usize>>,
}

/// About how many bytes a chunk decodes to. Dictionaries and runs make the stored size no guide.
fn decoded_bytes(chunk: &ColumnChunkMetaData) -> u64 {
    let width = match chunk.column_type() {
        Type::BOOLEAN => 1,
        Type::INT32 | Type::FLOAT => 4,
        Type::FIXED_LEN_BYTE_ARRAY => chunk.column_descr().type_length().into(),
        _ => 8,
    };
    let text = chunk.unencoded_byte_array_data_bytes().unwrap_or(0);
    chunk
        .num_values()
        .saturating_mul(width)
        .saturating_add(text)
        .max(chunk.uncompressed_size())
        .max(0) as u64
}

impl ParquetFile {
    pub fn open(source: &Source, ends: Ends) -> Result<Self> {
        let (object, metadata) = (source.object(), footer::read(source, ends)?);
        let stored = metadata.parquet_schema();
        let mut leaves = vec![Vec::new(); stored.root_schema().get_fields().len()];
        (0..stored.num_columns())
            .for_each(|leaf| leaves[stored.get_column_root_idx(leaf)].push(leaf));
        leaves.retain(|leaves| !leaves.is_empty());
        Ok(Self {
            object: Arc::clone(object),
            schema: logical_schema(metadata.schema())?.into(),
            metadata,
            leaves,
        })
    }

    pub fn memory(&self) -> usize {
        self.metadata.metadata().memory_size()
    }

    fn groups(&self) -> &[RowGroupMetaData] {
        self.metadata.metadata().row_groups()
    }

    fn row_bytes_in(&self, group: &RowGroupMetaData, column: usize) -> usize {
        let bytes = self.leaves[column]
            .iter()
            .map(|&leaf| decoded_bytes(group.column(leaf)))
            .fold(0, u64::saturating_add);
        (bytes.div_ceil(group.num_rows().max(1) as u64) as usize)
            .max(row_bytes(self.schema.field(column).data_type()))
    }
}

impl BatchFile for ParquetFile {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn zones(&self) -> Vec<Range<u64>> {
        let ends = self.groups().iter().scan(0u64, |end, group| {
            let start = std::mem::replace(end, end.saturating_add(group.num_rows().max(0) as u64));
            Some(start..*end)
        });
        ends.collect()
    }

    fn knows_rows(&self) -> bool {
        true
    }

    /// Parquet's bounds leave NaN out, so those of floats say nothing safe.
    fn zone_stats(&self, column: usize) -> Option<ZoneStats> {
        let (field, groups) = (self.schema.field(column), self.groups());
        let leaf = self.leaves[column][0];
        let plain = field.data_type().is_integer()
            || field.data_type().is_string()
            || matches!(field.data_type(), DataType::Date32 | DataType::Timestamp(..));
        // Old writers compared strings and unsigned numbers as if they were signed.
        let modern = groups.iter().all(|group| {
            group.column(leaf).statistics().is_none_or(|stats| !stats.is_min_max_deprecated())
        });
        let converter =
            StatisticsConverter::from_column_index(leaf, field, self.metadata.parquet_schema())
                .ok();
        let converter =
            converter.filter(|_| plain && modern)?.with_missing_null_counts_as_zero(false);
        let (min, max) =
            (converter.row_group_mins(groups).ok()?, converter.row_group_maxes(groups).ok()?);
        Some(ZoneStats {
            min,
            max,
            nulls: converter.row_group_null_counts(groups).ok()?,
            exact: false,
        })
    }

    fn row_bytes(&self, column: usize) -> usize {
        self.groups().iter().map(|group| self.row_bytes_in(group, column)).max().unwrap_or(1)
    }

    fn read(&self, zone: usize, columns: &[usize], options: &ReadOptions) -> Result<Batches> {
        let (group, stored) =
            (&self.groups()[zone], Arc::new(self.metadata.schema().project(columns)?));
        let widths: Vec<_> =
            columns.iter().map(|&column| self.row_bytes_in(group, column)).collect();
        let batch_rows = (BATCH_BYTES
            / widths.iter().fold(1, |sum: usize, &width| sum.saturating_add(width)))
        .clamp(1, MAX_BATCH_ROWS);
        let mut left = group.num_rows().max(0) as usize;
        let ranges = columns
            .iter()
            .flat_map(|&column| &self.leaves[column])
            .map(|&leaf| group.column(leaf).byte_range());
        let source =
            Source::open(&self.object, &ReadOptions { map_files: false, ..options.clone() })?;
        let chunks = Chunks::new(
            source,
            ranges.map(|(start, length)| start..start.saturating_add(length)).collect(),
        )?;

        let (mut dense, mut general) = (Vec::new(), Vec::new());
        for (&column, field) in columns.iter().zip(stored.fields()) {
            let reader = DenseReader::new(
                &chunks,
                group.column(self.leaves[column][0]),
                field.data_type(),
                left,
            )?;
            general.extend(self.leaves[column].iter().filter(|_| reader.is_none()));
            dense.push(reader);
        }
        let builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(chunks, self.metadata.clone());
        let mask = ProjectionMask::leaves(self.metadata.parquet_schema(), general);
        let mut general = builder
            .with_projection(mask)
            .with_row_groups(vec![zone])
            .with_batch_size(batch_rows)
            .build()?;
        let schema = Arc::new(self.schema.project(columns)?);
        let mut next = move |rows: usize| {
            let others = general
                .next()
                .transpose()
                .map_err(|error| match error {
                    arrow::error::ArrowError::ParquetError(cause) => {
                        invalid!("the parquet crate cannot read it: {cause}")
                    }
                    other => other.into(),
                })?
                .filter(|batch| batch.num_rows() == rows);
            let others = others
                .ok_or_else(|| invalid!("a Parquet column has fewer rows than its row group"))?;
            let (mut others, mut arrays) = (others.columns().iter().cloned(), Vec::new());
            for ((reader, width), field) in dense.iter_mut().zip(&widths).zip(stored.fields()) {
                let own = reader.as_mut().map(|reader| reader.next(rows, rows * width)).transpose();
                arrays.extend(own.in_column(field.name())?.or_else(|| others.next()));
            }
            let options = RecordBatchOptions::new().with_row_count(Some(rows));
            logical_batch(
                &RecordBatch::try_new_with_options(Arc::clone(&stored), arrays, &options)?,
                &schema,
            )
        };
        Ok(Box::new(std::iter::from_fn(move || {
            let rows = left.min(batch_rows);
            left -= rows;
            (rows > 0).then(|| next(rows))
        })))
    }
}
