//! The settings that `SET hurray.…` changes.

use datafusion::common::extensions_options;
use datafusion::config::{ConfigExtension, ConfigOptions};
use datafusion::execution::TaskContext;

use crate::runtime::Budget;
use crate::store::ReadOptions;
use crate::write::WriteOptions;

extensions_options! {
    /// How Hurray files are read and written in a session.
    pub struct HurrayOptions {
        /// Check the checksums of the data that scans read.
        pub verify_checksums: bool, default = true
        /// Map local files instead of reading them.
        pub map_files: bool, default = true
        /// Prune by zone maps, answer from manifests, and compute inside scans.
        pub pushdown: bool, default = true
        /// Fetch wide columns only for the winners of a top-k.
        pub late_fetch: bool, default = true
        /// The size that batches of wide rows are kept under, anywhere in a plan.
        pub batch_bytes: usize, default = 16 << 20
        /// Where writes keep what does not fit in memory. By default, beside a local destination.
        pub temp_dir: Option<String>, default = None
    }
}

impl HurrayOptions {
    pub(crate) fn of(config: &ConfigOptions) -> Self {
        config.extensions.get::<Self>().cloned().unwrap_or_default()
    }

    /// A scan's options, with those that the process that runs it decides.
    pub(crate) fn reading(context: &TaskContext, planned: &ReadOptions) -> ReadOptions {
        let map_files = Self::of(context.session_config().options()).map_files;
        ReadOptions { map_files, budget: Budget::within(context.memory_pool()), ..planned.clone() }
    }

    /// The same for a write.
    pub(crate) fn writing(context: &TaskContext, planned: &WriteOptions) -> WriteOptions {
        let configured = Self::of(context.session_config().options()).temp_dir;
        WriteOptions {
            temp_dir: planned.temp_dir.clone().or(configured.map(Into::into)),
            budget: Budget::within(context.memory_pool()),
            ..planned.clone()
        }
    }
}

impl ConfigExtension for HurrayOptions {
    const PREFIX: &'static str = "hurray";
}
