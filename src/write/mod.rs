//! Writing a table: to one file, or to a directory of parts. `COPY`, `INSERT` and `convert` all
//! come here.

mod checkpoint;
mod options;
mod part;
mod partitioned;
mod reshape;

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
pub(crate) use checkpoint::{Checkpoint, is_checkpoint, read_rows as read_checkpoint_rows};
use hry_core::encode::Encoding;
pub use options::WriteOptions;
use part::Part;

use crate::error::{Context, ensure};
use crate::mapping::size::batch_bytes;
use crate::store::{DirectoryWrite, Location, Object, SpoolSpace, StagedFile, WriteMode};
use crate::table::{BATCH_BYTES, Saving};
use crate::{Format, Progress, Result};

/// What a write did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// Rows of a table, or tensors of a checkpoint.
    pub rows: u64,
    /// Files written.
    pub files: usize,
    /// Their total size.
    pub bytes: u64,
    /// One entry for each column or tensor that was cast or quantized.
    pub savings: Vec<Saving>,
}

impl Report {
    fn add_file(&mut self, bytes: u64, savings: Vec<Saving>) {
        (self.files, self.bytes) = (self.files + 1, self.bytes + bytes);
        let first = self.files == 1;
        for saving in savings {
            match self
                .savings
                .iter_mut()
                .take_while(|_| !first)
                .find(|known| known.name == saving.name)
            {
                Some(known) => {
                    known.bytes_before += saving.bytes_before;
                    known.bytes_after += saving.bytes_after;
                    known.loss.merge(&saving.loss);
                }
                None => self.savings.push(saving),
            }
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Destination {
    pub location: Location,
    pub format: Format,
    pub is_file: bool,
    pub mode: WriteMode,
    pub options: WriteOptions,
}

/// A write in progress. Dropping it removes what it wrote.
pub(crate) struct Output<'a> {
    destination: &'a Destination,
    sources: &'a [Arc<Object>],
    pub directory: Option<DirectoryWrite>,
    pub space: Arc<SpoolSpace>,
    pub progress: Progress,
    report: Report,
}

/// A name that ends so is meant as a file, although we would take it for a directory.
const FOREIGN_EXTENSIONS: [&str; 16] = [
    "avro",
    "bin",
    "csv",
    "gguf",
    "h5",
    "json",
    "jsonl",
    "ndjson",
    "onnx",
    "orc",
    "pkl",
    "pt",
    "pth",
    "safetensor",
    "tsv",
    "txt",
];

impl Destination {
    /// A known extension, or a pipe, is one file. Anything else is a directory of `default` files.
    pub fn new(location: Location, mut options: WriteOptions, default: Format) -> Result<Self> {
        let named = Format::of_extension(&location).filter(|_| !location.is_directory());
        let check = || {
            ensure!(
                named.zip(options.format).is_none_or(|(named, asked)| named == asked),
                "its extension is not that of the format asked for"
            );
            ensure!(
                options.partition_by.is_empty() || (named.is_none() && !location.is_pipe()),
                "partitions need a directory, not a file"
            );
            let foreign =
                location.extension().filter(|extension| FOREIGN_EXTENSIONS.contains(&&**extension));
            if let Some(extension) = foreign.filter(|_| !location.is_directory()) {
                return Err(crate::error::invalid!(
                    "tensors and tables cannot be converted to .{extension} files; end the name with `/` for a directory"
                ));
            }
            Ok(())
        };
        check().in_file(&location)?;
        let format = named.or(options.format).unwrap_or(if location.is_pipe() {
            Format::Stream
        } else {
            default
        });
        for (column, stored) in std::mem::take(&mut options.narrow_types) {
            let is_held =
                format.is_hurray() || (format == Format::Safetensors && stored.bits() >= 8);
            if is_held && options.encodings.find(&column, stored.is_float(), usize::MAX).is_none() {
                options.encodings.push(glob::Pattern::escape(&column), Encoding::Cast(stored));
            }
        }
        let mode = if options.overwrite { WriteMode::Overwrite } else { WriteMode::Create };
        Ok(Self { is_file: named.is_some() || location.is_pipe(), location, format, mode, options })
    }

    /// Runs `work`, which writes files to the output, and commits them. `sources` are never removed.
    pub fn write(
        &self,
        sources: &[Arc<Object>],
        progress: &Progress,
        work: impl FnOnce(&mut Output) -> Result<u64>,
    ) -> Result<Report> {
        let run = || {
            let space = SpoolSpace::new(
                self.options.temp_dir.clone().unwrap_or_else(|| self.location.scratch_directory()),
            );
            let is_data = |object: &Arc<Object>| {
                Format::of_listed(object).is_ok_and(|format| format == Some(self.format))
            };
            let directory = (!self.is_file)
                .then(|| DirectoryWrite::begin(self.location.clone(), &self.mode, sources, is_data))
                .transpose()?;
            let mut output = Output {
                destination: self,
                sources,
                directory,
                space,
                progress: progress.clone(),
                report: Report::default(),
            };
            output.report.rows = work(&mut output)?;
            progress.check()?;
            output.directory.map_or(Ok(()), DirectoryWrite::commit)?;
            Ok::<_, crate::Error>(output.report)
        };
        run().in_file(&self.location)
    }

    pub fn write_table(
        &self,
        schema: &SchemaRef,
        batches: impl Iterator<Item = Result<RecordBatch>>,
        sources: &[Arc<Object>],
        progress: &Progress,
    ) -> Result<Report> {
        self.write(sources, progress, |output| output.write_table(schema, batches))
    }
}

impl Output<'_> {
    /// Writes the batches as the options say, and gives the number of rows.
    pub fn write_table(
        &mut self,
        schema: &SchemaRef,
        batches: impl Iterator<Item = Result<RecordBatch>>,
    ) -> Result<u64> {
        let (destination, sources, progress) =
            (self.destination, self.sources, self.progress.clone());
        let options = &destination.options;
        let reshape = reshape::Reshape::new(schema, &options.shapes)?;
        options.encodings.check(schema.fields().iter().map(|field| field.name().as_str()))?;
        let (mut rows, schema) = (0, Arc::clone(&reshape.schema));
        // A fault in the data lies in the source, if there is just one.
        let source = if let [source] = sources { &source.location } else { &destination.location };
        let batches = batches.map(|batch| {
            let (batch, before) = (batch?, rows);
            rows += batch.num_rows() as u64;
            progress.advance(batch.num_rows() as u64)?;
            reshape
                .apply(&batch)
                .map_err(|error| error.renumber_row(&|row| before + row))
                .in_file(source)
        });
        match &options.partition_by[..] {
            [] => self.write_parts("", &schema, batches)?,
            keys => partitioned::write(self, &schema, keys, batches)?,
        }
        Ok(rows)
    }

    /// The destination's one file, or the next part in `partition`.
    pub fn stage(&mut self, partition: &str) -> Result<StagedFile> {
        let (Destination { location, format, mode, .. }, scratch, progress) =
            (self.destination, self.space.directory(), self.progress.clone());
        match &mut self.directory {
            // The name is new, and a repeated request must not fail on its own first attempt.
            Some(directory) => StagedFile::create(
                directory.next_part(partition, format.extension())?,
                true,
                scratch,
                progress,
            ),
            None => StagedFile::replacing(
                location.clone(),
                *mode == WriteMode::Overwrite,
                self.sources,
                scratch,
                progress,
            ),
        }
    }

    pub fn publish(&mut self, file: StagedFile, savings: Vec<Saving>) -> Result<()> {
        self.directory.iter().try_for_each(DirectoryWrite::check_wanted)?;
        self.report.add_file(file.publish()?, savings);
        self.directory.iter().try_for_each(DirectoryWrite::check_wanted)
    }

    /// Writes at least one file, and starts another whenever a part of a directory is full.
    fn write_parts(
        &mut self,
        partition: &str,
        schema: &SchemaRef,
        batches: impl Iterator<Item = Result<RecordBatch>>,
    ) -> Result<()> {
        let destination = self.destination;
        let limit = if destination.is_file { u64::MAX } else { destination.options.max_file_size };
        let start = |output: &mut Self| {
            Part::new(
                output.stage(partition)?,
                destination.format,
                schema,
                &destination.options.encodings,
                &output.space,
                &output.progress,
            )
        };
        let finish = |output: &mut Self, part: Part, before: u64| {
            let (file, savings) =
                part.finish().map_err(|error| error.renumber_row(&|row| before + row))?;
            output.publish(file, savings)
        };
        let (mut part, mut bytes, mut rows, mut rows_before) = (start(self)?, 0, 0, 0);
        for batch in batches {
            let batch = batch?;
            let row_bytes = batch_bytes(&batch).div_ceil(batch.num_rows().max(1)).max(1) as u64;
            let mut done = 0;
            while done < batch.num_rows() {
                self.progress.check()?;
                if bytes > 0 && row_bytes > limit.saturating_sub(bytes) {
                    finish(self, part, rows_before)?;
                    (part, bytes, rows_before) = (start(self)?, 0, rows);
                }
                let room = (limit - bytes).min(2 * BATCH_BYTES as u64) / row_bytes;
                let count = (room.max(1) as usize).min(batch.num_rows() - done);
                part.write(&batch.slice(done, count), count * row_bytes as usize)?;
                (done, rows, bytes) =
                    (done + count, rows + count as u64, bytes + count as u64 * row_bytes);
            }
        }
        finish(self, part, rows_before)
    }
}
