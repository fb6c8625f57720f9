//! The calls that the package makes.

use std::collections::HashMap;

use datafusion::common::ScalarValue;
use hry::Storage;
use hry::convert::{CompactOptions, ConvertOptions, IndexOptions};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::capsules::{import_array, import_stream};
use crate::errors::exception;
use crate::providers::TableFactory;
use crate::query::Query;
use crate::shared::Shared;
use crate::table::Table;

/// What `convert` and `write` share. `settings` are spelled as on the command line.
#[derive(FromPyObject)]
struct Destination {
    path: String,
    format: Option<String>,
    partition_by: Vec<String>,
    settings: Vec<(String, String)>,
}

#[pyclass(frozen, module = "hry._hry")]
pub struct Engine(pub &'static Shared);

impl Engine {
    fn options(&self, destination: &Destination) -> PyResult<ConvertOptions> {
        let mut options = ConvertOptions::default();
        options.storage = self.0.storage.clone();
        options.write.format =
            destination.format.as_deref().map(str::parse).transpose().map_err(exception)?;
        options.write.partition_by.clone_from(&destination.partition_by);
        destination
            .settings
            .iter()
            .try_for_each(|(name, text)| options.write.set(name, text))
            .map_err(exception)?;
        Ok(options)
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(storage_options: HashMap<String, String>) -> PyResult<Self> {
        let storage = storage_options
            .into_iter()
            .fold(Storage::default(), |storage, (key, value)| storage.with_option(key, value));
        Shared::new(storage).map(Self)
    }

    fn table_factory(&self) -> TableFactory {
        TableFactory(self.0)
    }

    fn open(&self, py: Python, path: String, names: Vec<String>) -> PyResult<Table> {
        let shared = self.0;
        Ok(Table {
            table: shared
                .read(py, move || hry::sql::Table::open(&path, &names, &shared.storage))?,
            shared,
        })
    }

    fn catalog(&self, py: Python, path: String) -> PyResult<Table> {
        let shared = self.0;
        Ok(Table {
            table: shared.read(py, move || hry::sql::Table::catalog(&path, &shared.storage))?,
            shared,
        })
    }

    /// Each parameter is an array of its one value.
    fn sql(
        &self,
        py: Python,
        text: &str,
        parameters: HashMap<String, Bound<PyAny>>,
    ) -> PyResult<Query> {
        let value = |(name, array)| {
            Ok((name, ScalarValue::try_from_array(&import_array(&array)?, 0).map_err(exception)?))
        };
        Query::new(py, self.0, text, parameters.into_iter().map(value).collect::<PyResult<_>>()?)
    }

    fn convert<'py>(
        &self,
        py: Python<'py>,
        source: String,
        destination: Destination,
        raw: bool,
    ) -> PyResult<Bound<'py, PyDict>> {
        let mut options = self.options(&destination)?;
        options.raw = raw;
        self.0.write(py, options.progress.clone(), move || {
            hry::convert::convert(&source, &destination.path, &options)
        })
    }

    /// Gives the rows, the files that were removed, the files that were written, and their bytes.
    fn compact(
        &self,
        py: Python,
        destination: Destination,
        sort_by: Vec<String>,
    ) -> PyResult<(u64, usize, usize, u64)> {
        let given = self.options(&destination)?;
        let mut options = CompactOptions::default();
        options.storage = given.storage;
        options.max_file_size = given.write.max_file_size;
        options.temp_dir = given.write.temp_dir;
        options.sort_by = sort_by;
        let progress = options.progress.clone();
        let work = move || hry::convert::compact(&destination.path, &options);
        let done = self.0.run_cancellable(py, progress, work)?;
        Ok((done.rows, done.files_removed, done.files, done.bytes))
    }

    /// Gives the rows that were added, all rows and the bytes of the index.
    fn index(
        &self,
        py: Python,
        path: String,
        column: String,
        metric: Option<&str>,
        drop: bool,
    ) -> PyResult<(u64, u64, u64)> {
        let mut options = IndexOptions::default();
        options.storage = self.0.storage.clone();
        options.metric = metric.map(str::parse).transpose().map_err(exception)?;
        self.0.run_cancellable(py, options.progress.clone(), move || {
            if drop {
                return hry::convert::drop_index(&path, &column, &options).map(|_| (0, 0, 0));
            }
            let done = hry::convert::index(&path, &column, &options)?;
            Ok((done.rows_added, done.rows, done.bytes))
        })
    }

    /// `stored_as` gives the types of columns that had to be widened to become Arrow.
    fn write<'py>(
        &self,
        py: Python<'py>,
        data: Bound<PyAny>,
        destination: Destination,
        stored_as: HashMap<String, String>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let (mut options, batches) = (self.options(&destination)?, import_stream(&data)?);
        for (column, name) in stored_as {
            options.write.narrow_types.push((column, name.parse().map_err(exception)?));
        }
        self.0.write(py, options.progress.clone(), move || {
            hry::convert::write(batches, &destination.path, &options)
        })
    }
}
