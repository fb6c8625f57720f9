//! Scans and writes as nodes of DataFusion's plans.

mod cancel;
mod edit;
mod fetch;
mod numbered;
mod scan;
mod sink;
mod target;

#[cfg(feature = "cluster")]
pub(crate) use cancel::{cancellable, consume};
pub(crate) use edit::edit_target;
pub(crate) use numbered::NumberedExec;
pub(crate) use scan::ScanExec;
pub(crate) use sink::TableSink;
pub(crate) use target::Target;
