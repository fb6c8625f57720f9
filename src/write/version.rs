//! One version of a directory's table, opened so that its parts can be written again.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, FieldRef, Schema, SchemaRef};

use super::options::WriteOptions;
use super::output::Output;
use super::settings;
use crate::dataset::{self, Base, Change, Dataset, ListedFile, OpenFiles, Transaction, hive};
use crate::error::{Context, ensure, invalid};
use crate::formats::Content;
use crate::runtime::Budget;
use crate::runtime::retry::retrying;
use crate::scan::Scan;
use crate::store::ReadOptions;
use crate::table::{Scales, Table};
use crate::{Encodings, Error, Format, Result, Storage};

#[derive(Debug)]
pub(crate) struct TableVersion {
    pub(super) base: Arc<Base>,
    files: OpenFiles,
    /// Its fragments are the base's files, in their order.
    pub dataset: Arc<Dataset>,
    /// The columns that every file holds.
    common_columns: HashSet<String>,
    /// How new rows are written.
    pub options: WriteOptions,
}

/// The rows of one file, and what it takes to store them as they were.
pub(super) struct StoredRows {
    pub file: ListedFile,
    pub encodings: Encodings,
    /// The table's columns, and then one for the scales of each column in `scaled_by_row`.
    pub schema: SchemaRef,
    pub scaled_by_row: Vec<usize>,
    /// The columns that the file's path gives a value.
    pub keys: Vec<usize>,
    /// Whether it has a column that some other file lacks.
    pub has_rare_column: bool,
    /// Those of `keys` that the file does not hold itself.
    implied: Vec<usize>,
    scales: Vec<Scales>,
    dataset: Arc<Dataset>,
}

pub(crate) fn needs_directory(file: &str) -> String {
    let directory = file.rsplit_once('.').map_or("data", |(stem, _)| stem);
    let to = file.rsplit_once('.').map_or("hry", |(_, extension)| extension);
    format!(
        "rows can be inserted only into a directory, and changed only there; make one with `hry convert {file} {directory}/ --to {to}`"
    )
}

/// The files' columns, as a declared table sees them, and then those that only it has.
fn with_declared(own: &Schema, declared: &Schema) -> SchemaRef {
    let seen = |field: &FieldRef| {
        declared.fields().find(field.name()).map_or(field, |found| found.1).clone()
    };
    let more = declared.fields().iter().filter(|field| own.index_of(field.name()).is_err());
    let fields: Vec<_> = own.fields().iter().map(seen).chain(more.cloned()).collect();
    Schema::new_with_metadata(fields, own.metadata.clone()).into()
}

impl TableVersion {
    pub fn open(
        storage: &Storage,
        path: &str,
        declared: Option<&Schema>,
        options: &WriteOptions,
    ) -> Result<Self> {
        let open = || {
            let root = storage.locate(path)?;
            ensure!(!root.is_pipe() && root.stat()?.is_none(), "{}", needs_directory(path));
            let base = Base::read(storage, &root)?;
            match base.format()? {
                Some(Format::Hurray | Format::Parquet | Format::Arrow) => {}
                None if declared.is_some() => {}
                None if root.is_directory() => return Err(Error::NoFiles),
                None => return Err(Error::NotFound),
                Some(_) => {
                    ensure!(false, "only the rows of Hurray, Parquet and Arrow files can change")
                }
            }
            let schemas = base.schemas()?;
            let files = OpenFiles::of_listed(storage, &base.listed())?;
            let mut dataset = dataset::rows(path, &files, &[], None)?;
            if let Some(declared) = declared {
                dataset = dataset::rows(
                    path,
                    &files,
                    &[],
                    Some(&with_declared(&dataset.schema, declared)),
                )?;
            }
            let mut options = options.clone();
            settings::follow(&base, &dataset.schema, &mut options)?;
            settings::follow_keys(schemas.values(), &mut options);
            let is_common =
                |name: &&String| schemas.values().all(|file| file.index_of(name).is_ok());
            let names = dataset.schema.fields().iter().map(|field| field.name());
            let common_columns = names.filter(is_common).cloned().collect();
            Ok(Self { common_columns, base: base.into(), files, dataset: dataset.into(), options })
        };
        retrying(open).in_file(path)
    }

    pub(super) fn begin(&self, reads_all: bool) -> Result<Transaction> {
        Transaction::begin(
            Arc::clone(&self.base),
            Change::Edit { reads_all },
            settings::of(&self.options),
        )
    }

    fn table(&self, index: usize) -> Result<Option<Table>> {
        match &self.files.files[index].1.content {
            Content::Tensors(tensors) => Table::new(tensors, &[]).map(Some),
            Content::Batches(_) => Ok(None),
        }
    }

    /// The file numbered `index`. `columns` are the table's, but may allow more NULLs.
    pub(super) fn stored_rows(&self, index: usize, columns: &Schema) -> Result<StoredRows> {
        let file = self.base.files[index].0.clone();
        let open = &self.files.files[index];
        let table = self.table(index)?;
        let own = match (&table, &open.1.content) {
            (Some(table), _) => Arc::clone(&table.schema),
            (None, Content::Batches(batches)) => Arc::clone(batches.schema()),
            (None, _) => Arc::new(Schema::empty()),
        };
        if let Content::Batches(batches) = &open.1.content
            && let Some(column) = batches.inexact_column().filter(|_| !self.base.owns(&file))
        {
            let cause = "its values might not survive being written again, so the file's rows cannot change";
            return Err(invalid!("{cause}")).in_column(&column).in_file(&file.object.location);
        }
        let mut encodings = table.as_ref().map(settings::encodings_of).unwrap_or_default();
        let mut fields = columns.fields().to_vec();
        let mut scaled_by_row = Vec::new();
        let mut all_scales = Vec::new();
        for (column, name) in own.fields().iter().map(|field| field.name()).enumerate() {
            let scales = table.as_ref().map(|table| table.scales(column)).transpose();
            let Some(scales) = scales.in_column(name).in_file(&file.object.location)?.flatten()
            else {
                continue;
            };
            // Scales run along the axes of the tensor as this file has shaped it.
            let position = columns.index_of(name)?;
            Arc::make_mut(&mut fields[position]).set_metadata(own.field(column).metadata().clone());
            encodings.kept_scales.push((name.clone(), scales.kept()));
            if let Some(empty) = scales.of_rows(0..0) {
                fields.push(
                    Field::new(format!("hry.scales.{column}"), empty.data_type().clone(), true)
                        .into(),
                );
                scaled_by_row.push(position);
                all_scales.push(scales);
            }
        }

        let in_path: Vec<_> =
            hive::parse(file.object.location.as_str()).map(|(key, _)| key).collect();
        let keys = (0..columns.fields().len())
            .filter(|&column| in_path.contains(columns.field(column).name()));
        let keys: Vec<_> = keys.collect();
        let implied =
            keys.iter().copied().filter(|&key| own.index_of(columns.field(key).name()).is_err());
        let alone = OpenFiles { files: vec![open.clone()], is_file: true, revision: 0 };
        Ok(StoredRows {
            schema: Schema::new_with_metadata(fields, own.metadata.clone()).into(),
            dataset: dataset::rows(&self.dataset.name, &alone, &[], Some(&self.dataset.schema))?
                .into(),
            has_rare_column: own.fields().iter().any(|it| !self.common_columns.contains(it.name())),
            implied: implied.collect(),
            file,
            encodings,
            scaled_by_row,
            keys,
            scales: all_scales,
        })
    }
}

impl StoredRows {
    /// The values of some of the table's columns.
    pub fn read_columns(
        &self,
        columns: &[usize],
        budget: &Budget,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        Ok(Scan::new(Arc::clone(&self.dataset), Some(columns))?
            .start(ReadOptions { budget: budget.clone(), ..ReadOptions::default() })?
            .blocking())
    }

    /// The rows, in [`Self::schema`].
    pub fn read(
        self,
        budget: &Budget,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let mut start = 0;
        let batches =
            self.read_columns(&Vec::from_iter(0..self.dataset.schema.fields().len()), budget)?;
        Ok(batches.map(move |batch| {
            let batch = batch?;
            let rows = start..start + batch.num_rows();
            start = rows.end;
            let scales = self.scales.iter().filter_map(|scales| scales.of_rows(rows.clone()));
            let columns = batch.columns().iter().cloned().chain(scales).collect();
            Ok(RecordBatch::try_new(Arc::clone(&self.schema), columns)?)
        }))
    }

    /// How to write rows in [`Self::schema`] beside this file.
    pub fn place(&self) -> Result<Place> {
        let all = 0..self.schema.fields().len();
        let columns: Vec<_> = all.filter(|column| !self.implied.contains(column)).collect();
        let path = &self.file.path;
        Ok(Place {
            directory: path[..path.rfind('/').map_or(0, |slash| slash + 1)].to_owned(),
            schema: self.schema.project(&columns)?.into(),
            columns,
        })
    }
}

/// The directory of a rewritten part, and the columns that the part holds.
pub(super) struct Place {
    pub directory: String,
    columns: Vec<usize>,
    schema: SchemaRef,
}

impl Place {
    pub fn write(
        &self,
        output: &mut Output,
        batches: impl Iterator<Item = Result<RecordBatch>>,
    ) -> Result<()> {
        let own_columns = |batch: Result<RecordBatch>| {
            let columns = batch?.project(&self.columns)?.columns().to_vec();
            Ok(RecordBatch::try_new(Arc::clone(&self.schema), columns)?)
        };
        output.write_parts(&self.directory, &self.schema, batches.map(own_columns))
    }
}
