//! The native half of the Python package: the library's calls, with Arrow data in capsules.

mod capsules;
mod engine;
mod errors;
mod providers;
mod query;
mod shared;
mod stream;
mod table;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pyo3::pymodule]
mod _hry {
    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "Python's name for it")]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    use super::{
        capsules::Array,
        engine::Engine,
        errors::{ConflictError, Error},
        providers::{TableFactory, scalar_functions, tensor_avg},
        query::Query,
        stream::Stream,
        table::Table,
    };
}
