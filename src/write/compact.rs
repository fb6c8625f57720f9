//! Merging a directory's small parts.

use std::path::PathBuf;

use arrow::datatypes::Fields;
use itertools::Itertools;

use super::indexing;
use super::options::WriteOptions;
use super::output::Output;
use super::sort::sorted;
use super::version::{StoredRows, TableVersion};
use crate::dataset::Transaction;
use crate::error::{Context, ensure, invalid};
use crate::runtime::retry::retrying;
use crate::{Encodings, Progress, Result, Storage};

/// How to compact.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompactOptions {
    /// The most bytes of values in one part.
    pub max_file_size: u64,
    /// Columns to sort each partition's rows by.
    pub sort_by: Vec<String>,
    /// Where to keep what does not fit in memory. By default, in a local directory itself.
    pub temp_dir: Option<PathBuf>,
    /// The clients for object stores.
    pub storage: Storage,
    /// Shows how far the work is, and cancels it.
    pub progress: Progress,
}

impl Default for CompactOptions {
    fn default() -> Self {
        Self {
            max_file_size: WriteOptions::default().max_file_size,
            sort_by: Vec::new(),
            temp_dir: None,
            storage: Storage::default(),
            progress: Progress::default(),
        }
    }
}

/// What a compaction did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Compaction {
    /// Rows that were written again.
    pub rows: u64,
    /// The parts that held them.
    pub files_removed: usize,
    /// The parts that hold them now.
    pub files: usize,
    /// Their total size.
    pub bytes: u64,
    /// Data files that are not the directory's own parts, and so were left as they are.
    pub other_files: usize,
}

/// Merges the small parts of a directory in one commit, and removes what killed writes have left.
///
/// Rows keep their stored bytes, and their order unless they are sorted.
pub fn compact(directory: &str, options: &CompactOptions) -> Result<Compaction> {
    let write = WriteOptions {
        max_file_size: options.max_file_size,
        temp_dir: options.temp_dir.clone(),
        ..WriteOptions::default()
    };
    let attempt = || {
        let table = TableVersion::open(&options.storage, directory, None, &write)?;
        let key = |name: &String| {
            table
                .dataset
                .schema
                .index_of(name)
                .map_err(|_| invalid!("there is no column `{name}` to sort by"))
        };
        let keys = options.sort_by.iter().map(key).collect::<Result<_>>()?;
        Compactor { table, keys, progress: &options.progress }.run()
    };
    retrying(attempt).in_file(directory)
}

/// Neighbouring parts that can become one.
struct Group {
    files: Vec<usize>,
    directory: String,
    encodings: Encodings,
    /// The columns as the parts are written, which includes the shapes of quantized ones.
    fields: Fields,
    rows: u64,
    /// About how many bytes the values take.
    bytes: u64,
}

struct Compactor<'a> {
    table: TableVersion,
    keys: Vec<usize>,
    progress: &'a Progress,
}

impl Compactor<'_> {
    fn run(&self) -> Result<Compaction> {
        let base = &self.table.base;
        let other_files = base.files.iter().filter(|(file, _)| !base.owns(file)).count();
        ensure!(
            self.keys.is_empty() || other_files == 0,
            "it has data files that are not its own parts, which cannot be sorted; convert it to a new directory"
        );
        let mut groups = self.groups()?;
        let limit = self.table.options.max_file_size;
        // The size is an estimate, so only a part that is far too large is split.
        let is_too_large = |group: &Group| group.rows > 1 && group.bytes / 2 > limit;
        groups.retain(|it| {
            it.rows > 0 && (it.files.len() > 1 || is_too_large(it) || !self.keys.is_empty())
        });
        self.progress.expect(groups.iter().map(|group| group.rows).sum());

        let mut transaction = self.table.begin(false)?;
        let mut report = Compaction { other_files, ..Compaction::default() };
        for group in groups {
            let must_split = is_too_large(&group) || !self.keys.is_empty();
            self.merge(
                group,
                if must_split { limit } else { u64::MAX },
                &mut transaction,
                &mut report,
            )?;
        }
        self.progress.check()?;
        transaction.commit()?;
        indexing::refresh_directory(base, self.progress).map(|()| report)
    }

    fn stored_rows(&self, file: usize) -> Result<StoredRows> {
        self.table.stored_rows(file, &self.table.dataset.schema)
    }

    fn groups(&self) -> Result<Vec<Group>> {
        let TableVersion { base, dataset, options, .. } = &self.table;
        let mut groups: Vec<Group> = Vec::new();
        for (index, fragment) in dataset.fragments.iter().enumerate() {
            if !base.owns(&base.files[index].0) {
                continue;
            }
            let stored = self.stored_rows(index)?;
            let directory = stored.place()?.directory;
            let recorded = stored.file.summary.as_ref().map(|summary| summary.rows);
            let rows = fragment.rows().or(recorded).unwrap_or(1);
            let row_bytes: usize =
                (0..dataset.schema.fields().len()).map(|it| fragment.row_bytes(it)).sum();
            let bytes = rows * row_bytes as u64;
            let is_neighbour = |last: &&mut Group| {
                last.directory == directory && last.files.last() == Some(&(index - 1))
            };
            if let Some(last) = groups.last_mut().filter(is_neighbour) {
                let is_alike =
                    last.encodings == stored.encodings && last.fields == *stored.schema.fields();
                ensure!(
                    is_alike || self.keys.is_empty(),
                    "the parts in `{directory}` are quantized or cast in different ways, so their rows cannot mix; sort them with INSERT OVERWRITE"
                );
                if is_alike
                    && (last.bytes + bytes <= options.max_file_size || !self.keys.is_empty())
                {
                    last.files.push(index);
                    last.rows += rows;
                    last.bytes += bytes;
                    continue;
                }
            }
            groups.push(Group {
                files: vec![index],
                directory,
                encodings: stored.encodings,
                fields: stored.schema.fields().clone(),
                rows,
                bytes,
            });
        }
        Ok(groups)
    }

    fn merge(
        &self,
        group: Group,
        max_file_size: u64,
        transaction: &mut Transaction,
        report: &mut Compaction,
    ) -> Result<()> {
        let place = self.stored_rows(group.files[0])?.place()?;
        let options = WriteOptions {
            encodings: group.encodings,
            max_file_size,
            ..self.table.options.clone()
        };
        let mut output = Output::to_parts(&mut transaction.parts, options, self.progress);
        let files = group.files.iter().map(|&file| self.stored_rows(file));
        let batches: Box<dyn Iterator<Item = _>> = if self.keys.is_empty() {
            Box::new(
                files
                    .map(|file| file?.read(&self.table.options.budget))
                    .flatten_ok()
                    .map(Result::flatten),
            )
        } else {
            let row_bytes = (group.bytes / group.rows) as usize;
            Box::new(sorted(
                files.collect::<Result<_>>()?,
                &self.keys,
                row_bytes,
                &output.space,
                self.progress,
            )?)
        };
        let counted = batches.map(|batch| {
            let rows = batch.as_ref().map_or(0, |batch| batch.num_rows() as u64);
            report.rows += rows;
            self.progress.advance(rows).and(batch)
        });
        place.write(&mut output, counted)?;
        report.files += output.report.files;
        report.bytes += output.report.bytes;
        report.files_removed += group.files.len();
        transaction.rewrite(
            group.files.iter().map(|&file| self.table.base.files[file].0.clone()).collect(),
        )
    }
}
