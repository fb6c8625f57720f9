//! Running work on all cores, watching it and cancelling it.

pub(crate) mod pipeline;
pub(crate) mod process;
mod progress;
pub(crate) mod retry;

pub use progress::Progress;
