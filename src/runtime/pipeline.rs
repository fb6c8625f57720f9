//! Work that runs on several threads and yields its results in order, within a memory budget.
//!
//! Each pipeline has threads of its own. In a shared pool, one whose consumer is waiting for
//! another pipeline, as in a join, could hold every thread.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Waker};

use futures::Stream;
use parking_lot::{Condvar, Mutex};

use crate::error::invalid;
use crate::{Error, Result};

/// Bytes of results that may wait for the consumer.
const BUDGET: usize = 48 << 20;
/// Tasks that may be started ahead of the one being consumed.
const LOOKAHEAD: usize = 256;

pub(crate) fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, Into::into));
    *CORES
}

/// Passes on a result and its size in bytes. It fails once the consumer is gone.
pub(crate) type Emit<'a, T> = &'a mut dyn FnMut(T, usize) -> Result<()>;

struct Task<T> {
    results: VecDeque<(Result<T>, usize)>,
    done: bool,
}

struct State<T> {
    /// Started tasks that are not yet consumed; the first is task number `first`.
    tasks: VecDeque<Task<T>>,
    first: usize,
    bytes: usize,
    closed: bool,
    consumer: Option<Waker>,
}

struct Shared<T> {
    state: Mutex<State<T>>,
    room: Condvar,
    count: usize,
}

pub(crate) struct Pipeline<T>(Arc<Shared<T>>);

impl<T: Send + 'static> Pipeline<T> {
    /// Runs `work` for each task number below `count`.
    pub fn spawn(
        count: usize,
        threads: usize,
        work: impl Fn(usize, Emit<T>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let state =
            State { tasks: VecDeque::new(), first: 0, bytes: 0, closed: false, consumer: None };
        let shared = Arc::new(Shared { state: Mutex::new(state), room: Condvar::new(), count });
        let work = Arc::new(work);
        for _ in 0..threads.max(1).min(count) {
            let (shared, work) = (Arc::clone(&shared), Arc::clone(&work));
            let run = move || {
                while let Some(task) = shared.claim() {
                    let emit = &mut |result, bytes| shared.emit(task, result, bytes);
                    shared.complete(task, without_panic(|| work(task, emit)));
                }
            };
            std::thread::spawn(run);
        }
        Self(shared)
    }

    /// The results, waited for on this thread.
    pub fn blocking(self) -> impl Iterator<Item = Result<T>> {
        futures::executor::block_on_stream(self)
    }
}

/// Applies `work` to each item on up to `threads` threads.
pub(crate) fn map_in_order<I: Send + Sync + 'static, T: Send + 'static>(
    items: Vec<I>,
    threads: usize,
    work: impl Fn(&I) -> Result<T> + Send + Sync + 'static,
) -> Result<Vec<T>> {
    if let [item] = &items[..] {
        return Ok(vec![without_panic(|| work(item))?]);
    }
    Pipeline::spawn(items.len(), threads, move |task, emit| emit(work(&items[task])?, 0))
        .blocking()
        .collect()
}

/// Readers of other formats panic on some damaged files.
pub(crate) fn without_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(invalid!("it could not be processed: {}", message.unwrap_or("a decoder panicked")))
    })
}

impl<T> Shared<T> {
    fn claim(&self) -> Option<usize> {
        let mut state = self.state.lock();
        self.room.wait_while(&mut state, |state| {
            !state.closed && (state.bytes > BUDGET || state.tasks.len() > LOOKAHEAD)
        });
        let task = Some(state.first + state.tasks.len())
            .filter(|&task| task < self.count && !state.closed)?;
        state.tasks.push_back(Task { results: VecDeque::new(), done: false });
        Some(task)
    }

    fn emit(&self, task: usize, result: T, bytes: usize) -> Result<()> {
        let mut state = self.state.lock();
        state.bytes += bytes;
        state.update(task, |task| task.results.push_back((Ok(result), bytes)));
        // The first task may always have one result waiting, so the consumer cannot starve.
        self.room.wait_while(&mut state, |state| {
            !state.closed
                && state.bytes > BUDGET
                && (task != state.first || !state.tasks[0].results.is_empty())
        });
        if state.closed { Err(Error::Cancelled) } else { Ok(()) }
    }

    fn complete(&self, task: usize, outcome: Result<()>) {
        self.state.lock().update(task, |task| {
            task.results.extend(outcome.err().map(|error| (Err(error), 0)));
            task.done = true;
        });
    }
}

impl<T> State<T> {
    fn update(&mut self, task: usize, change: impl FnOnce(&mut Task<T>)) {
        change(&mut self.tasks[task - self.first]);
        if task == self.first {
            self.consumer.take().into_iter().for_each(Waker::wake);
        }
    }
}

impl<T> Stream for Pipeline<T> {
    type Item = Result<T>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        let mut state = self.0.state.lock();
        while let Some(task) = state.tasks.front_mut() {
            if let Some((result, bytes)) = task.results.pop_front() {
                state.bytes -= bytes;
                self.0.room.notify_all();
                return Poll::Ready(Some(result));
            }
            if !task.done {
                break;
            }
            state.tasks.pop_front();
            state.first += 1;
            self.0.room.notify_all();
        }
        if state.first == self.0.count {
            return Poll::Ready(None);
        }
        state.consumer = Some(context.waker().clone());
        Poll::Pending
    }
}

impl<T> Drop for Pipeline<T> {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.0.room.notify_all();
    }
}
