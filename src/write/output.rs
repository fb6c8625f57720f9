//! Writing rows to one file, or to as many parts as they take.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;

use super::file_writer::file_writer;
use super::options::WriteOptions;
use super::partitioned;
use super::reshape::Reshape;
use crate::dataset::NewParts;
use crate::error::Context;
use crate::formats::BatchWriter;
use crate::mapping::size::batch_bytes;
use crate::store::{Location, Object, SpoolSpace, StagedFile};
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

enum Target<'a> {
    /// It never replaces one of `sources`.
    File {
        location: &'a Location,
        overwrite: bool,
        sources: &'a [Arc<Object>],
    },
    Parts(&'a mut NewParts),
}

/// Takes the files of one write.
pub(crate) struct Output<'a> {
    target: Target<'a>,
    pub options: WriteOptions,
    /// Whether a file is written even for no rows, to hold the columns.
    pub needs_file: bool,
    /// The file that a fault in the rows is said to lie in.
    pub(super) blamed: String,
    pub space: Arc<SpoolSpace>,
    pub progress: Progress,
    pub(super) report: Report,
}

/// A file that is being written.
struct OpenPart {
    file: StagedFile,
    writer: Box<dyn BatchWriter>,
    first_row: u64,
    rows: u64,
    bytes: u64,
}

impl<'a> Output<'a> {
    fn new(
        target: Target<'a>,
        location: &Location,
        options: WriteOptions,
        progress: &Progress,
    ) -> Self {
        let scratch = options.temp_dir.clone().unwrap_or_else(|| location.scratch_directory());
        Self {
            needs_file: matches!(target, Target::File { .. }),
            target,
            space: SpoolSpace::new(scratch, &options.budget),
            options,
            blamed: location.to_string(),
            progress: progress.clone(),
            report: Report::default(),
        }
    }

    pub(super) fn to_file(
        location: &'a Location,
        overwrite: bool,
        sources: &'a [Arc<Object>],
        options: WriteOptions,
        progress: &Progress,
    ) -> Self {
        let options = WriteOptions { max_file_size: u64::MAX, ..options };
        Self::new(Target::File { location, overwrite, sources }, location, options, progress)
    }

    pub fn to_parts(parts: &'a mut NewParts, options: WriteOptions, progress: &Progress) -> Self {
        let root = parts.root.clone();
        Self::new(Target::Parts(parts), &root, options, progress)
    }

    pub fn format(&self) -> Format {
        self.options.format.unwrap_or(Format::Hurray)
    }

    #[cfg(feature = "cluster")]
    pub fn parts(&mut self) -> Option<&mut NewParts> {
        if let Target::Parts(parts) = &mut self.target { Some(parts) } else { None }
    }

    /// Writes the batches as the options say, and gives the number of rows.
    pub fn write_table(
        &mut self,
        schema: &SchemaRef,
        batches: impl Iterator<Item = Result<RecordBatch>>,
    ) -> Result<u64> {
        let reshape = Reshape::new(schema, &self.options.shapes)?;
        self.options.encodings.check(schema.fields().iter().map(|field| field.name().as_str()))?;
        let progress = self.progress.clone();
        let blamed = self.blamed.clone();
        let mut rows = 0;
        let batches = batches.map(|batch| {
            let batch = batch?;
            let before = rows;
            rows += batch.num_rows() as u64;
            progress.advance(batch.num_rows() as u64)?;
            reshape
                .apply(&batch)
                .map_err(|error| error.renumber_row(&|row| before + row))
                .in_file(&blamed)
        });
        match &self.options.partition_by.clone()[..] {
            [] => self.write_parts("", &reshape.schema, batches)?,
            keys => {
                let typed = !self.options.untyped_keys;
                let (schema, partitions) =
                    partitioned::split(&reshape.schema, keys, typed, batches, &self.space)?;
                for (directory, rows) in partitions {
                    self.write_parts(&directory, &schema, rows.into_batches(Arc::clone(&schema)))?;
                }
            }
        }
        if self.needs_file && self.report.files == 0 {
            let empty = self.start("", &reshape.schema, 0)?;
            self.finish(empty)?;
        }
        Ok(rows)
    }

    /// The destination's one file, or the next part in `directory`.
    pub fn stage(&mut self, directory: &str) -> Result<StagedFile> {
        let format = self.format();
        let scratch = self.space.directory();
        let progress = self.progress.clone();
        match &mut self.target {
            Target::Parts(parts) => {
                StagedFile::create(parts.next(directory, format)?, true, scratch, progress)
            }
            Target::File { location, overwrite, sources } => {
                StagedFile::replacing((*location).clone(), *overwrite, sources, scratch, progress)
            }
        }
    }

    pub fn publish(
        &mut self,
        file: StagedFile,
        savings: Vec<Saving>,
        rows: Option<u64>,
    ) -> Result<()> {
        self.report.add_file(file.size()?, savings);
        match &mut self.target {
            Target::Parts(parts) => parts.publish(file, rows),
            Target::File { .. } => file.publish().map(drop),
        }
    }

    fn start(&mut self, directory: &str, schema: &SchemaRef, first_row: u64) -> Result<OpenPart> {
        let file = self.stage(directory)?;
        let encodings = &self.options.encodings;
        let writer =
            file_writer(&file, self.format(), schema, encodings, &self.space, &self.progress)?;
        Ok(OpenPart { file, writer, first_row, rows: 0, bytes: 0 })
    }

    fn finish(&mut self, open: OpenPart) -> Result<()> {
        let finished = open.writer.finish(&open.file);
        let savings = finished.map_err(|error| error.renumber_row(&|row| open.first_row + row))?;
        self.publish(open.file, savings, Some(open.rows))
    }

    /// Writes the rows to `directory`, and starts another part whenever one is full.
    pub(super) fn write_parts(
        &mut self,
        directory: &str,
        schema: &SchemaRef,
        batches: impl Iterator<Item = Result<RecordBatch>>,
    ) -> Result<()> {
        let limit = self.options.max_file_size;
        // Starting at once refuses a destination that is taken before a long query has run.
        let mut open = self.needs_file.then(|| self.start(directory, schema, 0)).transpose()?;
        let mut rows = 0;
        for batch in batches {
            let mut batch = batch?;
            let row_bytes = batch_bytes(&batch).div_ceil(batch.num_rows().max(1)).max(1) as u64;
            while batch.num_rows() > 0 {
                self.progress.check()?;
                let is_full = |open: &mut OpenPart| {
                    open.bytes > 0 && row_bytes > limit.saturating_sub(open.bytes)
                };
                if let Some(full) = open.take_if(is_full) {
                    self.finish(full)?;
                }
                let current = match &mut open {
                    Some(current) => current,
                    None => open.insert(self.start(directory, schema, rows)?),
                };
                let room = (limit - current.bytes).min(2 * BATCH_BYTES as u64) / row_bytes;
                let count = (room.max(1) as usize).min(batch.num_rows());
                let written =
                    current.writer.write(&batch.slice(0, count), count * row_bytes as usize);
                written.map_err(|error| error.renumber_row(&|row| current.first_row + row))?;
                current.bytes += count as u64 * row_bytes;
                current.rows += count as u64;
                rows += count as u64;
                batch = batch.slice(count, batch.num_rows() - count);
            }
        }
        open.map_or(Ok(()), |last| self.finish(last))
    }
}
