//! A Parquet file as batches of bounded size.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, SchemaRef};
use parquet::arrow::arrow_reader::ArrowReaderMetadata;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::basic::{ConvertedType, LogicalType, Type};
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};

use super::chunks::Chunks;
use super::dense_reader::DenseReader;
use super::footer;
use super::general_reader::GeneralReader;
use super::group_reader::GroupReader;
use super::long_strings::max_batch_rows;
use super::sections::level_bits;
use super::sections::value_bytes;
use crate::Result;
use crate::formats::claims::largest_null_bytes;
use crate::formats::ipc::logical_batch;
use crate::formats::{BatchFile, Batches};
use crate::mapping::import::logical_schema;
use crate::store::{Ends, Object, ReadOptions, Source};
use crate::table::{BATCH_BYTES, ZoneStats};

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
    let width = value_bytes(chunk.column_descr()) as i64;
    let text =
        chunk.unencoded_byte_array_data_bytes().or_else(|| repeated_text(chunk)).unwrap_or(0);
    chunk
        .num_values()
        .saturating_mul(width)
        .saturating_add(text)
        .max(chunk.uncompressed_size())
        .max(0) as u64
}

/// The text of a chunk that uses each entry of its dictionary equally often. DuckDB does not
/// measure its text, but it counts the entries.
fn repeated_text(chunk: &ColumnChunkMetaData) -> Option<i64> {
    chunk.dictionary_page_offset().filter(|_| chunk.column_type() == Type::BYTE_ARRAY)?;
    let stats = chunk.statistics()?;
    let entries = i64::try_from(stats.distinct_count_opt()?).ok()?;
    let leaf = chunk.column_descr();
    let code_bits = entries.checked_ilog2()? as usize + 1;
    let bits = code_bits + level_bits(leaf.max_def_level()) + level_bits(leaf.max_rep_level());
    // What the codes and levels do not take is the dictionary.
    let code_bytes = chunk.num_values().saturating_mul(bits as i64) / 8;
    let dictionary_bytes = chunk.uncompressed_size().saturating_sub(code_bytes).max(0);
    let nulls = stats.null_count_opt().unwrap_or(0) as i64;
    Some((dictionary_bytes / entries).saturating_mul(chunk.num_values().saturating_sub(nulls)))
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
        let average = bytes.div_ceil(group.num_rows().max(1) as u64);
        average.max(largest_null_bytes(self.schema.field(column).data_type())) as usize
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

    fn inexact_column(&self) -> Option<String> {
        // INT96 has years that nanoseconds lack, and INTERVAL is read without its months.
        fn is_inexact(node: &parquet::schema::types::Type) -> bool {
            let info = node.get_basic_info();
            // Arrow's types do not say these, so they would be written as plain ones.
            let loses_meaning = match info.logical_type_ref() {
                Some(LogicalType::Time(time)) => time.is_adjusted_to_u_t_c,
                Some(LogicalType::Variant(..) | LogicalType::Geometry(..)) => true,
                Some(LogicalType::Geography(..)) => true,
                _ => false,
            };
            loses_meaning
                || info.converted_type() == ConvertedType::INTERVAL
                || if node.is_group() {
                    node.get_fields().iter().any(|child| is_inexact(child))
                } else {
                    node.get_physical_type() == Type::INT96
                }
        }
        let columns = self.metadata.parquet_schema().root_schema().get_fields();
        columns.iter().find(|column| is_inexact(column)).map(|column| column.name().to_owned())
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
        let group_rows = group.num_rows() as usize;
        if group_rows == 0 {
            return Ok(Box::new(std::iter::empty()));
        }
        let row_bytes = widths.iter().copied().fold(1, usize::saturating_add);
        let mut batch_rows = (BATCH_BYTES / row_bytes).clamp(1, MAX_BATCH_ROWS).min(group_rows);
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

        for &leaf in columns.iter().flat_map(|&column| &self.leaves[column]) {
            batch_rows = batch_rows.min(max_batch_rows(&chunks, group.column(leaf), group_rows)?);
        }

        let mut dense = Vec::new();
        let mut general = Vec::new();
        for ((&column, field), width) in columns.iter().zip(stored.fields()).zip(widths) {
            let leaves = &self.leaves[column][..];
            let reader = DenseReader::new(&chunks, group.column(leaves[0]), field.data_type())?;
            if reader.is_none() {
                general.push((column, leaves));
            }
            dense.push((reader, width));
        }
        let general = GeneralReader::new(&chunks, &self.metadata, group, &general, batch_rows)?;
        let file_size = self.object.size;
        let reader = GroupReader { stored: Arc::clone(&stored), dense, general, file_size };
        let schema = Arc::new(self.schema.project(columns)?);
        let logical = move |(rows, arrays)| {
            let options = RecordBatchOptions::new().with_row_count(Some(rows));
            logical_batch(
                &RecordBatch::try_new_with_options(Arc::clone(&stored), arrays, &options)?,
                &schema,
            )
        };
        let batches = reader.batches(group_rows, batch_rows);
        Ok(Box::new(batches.map(move |batch| logical(batch?))))
    }
}
