//! The Arrow PyCapsule interface.

#![expect(unsafe_code, reason = "a capsule holds a raw pointer")]

use arrow::array::{ArrayRef, make_array};
use arrow::datatypes::Schema;
use arrow::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi, to_ffi};
use arrow::ffi_stream::ArrowArrayStreamReader;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::errors::exception;

pub type Capsule<'py> = Bound<'py, PyCapsule>;

pub fn export_schema<'py>(py: Python<'py>, schema: &Schema) -> PyResult<Capsule<'py>> {
    PyCapsule::new_with_value(
        py,
        FFI_ArrowSchema::try_from(schema).map_err(exception)?,
        c"arrow_schema",
    )
}

pub fn import_stream(source: &Bound<PyAny>) -> PyResult<ArrowArrayStreamReader> {
    let capsule: Capsule = source.call_method0("__arrow_c_stream__")?.cast_into()?;
    let pointer = capsule.pointer_checked(Some(c"arrow_array_stream"))?;
    // SAFETY: a capsule of this name holds a stream, and its consumer is to move that out.
    unsafe { ArrowArrayStreamReader::from_raw(pointer.as_ptr().cast()) }.map_err(exception)
}

pub fn import_array(source: &Bound<PyAny>) -> PyResult<ArrayRef> {
    let (schema, array): (Capsule, Capsule) =
        source.call_method0("__arrow_c_array__")?.extract()?;
    let (schema, array) = (
        schema.pointer_checked(Some(c"arrow_schema"))?,
        array.pointer_checked(Some(c"arrow_array"))?,
    );
    // SAFETY: capsules of these names hold an array, which is moved out, and its schema.
    let data = unsafe {
        from_ffi(
            FFI_ArrowArray::from_raw(array.as_ptr().cast()),
            schema.cast::<FFI_ArrowSchema>().as_ref(),
        )
    };
    data.map(make_array).map_err(exception)
}

/// An array for pyarrow to take without a copy.
#[pyclass(frozen, module = "hry._hry")]
pub struct Array(pub ArrayRef);

#[pymethods]
impl Array {
    #[pyo3(signature = (requested_schema = None))]
    fn __arrow_c_array__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<PyAny>>,
    ) -> PyResult<(Capsule<'py>, Capsule<'py>)> {
        // The protocol leaves any cast to the consumer.
        drop(requested_schema);
        let (array, schema) = to_ffi(&self.0.to_data()).map_err(exception)?;
        Ok((
            PyCapsule::new_with_value(py, schema, c"arrow_schema")?,
            PyCapsule::new_with_value(py, array, c"arrow_array")?,
        ))
    }
}
