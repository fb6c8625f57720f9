//! Writing Parquet, with several row groups being encoded while an earlier one goes to disk.

use std::collections::{HashMap, VecDeque};
use std::io::Write;
use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, AsArray, RecordBatch, make_array};
use arrow::datatypes::{DataType, Schema, SchemaRef, TimeUnit};
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::{Compression, Type};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::SchemaDescriptor;

use super::page_writer::{self, Chunk};
use crate::Result;
use crate::error::{Context, ensure};
use crate::formats::{BatchWriter, dictionary};
use crate::mapping::tensor_type::{contains_type, map_children, retyped};
use crate::mapping::values::cast;
use crate::mapping::{sections, stored};
use crate::runtime::pipeline::Pipeline;
use crate::runtime::workers::cores;
use crate::store::{StagedFile, StagedWriter};
use crate::table::Saving;

const ROW_GROUP_BYTES: usize = 15 << 20;
const ROW_GROUP_ROWS: usize = 1 << 20;
/// Each holds its rows and its encoded pages in memory.
const MAX_GROUPS_IN_FLIGHT: usize = 3;

enum Encoded {
    General(Box<ArrowColumnChunk>),
    Own(Box<Chunk>),
}

struct Encoder {
    schema: SchemaRef,
    leaves: SchemaDescriptor,
    factory: ArrowRowGroupWriterFactory,
}

pub(crate) struct ParquetWriter {
    file: SerializedFileWriter<StagedWriter>,
    encoder: Arc<Encoder>,
    open: Vec<RecordBatch>,
    open_bytes: usize,
    /// The entries that the open row group uses of each dictionary with narrow keys.
    categories: HashMap<usize, Option<ArrayRef>>,
    in_flight: VecDeque<Pipeline<Vec<Encoded>>>,
}

/// Parquet has no seconds and no 64-bit dates, and other readers would see plain integers.
fn storable(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Timestamp(TimeUnit::Second, zone) => {
            DataType::Timestamp(TimeUnit::Millisecond, zone.clone())
        }
        DataType::Time32(TimeUnit::Second) => DataType::Time32(TimeUnit::Millisecond),
        DataType::Date64 => DataType::Date32,
        // Arrow's reader takes dictionaries of few types, and Parquet keeps the values anyway.
        DataType::Dictionary(keys, values) => match storable(values) {
            DataType::Utf8View => DataType::Dictionary(keys.clone(), DataType::Utf8.into()),
            DataType::BinaryView => DataType::Dictionary(keys.clone(), DataType::Binary.into()),
            plain @ (DataType::Boolean | DataType::Float16 | DataType::Null) => plain,
            plain if plain.is_nested() || plain.is_decimal() => plain,
            values => DataType::Dictionary(keys.clone(), values.into()),
        },
        nested => map_children(nested, |child| retyped(child, storable(child.data_type()))),
    }
}

/// The dictionaries in `data`, at any depth.
fn dictionaries(data: &ArrayData) -> Vec<ArrayRef> {
    match data.data_type() {
        DataType::Dictionary(..) => vec![make_array(data.clone())],
        _ => data.child_data().iter().flat_map(dictionaries).collect(),
    }
}

impl ParquetWriter {
    pub fn new(out: StagedWriter, schema: &Schema) -> Result<Self> {
        ensure!(!schema.fields().is_empty(), "Parquet cannot hold a table without columns");
        for field in schema.fields() {
            let is_foreign =
                |it: &DataType| matches!(it, DataType::Union(..) | DataType::FixedSizeBinary(0));
            ensure!(
                !contains_type(field.data_type(), &is_foreign),
                "column `{}`: Parquet cannot hold {}",
                field.name(),
                field.data_type()
            );
        }
        let fields: Vec<_> = schema
            .fields()
            .iter()
            .map(|field| retyped(field, storable(field.data_type())))
            .collect();
        let mut metadata = schema.metadata().clone();
        let entries =
            metadata.iter().map(|(key, value)| KeyValue::new(key.clone(), value.clone())).collect();
        metadata.remove(sections::COLUMNS_KEY);
        let schema = Arc::new(Schema::new_with_metadata(fields, metadata));
        let leaves = ArrowSchemaConverter::new().convert(&schema)?;
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_key_value_metadata(Some(entries))
            // Our own chunks have no page index, and readers expect one for all or for none.
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true);
        for leaf in leaves
            .columns()
            .iter()
            .filter(|leaf| matches!(leaf.physical_type(), Type::FLOAT | Type::DOUBLE))
        {
            properties = properties.set_column_dictionary_enabled(leaf.path().clone(), false);
        }
        let (file, factory) =
            ArrowWriter::try_new(out, Arc::clone(&schema), Some(properties.build()))?
                .into_serialized_writer()?;
        Ok(Self {
            file,
            encoder: Arc::new(Encoder { schema, leaves, factory }),
            open: Vec::new(),
            open_bytes: 0,
            categories: HashMap::new(),
            in_flight: VecDeque::new(),
        })
    }

    /// Says whether the open row group's dictionaries, with this batch, still fit their keys.
    fn admit_categories(&mut self, batch: &RecordBatch) -> Result<bool> {
        let mut fits = true;
        let all = batch.columns().iter().flat_map(|array| dictionaries(&array.to_data()));
        for (column, array) in Vec::from_iter(all).iter().enumerate() {
            let DataType::Dictionary(keys, _) = array.data_type() else { continue };
            let Some(width @ ..=2) = keys.primitive_width() else { continue };
            let wide = cast(
                array,
                &DataType::Dictionary(
                    DataType::UInt32.into(),
                    array.as_any_dictionary().values().data_type().clone().into(),
                ),
            )?;
            let entries = dictionary::extend(self.categories.entry(column).or_default(), &wide)?;
            fits &= entries.as_any_dictionary().values().len()
                < 1 << (8 * width - usize::from(keys.is_signed_integer()));
        }
        Ok(fits)
    }

    fn start_group(&mut self) -> Result<()> {
        let (encoder, batches) = (Arc::clone(&self.encoder), std::mem::take(&mut self.open));
        self.open_bytes = 0;
        self.categories.clear();
        if batches.iter().any(|batch| batch.num_rows() > 0) {
            self.in_flight.push_back(Pipeline::start(move || encoder.encode(&batches))?);
        }
        Ok(())
    }

    fn drain(&mut self, keep: usize) -> Result<()> {
        while self.in_flight.len() > keep
            && let Some(group) = self.in_flight.pop_front()
        {
            let chunks = group.wait()?;
            let mut group = self.file.next_row_group()?;
            for chunk in chunks {
                match chunk {
                    Encoded::General(chunk) => chunk.append_to_row_group(&mut group)?,
                    Encoded::Own(chunk) => group.append_column(&chunk.0, chunk.1)?,
                }
            }
            group.close()?;
        }
        Ok(())
    }
}

impl BatchWriter for ParquetWriter {
    fn write(&mut self, batch: &RecordBatch, bytes: usize) -> Result<()> {
        if !self.admit_categories(batch)? {
            self.start_group()?;
            self.admit_categories(batch)?;
        }
        self.open.push(batch.clone());
        self.open_bytes += bytes;
        if self.open_bytes >= ROW_GROUP_BYTES
            || self.open.iter().map(RecordBatch::num_rows).sum::<usize>() >= ROW_GROUP_ROWS
        {
            self.start_group()?;
        }
        self.drain(cores().min(MAX_GROUPS_IN_FLIGHT))
    }

    fn finish(mut self: Box<Self>, _: &StagedFile) -> Result<Vec<Saving>> {
        self.start_group()?;
        self.drain(0)?;
        self.file.finish()?;
        self.file.inner_mut().flush()?;
        Ok(Vec::new())
    }
}

impl Encoder {
    fn encode(&self, batches: &[RecordBatch]) -> Result<Vec<Encoded>> {
        let mut writers = self
            .factory
            .create_column_writers(0)?
            .into_iter()
            .zip(self.leaves.columns())
            .enumerate()
            .peekable();
        let mut chunks = Vec::new();
        for (column, field) in self.schema.fields().iter().enumerate() {
            let own = std::iter::from_fn(|| {
                writers.next_if(|(leaf, _)| self.leaves.get_column_root_idx(*leaf) == column)
            });
            let mut own: Vec<_> = own.map(|(_, writer)| writer).collect();
            let encode = || -> Result<()> {
                let arrays =
                    batches.iter().map(|batch| cast(batch.column(column), field.data_type()));
                let arrays: Vec<ArrayRef> = arrays.collect::<Result<_>>()?;
                let last = match own.last() {
                    Some((_, leaf)) if *field.data_type() == stored::data_type() => {
                        Some(page_writer::stored_buffers(leaf, &arrays)?)
                    }
                    Some((_, leaf)) if field.data_type().is_nested() => {
                        page_writer::dense(leaf, &arrays)?
                    }
                    Some((_, leaf)) => page_writer::categories(
                        leaf,
                        &arrays,
                        field.dict_is_ordered() == Some(true),
                    )?,
                    None => None,
                };
                own.truncate(own.len() - usize::from(last.is_some()));
                for array in arrays.iter().take(if own.is_empty() { 0 } else { usize::MAX }) {
                    own.iter_mut()
                        .zip(compute_leaves(field, array)?)
                        .try_for_each(|((writer, _), leaf)| writer.write(&leaf))?;
                }
                for (writer, _) in own {
                    chunks.push(Encoded::General(writer.close()?.into()));
                }
                chunks.extend(last.map(|chunk| Encoded::Own(chunk.into())));
                Ok(())
            };
            encode().in_column(field.name())?;
        }
        Ok(chunks)
    }
}
