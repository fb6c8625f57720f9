//! The same SQL on an Apache Ballista cluster.
//!
//! The client lists the files, prunes them and plans. Ballista's scheduler splits that plan into
//! stages, and its executors run them, each reading with its own credentials.
//!
//! ```no_run
//! # async fn example() -> datafusion::error::Result<()> {
//! let context = hry::cluster::session("127.0.0.1:50050", &hry::Storage::default());
//! context.sql("SELECT label, tensor_avg(emb) FROM 's3://bucket/train/' GROUP BY label").await?.show().await
//! # }
//! ```

mod codec;
mod joins;
mod nodes;
mod partitions;
mod planner;
mod scan;
mod write;

use std::sync::Arc;

use ballista_core::extension::SessionConfigExt;
use ballista_core::optimizer::with_ballista_optimizer_rules;
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::{SessionConfig, SessionContext};
pub use nodes::{run_executor, run_scheduler};

use crate::Storage;
use crate::sql::HurrayOptions;

type Plan = Arc<dyn ExecutionPlan>;

/// The largest message between nodes, which bounds a plan and a batch.
const MAX_MESSAGE_BYTES: u32 = 1 << 30;

fn config() -> SessionConfig {
    // A fetch by address would need all files of the dataset in the one task that has the winners.
    let options = HurrayOptions { late_fetch: false, ..HurrayOptions::default() };
    SessionConfig::new_with_ballista()
        .with_option_extension(options)
        .with_ballista_grpc_client_max_message_size(MAX_MESSAGE_BYTES as usize)
}

/// [`sql::session_with`](crate::sql::session_with), but what reads files runs on the cluster whose
/// scheduler is at `HOST:PORT`.
pub fn session(scheduler: &str, storage: &Storage) -> SessionContext {
    let local = crate::sql::configured_session(config(), Arc::default(), storage);
    let state = local.state();
    let mut rules = state.physical_optimizers().to_vec();
    rules.retain(|rule| !crate::sql::rules::is_local(&**rule));
    // After projections have moved into scans, and before partitions are planned for.
    rules.insert(1, Arc::new(scan::ShareScans(storage.clone())));
    let planner =
        planner::ClusterPlanner { scheduler: scheduler.to_owned(), storage: storage.clone() };
    *local.state_ref().write() = SessionStateBuilder::new_from_existing(state.clone())
        .with_optimizer_rules(with_ballista_optimizer_rules(state.optimizers()))
        .with_physical_optimizer_rules(rules)
        .with_query_planner(Arc::new(planner))
        .build();
    local
}
