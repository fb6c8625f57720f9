//! Batches for a consumer to pull through the Arrow C stream interface.

use std::sync::Mutex;
use std::thread::ThreadId;

use arrow::array::{RecordBatch, RecordBatchReader};
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use arrow::ffi_stream::FFI_ArrowArrayStream;
use futures::StreamExt;
use hry::sql::Batches;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::capsules::Capsule;
use crate::errors::Error;
use crate::shared::Shared;

struct Reader {
    schema: SchemaRef,
    batches: Batches,
    shared: &'static Shared,
    /// Only this thread may take the GIL: its holder could be waiting for any other.
    owner: ThreadId,
}

impl Iterator for Reader {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut next = self.batches.next();
        let outcome = match std::thread::current().id() == self.owner {
            true => Python::attach(|py| {
                let outcome = py.check_signals().and_then(|()| self.shared.wait(py, &mut next));
                outcome.unwrap_or_else(|_| {
                    interrupt_again();
                    Some(Err(hry::Error::Cancelled))
                })
            }),
            false => self.shared.runtime.block_on(next),
        };
        // The C interface cannot carry a message with a zero in it.
        Some(outcome?.map_err(|error| {
            ArrowError::InvalidArgumentError(error.to_string().replace('\0', "\\0"))
        }))
    }
}

/// An exception cannot cross the C interface, so Python is made to raise it again afterwards.
#[expect(unsafe_code, reason = "PyO3 has no safe wrapper for this")]
fn interrupt_again() {
    // SAFETY: it only sets a flag, and may be called from any thread.
    unsafe { pyo3::ffi::PyErr_SetInterrupt() }
}

impl RecordBatchReader for Reader {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}

/// Batches that can be read once.
#[pyclass(frozen, module = "hry._hry")]
pub struct Stream(Mutex<Option<Reader>>);

impl Stream {
    pub fn new(shared: &'static Shared, schema: SchemaRef, batches: Batches) -> Self {
        Self(
            Some(Reader {
                schema,
                batches: batches.fuse().boxed(),
                shared,
                owner: std::thread::current().id(),
            })
            .into(),
        )
    }
}

#[pymethods]
impl Stream {
    #[pyo3(signature = (requested_schema = None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<PyAny>>,
    ) -> PyResult<Capsule<'py>> {
        // The protocol leaves any cast to the consumer.
        drop(requested_schema);
        let reader = self
            .0
            .lock()
            .ok()
            .and_then(|mut reader| reader.take())
            .ok_or_else(|| Error::new_err("the stream was read already"))?;
        PyCapsule::new_with_value(
            py,
            FFI_ArrowArrayStream::new(Box::new(reader)),
            c"arrow_array_stream",
        )
    }
}
