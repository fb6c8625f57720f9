//! Tables and functions for datafusion-python, through DataFusion's C interface.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion_ffi::proto::logical_extension_codec::FFI_LogicalExtensionCodec;
use datafusion_ffi::table_provider::FFI_TableProvider;
use datafusion_ffi::table_provider_factory::FFI_TableProviderFactory;
use datafusion_ffi::udaf::FFI_AggregateUDF;
use datafusion_ffi::udf::FFI_ScalarUDF;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::capsules::Capsule;
use crate::shared::Shared;

/// The codec of a session, by which its filters reach us. A session may be that capsule itself.
#[expect(unsafe_code, reason = "a capsule holds a raw pointer")]
fn codec(session: &Bound<PyAny>) -> PyResult<FFI_LogicalExtensionCodec> {
    let capsule: Capsule = match session.getattr_opt("__datafusion_logical_extension_codec__")? {
        Some(method) => method.call0()?.cast_into()?,
        None => session.clone().cast_into()?,
    };
    let pointer = capsule.pointer_checked(Some(c"datafusion_logical_extension_codec"))?;
    // SAFETY: a capsule of this name holds a codec, which is cloned while the capsule lives.
    Ok(unsafe { pointer.cast::<FFI_LogicalExtensionCodec>().as_ref() }.clone())
}

pub fn table<'py>(
    provider: Arc<dyn TableProvider>,
    shared: &Shared,
    session: &Bound<'py, PyAny>,
) -> PyResult<Capsule<'py>> {
    let provider = FFI_TableProvider::new_with_ffi_codec(
        provider,
        true,
        Some(shared.runtime.handle().clone()),
        codec(session)?,
    );
    PyCapsule::new_with_value(session.py(), provider, c"datafusion_table_provider")
}

/// `CREATE EXTERNAL TABLE … STORED AS HURRAY`.
#[pyclass(frozen, module = "hry._hry")]
pub struct TableFactory(pub &'static Shared);

#[pymethods]
impl TableFactory {
    fn __datafusion_table_provider_factory__<'py>(
        &self,
        session: Bound<'py, PyAny>,
    ) -> PyResult<Capsule<'py>> {
        let (factory, runtime) =
            (hry::sql::table_factory(&self.0.storage), self.0.runtime.handle().clone());
        let factory =
            FFI_TableProviderFactory::new_with_ffi_codec(factory, Some(runtime), codec(&session)?);
        PyCapsule::new_with_value(session.py(), factory, c"datafusion_table_provider_factory")
    }
}

#[pyfunction]
pub fn scalar_functions(py: Python) -> PyResult<Vec<Capsule>> {
    let export = |function| {
        PyCapsule::new_with_value(
            py,
            FFI_ScalarUDF::from(Arc::new(function)),
            c"datafusion_scalar_udf",
        )
    };
    hry::sql::scalar_functions().map(export).collect()
}

#[pyfunction]
pub fn tensor_avg(py: Python) -> PyResult<Capsule> {
    PyCapsule::new_with_value(
        py,
        FFI_AggregateUDF::from(Arc::new(hry::sql::tensor_avg())),
        c"datafusion_aggregate_udf",
    )
}
