//! The one scan, over any dataset.
//!
//! A [`Scan`] says what is wanted. A `ReadPlan` works out from footers alone which rows of
//! which files may hold it. Running the plan filters and projects those parts on all cores, and
//! yields their rows in source order. On a cluster, each task runs a share of the same plan.

mod evaluate;
mod fetch;
mod nearest;
mod plan;
mod prunable;
pub(crate) mod prune;
mod request;
mod run;
mod top;

pub(crate) use evaluate::{Expr, address_field};
pub(crate) use fetch::Fetch;
pub(crate) use nearest::{Blocked, Match, Nearest, check_recall, queries_of};
pub(crate) use plan::{MAX_PART_ROWS, threads};
#[cfg(feature = "cluster")]
pub(crate) use plan::{Part, ReadPlan};
pub(crate) use prunable::without_wrappers;
pub(crate) use request::{Scan, ScanMetrics, Span};
pub(crate) use top::Top;
