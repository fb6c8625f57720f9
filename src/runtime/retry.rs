//! Running work again after it has lost a race with a write.

use std::time::Duration;

use crate::Result;

const ATTEMPTS: u32 = 30;

/// A random time that grows with `attempt`, so that racers fall out of step.
pub(crate) fn pause(attempt: u32) -> Duration {
    Duration::from_millis(rand::random_range(0..=2 << attempt.min(8)))
}

/// Runs `work` until it ends in anything but a [transient](crate::Error::is_transient) error.
pub(crate) fn retrying<T>(mut work: impl FnMut() -> Result<T>) -> Result<T> {
    for attempt in 1..ATTEMPTS {
        match work() {
            Err(error) if error.is_transient() => std::thread::sleep(pause(attempt)),
            outcome => return outcome,
        }
    }
    work()
}

/// Runs a statement again while it loses races with writes, up to 30 times.
///
/// `work` must plan the statement afresh, and end before it has passed on any row.
pub async fn with_retries<T, F: Future<Output = Result<T>>>(work: impl Fn() -> F) -> Result<T> {
    for attempt in 1..ATTEMPTS {
        match work().await {
            Err(error) if error.is_transient() => {}
            outcome => return outcome,
        }
        tokio::time::sleep(pause(attempt)).await;
    }
    work().await
}
