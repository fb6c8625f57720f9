//! Work that runs on several threads and yields its results in order, within a memory budget.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures::Stream;
use parking_lot::{Condvar, Mutex};

use super::{Budget, Share, workers};
use crate::error::invalid;
use crate::{Error, Result};

/// Tasks that may be started ahead of the one being consumed.
const LOOKAHEAD: usize = 256;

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
    closed: bool,
    consumer: Option<Waker>,
}

struct Shared<T> {
    state: Mutex<State<T>>,
    room: Condvar,
    /// Changed only while `state` is locked.
    waiting: Share,
    count: usize,
}

pub(crate) struct Pipeline<T>(Arc<Shared<T>>);

impl<T: Send + 'static> Pipeline<T> {
    /// Runs `work` for each task number below `count`.
    pub fn spawn(
        count: usize,
        threads: usize,
        budget: &Budget,
        work: impl Fn(usize, Emit<T>) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let state = State { tasks: VecDeque::new(), first: 0, closed: false, consumer: None };
        let pipeline = Self(Arc::new(Shared {
            state: Mutex::new(state),
            room: Condvar::new(),
            waiting: budget.for_results(),
            count,
        }));
        let work = Arc::new(work);
        for _ in 0..threads.max(1).min(count) {
            let shared = Arc::clone(&pipeline.0);
            let work = Arc::clone(&work);
            workers::spawn(move || {
                while let Some(task) = shared.claim() {
                    let emit = &mut |result, bytes| shared.emit(task, result, bytes);
                    shared.complete(task, without_panic(|| work(task, emit)));
                }
            })?;
        }
        Ok(pipeline)
    }

    /// Starts one task, whose result [`Self::wait`] gives.
    pub fn start(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Self> {
        let work = Mutex::new(Some(work));
        Self::spawn(1, 1, &Budget::default(), move |_, emit| {
            work.lock().take().map_or(Ok(()), |work| emit(work()?, 0))
        })
    }

    /// The first result.
    pub fn wait(self) -> Result<T> {
        self.blocking().next().unwrap_or(Err(Error::Cancelled))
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
    let count = items.len();
    let run = move |task: usize, emit: Emit<T>| emit(work(&items[task])?, 0);
    Pipeline::spawn(count, threads, &Budget::default(), run)?.blocking().collect()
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
            !state.closed && (self.waiting.is_exceeded() || state.tasks.len() > LOOKAHEAD)
        });
        let task = Some(state.first + state.tasks.len())
            .filter(|&task| task < self.count && !state.closed)?;
        state.tasks.push_back(Task { results: VecDeque::new(), done: false });
        Some(task)
    }

    fn emit(&self, task: usize, result: T, bytes: usize) -> Result<()> {
        let mut state = self.state.lock();
        self.waiting.resize(0, bytes);
        state.update(task, |task| task.results.push_back((Ok(result), bytes)));
        // The first task may always have one result waiting, so the consumer cannot starve.
        self.room.wait_while(&mut state, |state| {
            !state.closed
                && self.waiting.is_exceeded()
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
                self.0.waiting.resize(bytes, 0);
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
