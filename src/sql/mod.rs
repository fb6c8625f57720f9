//! SQL over tensor collections, with DataFusion.
//!
//! ```no_run
//! # async fn example() -> datafusion::error::Result<()> {
//! let context = datafusion::prelude::SessionContext::new();
//! hry::sql::register(&context);
//! context.sql("SELECT name, shape FROM hurray_tensors('model.hry')").await?.show().await
//! # }
//! ```

mod config;
pub(crate) mod exec;
pub(crate) mod nearest;
mod provider;
pub(crate) mod rules;
mod sample;
mod search;
mod statement;
mod table;

use std::sync::Arc;

pub use config::{HurrayOptions, Recall};
use datafusion::catalog::{DynamicFileCatalog, TableProviderFactory};
use datafusion::datasource::dynamic_file::DynamicListTableFactory;
use datafusion::execution::memory_pool::{FairSpillPool, MemoryLimit};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{FunctionRegistry, SessionStateBuilder};
use datafusion::prelude::{SessionConfig, SessionContext};
use provider::{Factory, TABLE_FUNCTIONS, TextFactory, ViewFunction};
pub use search::SearchOptions;
pub use statement::{STACK_BYTES, may_hold_secret, parse, plan};
pub use table::{Batches, Table};

use crate::expr::functions;
pub use crate::expr::functions::{scalar_functions, tensor_avg};
pub use crate::runtime::retry::with_retries;
use crate::{Format, Storage};

/// The time zone of a session in which none is set.
const DEFAULT_ZONE: &str = "UTC";
/// The rest is left to what no pool counts, such as batches on their way, and to other programs.
const DEFAULT_MEMORY_PERCENT: u64 = 70;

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

/// [`session`], with a runtime and the clients and settings of `storage`.
///
/// A runtime without a memory limit is given one: most of the machine's or container's memory.
pub fn session_with(mut runtime: Arc<RuntimeEnv>, storage: &Storage) -> SessionContext {
    let mut config = SessionConfig::new().with_information_schema(true);
    let mut options = HurrayOptions::default();
    let limit = if let MemoryLimit::Finite(limit) = runtime.memory_pool.memory_limit() {
        // Only merge joins spill, and mapped pages would count as this process's memory.
        config.options_mut().optimizer.prefer_hash_join = false;
        options.map_files = false;
        limit
    } else {
        let limit = (total_memory() / 100 * DEFAULT_MEMORY_PERCENT) as usize;
        Arc::make_mut(&mut runtime).memory_pool = Arc::new(FairSpillPool::new(limit));
        limit
    };
    // Each sort of each partition holds many batches while it merges.
    let share = limit / config.target_partitions();
    options.batch_bytes = options.batch_bytes.min(share / 256);
    let reservation = &mut config.options_mut().execution.sort_spill_reservation_bytes;
    *reservation = (*reservation).min(share / 16);
    configured_session(config.with_option_extension(options), runtime, storage)
}

/// The machine's memory, or the container's if that is less.
fn total_memory() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory_specifics(sysinfo::MemoryRefreshKind::nothing().with_ram());
    system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory)
}

pub(crate) fn configured_session(
    mut config: SessionConfig,
    runtime: Arc<RuntimeEnv>,
    storage: &Storage,
) -> SessionContext {
    let options = config.options_mut();
    // A missing vector must not rank first by `inner_product(…) DESC`.
    options.sql_parser.default_null_ordering = "nulls_last".to_owned();
    options.sql_parser.enable_subquery_sort_elimination = false;
    // Without a zone, `TIMESTAMPTZ` and `now()` would not be instants.
    options.execution.time_zone.get_or_insert_with(|| DEFAULT_ZONE.to_owned());
    let context = SessionContext::new_with_config_rt(config, runtime);

    let text = DynamicListTableFactory::new(Default::default());
    text.session_store().with_state(context.state_weak_ref());
    let catalogs = Arc::clone(context.state_ref().read().catalog_list());
    context.register_catalog_list(Arc::new(DynamicFileCatalog::new(
        catalogs,
        Arc::new(TextFactory(text)),
    )));
    install(&context, storage, &[Format::Hurray, Format::Parquet, Format::Arrow]);
    context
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
    builder.relation_planners().get_or_insert_default().push(factory.clone());
    *state = builder.build();

    state.config_mut().set_extension(Arc::new(statement::SavedStatements::default()));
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
    for name in rules::FileType::all() {
        state.register_file_format(Arc::new(name), true).ok();
    }
    scalar_functions().for_each(|function| drop(state.register_udf(function.into())));
    state.register_udf(functions::timezone().into()).ok();
    state.register_udf(nearest::syntax::mark().into()).ok();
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
