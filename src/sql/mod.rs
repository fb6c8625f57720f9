//! SQL over tensor collections, with DataFusion.
//!
//! ```no_run
//! # async fn example() -> datafusion::error::Result<()> {
//! let context = datafusion::prelude::SessionContext::new();
//! hry::sql::register(&context);
//! context.sql("SELECT name, shape FROM hurray_tensors('model.hry')").await?.show().await
//! # }
//! ```

pub(crate) mod catalog;
mod config;
pub(crate) mod dataset;
pub(crate) mod functions;
mod provider;
pub(crate) mod rules;
pub(crate) mod scan;
mod statement;
mod table;
pub(crate) mod write;

use std::sync::Arc;

pub use config::HurrayOptions;
use datafusion::catalog::{DynamicFileCatalog, TableProviderFactory};
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{FunctionRegistry, SessionStateBuilder};
use datafusion::prelude::{SessionConfig, SessionContext};
pub use functions::{scalar_functions, tensor_avg};
use provider::{Factory, TABLE_FUNCTIONS, ViewFunction};
pub use statement::{may_hold_secret, parse, plan};
pub use table::{Batches, Table};

use crate::{Format, Storage};

/// Adds Hurray tables, the tensor functions and `COPY` to a context of your own.
///
/// Object stores that are registered with the context are used for their URLs. Its own Parquet
/// tables and `COPY` to Parquet stay as they are.
pub fn register(context: &SessionContext) {
    let registry = Arc::clone(&context.runtime_env().object_store_registry);
    register_with(
        context,
        &Storage::default().with_resolver(move |url| registry.get_store(url).ok()),
    );
}

/// [`register`], with the clients and settings of `storage`.
pub fn register_with(context: &SessionContext, storage: &Storage) {
    install(context, storage, &[Format::Hurray]);
}

/// A context in which Parquet and Arrow files, too, go through our reader and writer.
pub fn session() -> SessionContext {
    session_with(Arc::default(), &Storage::default())
}

/// [`session`], with a runtime that may limit memory, and the clients and settings of `storage`.
pub fn session_with(runtime: Arc<RuntimeEnv>, storage: &Storage) -> SessionContext {
    let (mut config, mut options) =
        (SessionConfig::new().with_information_schema(true), HurrayOptions::default());
    if let MemoryLimit::Finite(limit) = runtime.memory_pool.memory_limit() {
        // Only merge joins spill. Each sort of each partition holds many batches while it merges,
        // and mapped pages would count as this process's memory.
        let share = limit / config.target_partitions();
        (options.batch_bytes, options.map_files) = (options.batch_bytes.min(share / 256), false);
        let settings = config.options_mut();
        settings.optimizer.prefer_hash_join = false;
        settings.execution.sort_spill_reservation_bytes =
            settings.execution.sort_spill_reservation_bytes.min(share / 16);
    }
    configured_session(config.with_option_extension(options), runtime, storage)
}

pub(crate) fn configured_session(
    config: SessionConfig,
    runtime: Arc<RuntimeEnv>,
    storage: &Storage,
) -> SessionContext {
    // A missing vector must not rank first by `inner_product(…) DESC`.
    let config = config.set_str("datafusion.sql_parser.default_null_ordering", "nulls_last");
    let context = SessionContext::new_with_config_rt(config, runtime);
    install(&context, storage, &[Format::Hurray, Format::Parquet, Format::Arrow]);
    // What we decline, such as CSV, is left to DataFusion.
    context.enable_url_table()
}

/// What `CREATE EXTERNAL TABLE … STORED AS HURRAY` calls, for engines that take it on its own.
pub fn table_factory(storage: &Storage) -> Arc<dyn TableProviderFactory> {
    Arc::new(Factory(storage.clone()))
}

fn install(context: &SessionContext, storage: &Storage, formats: &[Format]) {
    let (state, factory) = (context.state_ref(), Arc::new(Factory(storage.clone())));
    let mut state = state.write();
    let catalogs =
        Arc::new(DynamicFileCatalog::new(Arc::clone(state.catalog_list()), factory.clone()));
    let mut builder = SessionStateBuilder::new_from_existing(state.clone())
        .with_session_id(state.session_id().to_owned())
        .with_catalog_list(catalogs);
    rules::install(&mut builder, storage, formats);
    *state = builder.build();

    let extensions = &mut state.config_mut().options_mut().extensions;
    if extensions.get::<HurrayOptions>().is_none() {
        extensions.insert(HurrayOptions::default());
    }
    for name in ["HURRAY", "HRY"]
        .into_iter()
        .map(String::from)
        .chain(formats.iter().map(|format| format.extension().to_uppercase()))
    {
        state.table_factories_mut().insert(name, factory.clone());
    }
    for (name, view) in TABLE_FUNCTIONS {
        state.register_udtf(name, Arc::new(ViewFunction(storage.clone(), view)));
    }
    // A session's own registries replace what has the same name, and never refuse.
    for name in write::FileType::all() {
        state.register_file_format(Arc::new(name), true).ok();
    }
    scalar_functions().for_each(|function| drop(state.register_udf(function.into())));
    state.register_udaf(tensor_avg().into()).ok();
}

/// Runs blocking work off the runtime's own threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> crate::Result<T> + Send + 'static,
) -> datafusion::common::Result<T> {
    // Behind DataFusion's C interface, the runtime that polls is another library's.
    let Ok(runtime) = tokio::runtime::Handle::try_current() else { return Ok(work()?) };
    Ok(runtime
        .spawn_blocking(work)
        .await
        .map_err(|error| crate::Error::External(error.into()))??)
}
