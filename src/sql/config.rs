//! The settings that `SET hurray.…` changes.

use datafusion::common::extensions_options;
use datafusion::config::{ConfigExtension, ConfigField, ConfigOptions, Visit};
use datafusion::execution::TaskContext;

use crate::error::invalid;
use crate::runtime::Budget;
use crate::scan::check_recall;
use crate::store::ReadOptions;
use crate::write::WriteOptions;

/// A share above 0 and at most 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recall(pub(crate) f64);

impl ConfigField for Recall {
    fn visit<V: Visit>(&self, visitor: &mut V, key: &str, description: &'static str) {
        visitor.some(key, self.0, description);
    }

    fn set(&mut self, _: &str, value: &str) -> datafusion::common::Result<()> {
        let recall =
            value.parse().map_err(|_| invalid!("the recall must be a number, not '{value}'"))?;
        check_recall(recall)?;
        self.0 = recall;
        Ok(())
    }
}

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
        /// The share of the true rows that a top-k by distance must find, if an index can then save time.
        pub recall: Recall, default = Recall(1.0)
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
