//! Running work on all cores within a memory budget, watching it and cancelling it.
//!
//! Parallel work is numbered tasks whose results come out in order, and [`workers`] runs all of it.
//! A [`pipeline::Pipeline`] streams those results. What waits in memory, there or in a write's
//! spools, draws on the job's [`Budget`].

mod budget;
pub(crate) mod pipeline;
pub(crate) mod process;
mod progress;
pub(crate) mod retry;
pub(crate) mod workers;

pub(crate) use budget::{Budget, Share};
pub use progress::Progress;
