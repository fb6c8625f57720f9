//! Storage, an SQL session and a runtime, and running work on them without the GIL.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::time::Duration;

use datafusion::common::ScalarValue;
use datafusion::prelude::SessionContext;
use hry::convert::{CompactOptions, ConvertOptions, Report};
use hry::{Progress, Storage};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tokio::runtime::{Builder, Runtime};

use crate::capsules::{import_array, import_stream};
use crate::errors::exception;
use crate::query::Query;
use crate::table::Table;

/// How often waiting stops to let Python see Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Shared {
    pub storage: Storage,
    pub runtime: Runtime,
    context: OnceLock<SessionContext>,
}

impl Shared {
    pub fn context(&self) -> &SessionContext {
        self.context.get_or_init(|| hry::sql::session_with(Default::default(), &self.storage))
    }

    /// Waits for `work` without the GIL, unless a signal handler raises first.
    pub fn wait<T: Send>(
        &self,
        py: Python,
        work: &mut (impl Future<Output = T> + Send + Unpin),
    ) -> PyResult<T> {
        loop {
            match py.detach(|| {
                self.runtime
                    .block_on(async { tokio::time::timeout(SIGNAL_INTERVAL, &mut *work).await })
            }) {
                Ok(outcome) => return Ok(outcome),
                Err(_) => py.check_signals()?,
            }
        }
    }

    /// Runs a task, which is dropped at Ctrl-C.
    pub fn run<T: Send + 'static>(
        &self,
        py: Python,
        work: impl Future<Output = hry::Result<T>> + Send + 'static,
    ) -> PyResult<T> {
        let mut task = self.runtime.spawn(work);
        self.wait(py, &mut task)
            .inspect_err(|_| task.abort())?
            .map_err(panicked)?
            .map_err(exception)
    }

    /// Runs a read on another thread, which is abandoned at Ctrl-C.
    pub fn read<T: Send + 'static>(
        &self,
        py: Python,
        work: impl FnOnce() -> hry::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        self.wait(py, &mut self.runtime.spawn_blocking(work))?.map_err(panicked)?.map_err(exception)
    }

    /// Runs a write on another thread. At Ctrl-C it is cancelled, and given time to clean up.
    fn run_cancellable<T: Send + 'static>(
        &self,
        py: Python,
        progress: Progress,
        work: impl FnOnce() -> hry::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let mut task = self.runtime.spawn_blocking(work);
        let outcome = self.wait(py, &mut task).inspect_err(|_| {
            progress.cancel();
            self.wait(py, &mut task).ok();
        });
        outcome?.map_err(panicked)?.map_err(exception)
    }

    fn write<'py>(
        &self,
        py: Python<'py>,
        progress: Progress,
        work: impl FnOnce() -> hry::Result<Report> + Send + 'static,
    ) -> PyResult<Bound<'py, PyDict>> {
        let report = self.run_cancellable(py, progress, work)?;
        let fields = PyDict::new(py);
        let errors: HashMap<_, _> =
            report.savings.iter().map(|saving| (&saving.name, saving.loss.max())).collect();
        fields.set_item("rows", report.rows)?;
        fields.set_item("files", report.files)?;
        fields.set_item("bytes", report.bytes)?;
        fields.set_item("max_errors", errors)?;
        Ok(fields)
    }
}

fn panicked(error: tokio::task::JoinError) -> PyErr {
    pyo3::exceptions::PyRuntimeError::new_err(error.to_string())
}

/// What `convert` and `write` share. `settings` are spelled as on the command line.
#[derive(FromPyObject)]
struct Destination {
    path: String,
    format: Option<String>,
    partition_by: Vec<String>,
    settings: Vec<(String, String)>,
}

/// It is never dropped, since a forked process would then close its parent's connections.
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
        let runtime = Builder::new_multi_thread()
            .thread_stack_size(hry::sql::STACK_BYTES)
            .enable_all()
            .build()?;
        Ok(Self(Box::leak(Box::new(Shared { storage, runtime, context: OnceLock::new() }))))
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
