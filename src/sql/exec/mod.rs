//! Scans and writes as nodes of DataFusion's plans.

mod cancel;
mod fetch;
mod scan;
mod sink;

#[cfg(feature = "cluster")]
pub(crate) use cancel::cancellable;
pub(crate) use scan::ScanExec;
pub(crate) use sink::{CopyRule, FileType, TableSink};
