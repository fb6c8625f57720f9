//! Where a write goes, and what it does about the data that is there.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use hry_core::encode::Encoding;

use super::indexing;
use super::options::WriteOptions;
use super::output::{Output, Report};
use super::settings;
use super::shared_scales::SharedScales;
use super::version::{TableVersion, needs_directory};
use crate::dataset::{self, Base, Change, ListedFile, Listing, Transaction};
use crate::error::{Context, ensure, invalid};
use crate::store::{Location, Object};
use crate::{Error, Format, Progress, Result, Storage};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteMode {
    Create,
    /// Makes a new table in place of the old one, which must not be the source.
    Overwrite,
    Append,
    /// Replaces the rows of a table, which keeps its settings and may be the source.
    ReplaceRows,
}

#[derive(Clone, Debug)]
pub(crate) struct Destination {
    pub storage: Storage,
    pub location: Location,
    pub format: Format,
    pub is_file: bool,
    pub mode: WriteMode,
    pub options: WriteOptions,
    /// A listing of the directory that an append can start from.
    pub listing: Option<Arc<Listing>>,
    /// The directory's snapshot that the new rows are made from, if they are.
    pub read_revision: Option<u64>,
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

/// Files that an error names before it counts the rest.
const NAMED_FILES: usize = 5;

fn name_files(files: &[&ListedFile]) -> String {
    let names: Vec<_> = files.iter().take(NAMED_FILES).map(|file| file.path.as_str()).collect();
    match files.len() - names.len() {
        0 => names.join(", "),
        rest => format!("{} and {rest} more", names.join(", ")),
    }
}

impl Destination {
    /// A known extension, or a pipe, is one file. Anything else is a directory of `default` files.
    pub fn new(
        storage: &Storage,
        path: &str,
        mut options: WriteOptions,
        default: Format,
    ) -> Result<Self> {
        let location = storage.locate(path)?;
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
            ensure!(!(options.append && options.overwrite), "a write either appends or overwrites");
            ensure!(
                !options.append || (named.is_none() && !location.is_pipe()),
                "{}",
                needs_directory(path)
            );
            let foreign =
                location.extension().filter(|extension| FOREIGN_EXTENSIONS.contains(&&**extension));
            if let Some(extension) = foreign.filter(|_| !location.is_directory()) {
                return Err(invalid!(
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
        let mode = if options.append {
            WriteMode::Append
        } else if options.overwrite {
            WriteMode::Overwrite
        } else {
            WriteMode::Create
        };
        Ok(Self {
            storage: storage.clone(),
            is_file: named.is_some() || location.is_pipe(),
            location,
            format,
            mode,
            options,
            listing: None,
            read_revision: None,
        })
    }

    /// Runs `work`, which writes files to the output and counts their rows, and commits them.
    /// `schema` is that of the rows, if they are a table.
    pub fn write(
        &self,
        schema: Option<&Schema>,
        sources: &[Arc<Object>],
        progress: &Progress,
        work: impl FnOnce(&mut Output) -> Result<u64>,
    ) -> Result<Report> {
        let run = |mut output: Output| {
            // A fault in the data lies in the source, if there is just one.
            if let [source] = sources {
                output.blamed = source.location.to_string();
            }
            let rows = work(&mut output)?;
            progress.check()?;
            Ok::<_, Error>(Report { rows, ..output.report })
        };
        if self.is_file {
            self.check_fits_directory().in_file(&self.location)?;
            let options = WriteOptions { format: Some(self.format), ..self.options.clone() };
            let overwrite = self.mode == WriteMode::Overwrite;
            let output = Output::to_file(&self.location, overwrite, sources, options, progress);
            let report = run(output).in_file(&self.location)?;
            if overwrite && !self.location.is_pipe() {
                indexing::refresh_file(&self.storage, &self.location, progress)
                    .in_file(&self.location)?;
            }
            return Ok(report);
        }
        let commit = || {
            let (mut transaction, options, has_rows) = self.begin(schema, sources)?;
            let mut output = Output::to_parts(&mut transaction.parts, options, progress);
            output.needs_file = !has_rows;
            let report = run(output)?;
            let base = Arc::clone(&transaction.base);
            transaction.commit()?;
            if matches!(self.mode, WriteMode::Overwrite | WriteMode::ReplaceRows) {
                indexing::refresh_directory(&base, progress)?;
            }
            Ok::<_, Error>(report)
        };
        commit().in_file(&self.location)
    }

    pub fn write_table(
        &self,
        schema: &SchemaRef,
        batches: impl Iterator<Item = Result<RecordBatch>>,
        sources: &[Arc<Object>],
        progress: &Progress,
    ) -> Result<Report> {
        self.write(Some(schema), sources, progress, |output| {
            let quantizes = |encoding| matches!(encoding, hry_core::encode::Encoding::Quantize(_));
            if self.read_revision.is_none() || !output.options.encodings.iter().any(quantizes) {
                return output.write_table(schema, batches);
            }
            let old =
                TableVersion::open(&self.storage, self.location.as_str(), None, &self.options)?;
            SharedScales::of(&old)?.write_table(output, schema, batches)
        })
    }

    /// Also gives the options that suit the directory, and whether it has files that stay.
    fn begin(
        &self,
        schema: Option<&Schema>,
        sources: &[Arc<Object>],
    ) -> Result<(Transaction, WriteOptions, bool)> {
        let base = match self.listing.clone() {
            Some(listing) => Base::of_listing(&self.storage, &self.location, listing)?,
            None => Base::read(&self.storage, &self.location)?,
        };
        let mut options = self.options.clone();
        let no_columns = Schema::empty();
        let columns = schema.unwrap_or(&no_columns);
        let change = match self.mode {
            WriteMode::Create => {
                self.check_unused(&base)?;
                Change::Create
            }
            WriteMode::Overwrite => {
                self.check_replaceable(&base, sources)?;
                Change::Replace { read_revision: None }
            }
            WriteMode::ReplaceRows => {
                self.check_replaceable(&base, sources)?;
                settings::follow(&base, columns, &mut options)?;
                options.partition_by.retain(|key| columns.index_of(key).is_ok());
                Change::Replace { read_revision: self.read_revision }
            }
            WriteMode::Append => {
                base.format()?;
                let schemas = base.schemas()?;
                settings::follow(&base, columns, &mut options)?;
                settings::follow_shapes(schemas.values(), columns, &mut options)?;
                settings::follow_keys(schemas.values(), &mut options);
                Change::Append(schemas)
            }
        };
        options.format.get_or_insert(self.format);
        let has_rows = self.mode == WriteMode::Append && !base.files.is_empty();
        let transaction = Transaction::begin(base.into(), change, settings::of(&options))?;
        Ok((transaction, options, has_rows))
    }

    /// A file of another format would make the dataset around it unreadable.
    fn check_fits_directory(&self) -> Result<()> {
        if self.location.is_pipe() || self.location.file_name().starts_with(['.', '_']) {
            return Ok(());
        }
        let Some(settings) = dataset::settings_around(&self.storage, &self.location) else {
            return Ok(());
        };
        ensure!(
            settings.format.parse::<Format>()?.family() == self.format.family(),
            "it would lie in a dataset of .{} files, which could then not be read",
            settings.format
        );
        Ok(())
    }

    fn check_unused(&self, base: &Base) -> Result<()> {
        let is_ours =
            |(file, format): &(ListedFile, Format)| base.owns(file) || *format == self.format;
        if base.files.iter().any(is_ours) {
            return Err(Error::AlreadyExists);
        }
        self.check_replaceable(base, &[])
    }

    /// Only our own parts are replaced, and the files that a table's new rows are made from.
    fn check_replaceable(&self, base: &Base, sources: &[Arc<Object>]) -> Result<()> {
        let mut others = Vec::new();
        for (file, _) in &base.files {
            let is_source = sources.iter().any(|source| source.is_same_file(&file.object));
            ensure!(
                !is_source || !base.owns(file) || self.mode == WriteMode::ReplaceRows,
                "writing there would delete the source {}",
                file.object.location
            );
            let is_rewritten =
                is_source && self.mode == WriteMode::ReplaceRows && base.can_remove(file);
            if !base.owns(file) && !is_rewritten {
                others.push(file);
            }
        }
        ensure!(
            others.is_empty(),
            "it holds data files that are not its own parts, and that would be read with the new ones: {}; remove them, or write elsewhere",
            name_files(&others)
        );
        Ok(())
    }
}
