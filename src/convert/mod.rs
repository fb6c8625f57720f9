//! Converting, describing and checking files.
//!
//! ```no_run
//! let mut options = hry::convert::ConvertOptions::default();
//! options.write.set("quantize", "emb=int8")?;
//! let report = hry::convert::convert("train.parquet", "s3://bucket/train/", &options)?;
//! println!("{} rows in {} files", report.rows, report.files);
//! # Ok::<(), hry::Error>(())
//! ```

mod indexes;
mod inspect;

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions, RecordBatchReader};
use arrow::datatypes::Schema;
use arrow::error::ArrowError;
pub use indexes::{IndexSummary, indexes};
pub use inspect::{Inspection, Verified, inspect, verify};

use crate::dataset::OpenFiles;
use crate::dataset::{self, catalog};
use crate::error::{Context, ensure};
use crate::formats::Content;
use crate::mapping::import::{logical_array, logical_schema};
use crate::mapping::sections;
use crate::runtime::retry::retrying;
use crate::scan::Scan;
use crate::store::ReadOptions;
use crate::table::Table;
use crate::write::{Checkpoint, Destination, is_checkpoint, read_checkpoint_rows};
pub use crate::write::{
    CompactOptions, Compaction, IndexOptions, Indexing, Report, WriteOptions, compact, drop_index,
    index,
};
use crate::{Format, Progress, Result, Storage};

/// How to convert.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// How the destination is written.
    pub write: WriteOptions,
    /// Copy tensors as they are stored rather than as values.
    pub raw: bool,
    /// The clients for object stores.
    pub storage: Storage,
    /// Shows how far the work is, and cancels it.
    pub progress: Progress,
}

/// Converts a file, directory or glob. The destination appears whole or not at all.
///
/// Tables run the scan and the writer that `COPY` runs. Checkpoints go tensor by tensor.
pub fn convert(source: &str, destination: &str, options: &ConvertOptions) -> Result<Report> {
    options.storage.locate(destination)?;
    retrying(|| convert_once(source, destination, options))
}

fn convert_once(source: &str, destination: &str, options: &ConvertOptions) -> Result<Report> {
    let files = OpenFiles::open(&options.storage, source, &[])?;
    let first = &files.files[0].1;
    let default = if first.format.is_hurray() { Format::Parquet } else { Format::Hurray };
    let destination =
        Destination::new(&options.storage, destination, options.write.clone(), default)?;
    let needs_rows = options.write.append
        || !options.write.shapes.is_empty()
        || !options.write.partition_by.is_empty();
    ensure!(
        !options.raw || (!needs_rows && options.write.encodings.is_empty()),
        "a raw copy cannot append, reshape, partition, cast or quantize"
    );
    let by_tensor = match &first.content {
        _ if needs_rows => false,
        Content::Batches(batches) => {
            is_checkpoint(batches.schema()) && !destination.format.is_tabular()
        }
        Content::Tensors(_) if options.raw || first.format == Format::Safetensors => true,
        Content::Tensors(file) if file.table_manifest().is_none() => {
            !are_tables(&files) || (!destination.format.is_tabular() && !are_parts(&files))
        }
        // A copy of one table keeps how its columns are stored.
        Content::Tensors(_) => {
            files.is_file
                && destination.is_file
                && !destination.format.is_tabular()
                && options.write.encodings.is_empty()
        }
    };
    if by_tensor {
        convert_tensors(&files, &destination, options)
    } else {
        convert_table(source, &files, &destination, &options.progress)
    }
}

/// Writes batches as a table, as [`convert`] would.
pub fn write(
    batches: impl RecordBatchReader,
    destination: &str,
    options: &ConvertOptions,
) -> Result<Report> {
    let destination =
        Destination::new(&options.storage, destination, options.write.clone(), Format::Hurray)?;
    let given = batches.schema();
    let schema = Arc::new(logical_schema(&given)?);
    let logical = |batch: Result<RecordBatch, ArrowError>| {
        let batch = batch?;
        let columns = given
            .fields()
            .iter()
            .zip(batch.columns())
            .map(|(field, array)| logical_array(field, Arc::clone(array)));
        let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        Ok(RecordBatch::try_new_with_options(
            Arc::clone(&schema),
            columns.collect::<Result<_>>()?,
            &rows,
        )?)
    };
    destination.write_table(&schema, batches.map(logical), &[], &options.progress)
}

/// Scalars can be queried as one row, but are no table, and neither is a file without tensors.
fn are_tables(files: &OpenFiles) -> bool {
    let has_rows = |table: Table| {
        !table.schema.fields().is_empty()
            && table.descriptor(0).is_none_or(|descriptor| !descriptor.shape().is_empty())
    };
    files
        .files
        .iter()
        .all(|(_, file)| file.tensors().and_then(|file| Table::new(file, &[])).is_ok_and(has_rows))
}

/// Whether the files are pieces of one table, rather than different tensors of one checkpoint.
fn are_parts(files: &OpenFiles) -> bool {
    let tensors = || files.files.iter().filter_map(|(_, file)| file.tensors().ok());
    let repeated = |name: &str| tensors().skip(1).any(|file| file.position(name).is_ok());
    files.files.iter().any(|(relative, _)| dataset::hive::parse(relative).next().is_some())
        || tensors().next().is_some_and(|first| repeated(first.name(0)))
}

fn convert_table(
    source: &str,
    files: &OpenFiles,
    destination: &Destination,
    progress: &Progress,
) -> Result<Report> {
    let dataset = dataset::rows(source, files, &[], None)?;
    progress.expect(dataset.rows().unwrap_or(0));
    let mut schema = Arc::clone(&dataset.schema);
    // Sections describe whole tensors, so they travel only from one file to one file.
    if let (Content::Tensors(file), true) = (
        &files.files[0].1.content,
        files.is_file
            && destination.is_file
            && destination.format.is_tabular()
            && destination.options.encodings.is_empty(),
    ) {
        schema = with_sections(&schema, &Table::new(file, &[])?).into();
    }
    let batches = Scan::new(dataset.into(), None)?.start(ReadOptions::default())?;
    destination.write_table(&schema, batches.blocking(), &files.objects(), progress)
}

/// A column that we wrote plainly comes back exactly as it came, so only others have their
/// sections in their field. The file's metadata has those of all.
fn with_sections(schema: &Schema, table: &Table) -> Schema {
    let (mut fields, mut columns) = (schema.fields().to_vec(), serde_json::Map::new());
    for (column, own) in table.schema.fields().iter().enumerate() {
        let (Some(descriptor), Ok(index)) = (table.descriptor(column), schema.index_of(own.name()))
        else {
            continue;
        };
        columns.insert(own.name().clone(), sections::to_json(descriptor).into());
        let stored = descriptor.element_type();
        let plain = descriptor.quantization().is_none()
            && stored.value_type().map(|of| of.element_type()) == Some(stored);
        if !plain || table.file.table_manifest().is_none() {
            Arc::make_mut(&mut fields[index])
                .metadata_mut()
                .extend(sections::to_metadata(descriptor));
        }
    }
    let mut metadata = schema.metadata().clone();
    metadata.insert(sections::COLUMNS_KEY.into(), serde_json::Value::Object(columns).to_string());
    Schema::new_with_metadata(fields, metadata)
}

/// One file holds the tensors of all sources; a directory gets one part for each.
fn convert_tensors(
    files: &OpenFiles,
    destination: &Destination,
    options: &ConvertOptions,
) -> Result<Report> {
    destination.write(None, &files.objects(), &options.progress, |output| {
        let groups: Vec<_> =
            files.files.chunks(if destination.is_file { usize::MAX } else { 1 }).collect();
        let (mut count, format) = (0, files.files[0].1.format);
        for group in groups {
            let (staged, mut tensors) = (output.stage("")?, Vec::new());
            for (_, file) in group {
                let (one, name) =
                    (OpenFiles::of_file(Arc::clone(file)), file.object.location.as_str());
                tensors.extend(match format.is_tabular() {
                    true => vec![
                        read_checkpoint_rows(
                            dataset::rows(name, &one, &[], None)?,
                            &output.space,
                            &output.progress,
                        )
                        .in_file(name)?
                        .into(),
                    ],
                    false => catalog::tensor_files(&one)?,
                });
            }
            count += tensors.iter().map(|file| file.len() as u64).sum::<u64>();
            let mut checkpoint = Checkpoint::new(tensors);
            checkpoint.encodings = options.write.encodings.clone();
            (checkpoint.raw, checkpoint.add_statistics) =
                (options.raw, !format.is_hurray() && !format.is_tabular());
            let savings =
                checkpoint.write(&staged, destination.format, &output.space, &output.progress)?;
            output.publish(staged, savings, None)?;
        }
        Ok(count)
    })
}
