//! The threads that read, compute and encode.
//!
//! A job never waits for a free thread, since it may be the one that a running job waits for, as in
//! a join. So the pool grows as needed, and keeps idle threads for a while to save starting them.

use std::panic::resume_unwind;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::runtime::{Builder, Handle, Runtime, RuntimeFlavor};

use super::process::PerProcess;
use crate::Result;

/// Far more than any plan starts.
const MAX_THREADS: usize = 1 << 16;
const MAX_CONCURRENT_TASKS: usize = 64;

struct Pool {
    runtime: Runtime,
    busy: AtomicUsize,
}

fn pool() -> std::io::Result<&'static Pool> {
    static POOL: PerProcess<Pool> = PerProcess::new();
    POOL.get(|| {
        let mut builder = Builder::new_current_thread();
        let runtime =
            builder.thread_name("hry-worker").max_blocking_threads(MAX_THREADS).build()?;
        Ok(Pool { runtime, busy: AtomicUsize::new(0) })
    })
}

pub(crate) fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, Into::into));
    *CORES
}

/// Computes `work` for each number below `count`, on this thread and on the cores that are free.
/// It is for the parts of one task, which borrow from it and never wait.
pub(crate) fn compute<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Result<Vec<T>> {
    // One helper even if all are busy, since the others may finish long before this task does.
    let free = cores().saturating_sub(pool()?.busy.load(Relaxed)).max(1);
    Ok(with_helpers(free.min(cores() - 1), count, work))
}

/// [`compute`] for a few tasks that mostly wait for requests, and so all run at once.
pub(crate) fn concurrently<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    with_helpers(MAX_CONCURRENT_TASKS, count, work)
}

fn with_helpers<T: Send>(helpers: usize, count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let helpers = helpers.min(count.saturating_sub(1));
    let next = AtomicUsize::new(0);
    let run = || -> Vec<_> {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        numbers.take_while(|&number| number < count).map(|number| (number, work(number))).collect()
    };
    let mut results = std::thread::scope(|scope| {
        let helpers: Vec<_> = (0..helpers).map(|_| scope.spawn(run)).collect();
        let mut results = run();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        results
    });
    results.sort_unstable_by_key(|(number, _)| *number);
    results.into_iter().map(|(_, result)| result).collect()
}

pub(super) fn spawn(job: impl FnOnce() + Send + 'static) -> Result<()> {
    let pool = pool()?;
    pool.busy.fetch_add(1, Relaxed);
    pool.runtime.spawn_blocking(|| {
        job();
        pool.busy.fetch_sub(1, Relaxed);
    });
    Ok(())
}

/// Runs blocking `work` where it cannot be awaited, as in DataFusion's planning. The tasks that
/// share this thread move to another meanwhile.
pub(crate) fn in_place<T>(work: impl FnOnce() -> T) -> T {
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}
