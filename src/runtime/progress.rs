use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::{Error, Result};

/// Lets another thread watch and cancel a conversion. Clones share their state.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<State>);

#[derive(Debug, Default)]
struct State {
    done: AtomicU64,
    total: AtomicU64,
    cancelled: AtomicBool,
}

impl Progress {
    /// The work done and the work expected: rows of a table, or bytes of a checkpoint.
    pub fn position(&self) -> (u64, u64) {
        (self.0.done.load(Relaxed), self.0.total.load(Relaxed))
    }

    /// Asks the work to stop. It then removes what it wrote and fails with [`Error::Cancelled`].
    pub fn cancel(&self) {
        self.0.cancelled.store(true, Relaxed);
    }

    pub(crate) fn expect(&self, amount: u64) {
        self.0.total.fetch_add(amount, Relaxed);
    }

    pub(crate) fn advance(&self, amount: u64) -> Result<()> {
        self.0.done.fetch_add(amount, Relaxed);
        self.check()
    }

    /// Resolves soon after the work is cancelled.
    pub(crate) async fn cancelled(&self) -> Error {
        while self.check().is_ok() {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        Error::Cancelled
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.0.cancelled.load(Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }
}
