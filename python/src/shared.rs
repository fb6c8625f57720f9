//! Storage, an SQL session and a runtime, and running work on them without the GIL.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::time::Duration;

use datafusion::prelude::SessionContext;
use hry::convert::Report;
use hry::{Progress, Storage};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tokio::runtime::{Builder, Runtime};

use crate::errors::exception;

/// How often waiting stops to let Python see Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Shared {
    pub storage: Storage,
    pub runtime: Runtime,
    context: OnceLock<SessionContext>,
}

impl Shared {
    /// It is never dropped, since a forked process would then close its parent's connections.
    pub fn new(storage: Storage) -> PyResult<&'static Self> {
        let mut builder = Builder::new_multi_thread();
        let runtime = builder.thread_stack_size(hry::sql::STACK_BYTES).enable_all().build()?;
        Ok(Box::leak(Box::new(Self { storage, runtime, context: OnceLock::new() })))
    }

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
    pub fn run_cancellable<T: Send + 'static>(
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

    pub fn write<'py>(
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
