//! The memory that one job may fill with data that is only waiting.
//!
//! Nothing fails for lack of it: a pipeline pauses, and a spool goes to disk. In a query it is taken
//! from the session's pool, so that sorts and joins see what is left.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use parking_lot::Mutex;

use super::workers::cores;

/// For the results that wait for a pipeline's consumer.
const RESULT_BYTES_PER_CORE: usize = 24 << 20;
/// For the columns and partitions that a write keeps until their turn.
const SPOOL_BYTES: usize = 64 << 20;
/// A plan may have several scans, and its operators need most of a small pool.
const SHARES_OF_A_POOL: usize = 16;

#[derive(Clone, Debug, Default)]
pub(crate) struct Budget {
    pool: Option<Arc<dyn MemoryPool>>,
}

impl Budget {
    pub fn within(pool: &Arc<dyn MemoryPool>) -> Self {
        Self { pool: Some(Arc::clone(pool)) }
    }

    pub fn for_results(&self) -> Share {
        self.share("rows that were read", RESULT_BYTES_PER_CORE * cores().max(2))
    }

    pub fn for_spools(&self) -> Share {
        self.share("rows to write", SPOOL_BYTES)
    }

    fn share(&self, name: &str, wanted: usize) -> Share {
        let limit = match self.pool.as_ref().map(|pool| pool.memory_limit()) {
            Some(MemoryLimit::Finite(total)) => wanted.min(total / SHARES_OF_A_POOL),
            _ => wanted,
        };
        let reservation =
            self.pool.as_ref().map(|pool| MemoryConsumer::new(name).register(pool).into());
        Share { limit, held: AtomicUsize::new(0), reservation }
    }
}

/// The part of a budget that one user counts against.
#[derive(Debug)]
pub(crate) struct Share {
    limit: usize,
    held: AtomicUsize,
    reservation: Option<Mutex<MemoryReservation>>,
}

impl Share {
    /// Records that something grew or shrank from `before` to `after` bytes.
    pub fn resize(&self, before: usize, after: usize) {
        self.held.fetch_add(after.wrapping_sub(before), Relaxed);
        if let Some(reservation) = self.reservation.as_ref().filter(|_| before != after) {
            // The one batch that goes past the limit must not starve the operator that it is for.
            reservation.lock().resize(self.held.load(Relaxed).min(self.limit));
        }
    }

    pub fn is_exceeded(&self) -> bool {
        self.held.load(Relaxed) > self.limit
    }
}
