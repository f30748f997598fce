//! A communicator's non-blocking collectives, which run in the order started.
//!
//! They are the blocking ones, on a thread that the first of them starts. A thread that waits for
//! one runs it itself if the worker has not yet begun it, which saves two wake-ups. A blocking
//! collective first waits for the queue, so the ranks meet in the order of their calls.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;

use allcomm_types::trace::Recorder;
use allcomm_types::{Error, Result, lock};

use crate::progress::member::Member;
use crate::sys::cleanup::Orphan;
use crate::sys::exit::{abort, abort_on_panic};
use crate::sys::interrupt;
use crate::sys::losses::Losses;

/// A call that is waiting its turn.
pub(crate) trait Task: Send + 'static {
    fn run(&mut self) -> Result<()>;
}

pub(crate) struct Queue<T> {
    /// The calls started and not yet over, readable without the lock.
    unfinished: AtomicUsize,
    state: Mutex<Tasks<T>>,
    changed: Condvar,
    /// Whose calls they are. A signal that comes during a wait for the worker ends them.
    member: Weak<Member>,
    /// Takes the errors of dropped requests, which may outlive the member.
    losses: Arc<Losses>,
}

/// Calls are numbered from 0 in the order started.
struct Tasks<T> {
    waiting: VecDeque<T>,
    started: u64,
    finished: u64,
    is_running: bool,
    /// Kept until their tickets collect them.
    failures: Vec<(u64, Error)>,
    orphans: VecDeque<(u64, Orphan)>,
    has_worker: bool,
    is_closed: bool,
}

/// A claim on the outcome of a call.
pub(crate) struct Ticket<T> {
    queue: Arc<Queue<T>>,
    number: u64,
}

impl<T: Task> Queue<T> {
    pub fn new(member: Weak<Member>) -> Arc<Self> {
        let (waiting, started, finished, is_running, failures, orphans, has_worker, is_closed) =
            Default::default();
        let tasks = Tasks {
            waiting,
            started,
            finished,
            is_running,
            failures,
            orphans,
            has_worker,
            is_closed,
        };
        let losses = member.upgrade().expect("the caller has the member").job.losses.clone();
        Arc::new(Self {
            losses,
            unfinished: 0.into(),
            state: Mutex::new(tasks),
            changed: Condvar::new(),
            member,
        })
    }

    pub fn ensure_worker(self: &Arc<Self>, recorder: &Arc<Recorder>) -> Result<()> {
        let mut state = lock(&self.state);
        if !state.has_worker {
            let queue = self.clone();
            let recorder = recorder.clone();
            let work = move || {
                recorder.enter();
                drop(queue.work_until(|state| state.is_closed));
            };
            let spawned =
                thread::Builder::new().name("allcomm-queue".into()).spawn(|| abort_on_panic(work));
            spawned.map_err(|error| Error::io("starting a thread", error))?;
            state.has_worker = true;
        }
        Ok(())
    }

    pub fn push(self: &Arc<Self>, task: T) -> Ticket<T> {
        let mut state = lock(&self.state);
        state.waiting.push_back(task);
        self.unfinished.fetch_add(1, Ordering::Relaxed);
        let number = state.started;
        state.started += 1;
        drop(state);
        self.changed.notify_all();
        Ticket { queue: self.clone(), number }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.unfinished.load(Ordering::Acquire) == 0
    }

    /// The error of the oldest call that has failed, and whose outcome has not been taken.
    pub fn first_failure(&self) -> Option<Error> {
        let state = lock(&self.state);
        state.failures.iter().min_by_key(|failure| failure.0).map(|failure| failure.1.clone())
    }

    /// Waits for every call started.
    #[cold]
    pub fn drain(&self) {
        drop(self.work_until(|state| state.finished == state.started));
    }

    /// Ends the worker. Every task keeps the communicator open, so there are none.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        self.changed.notify_all();
    }

    /// Runs calls, or waits while another thread does, until `done`.
    fn work_until(&self, done: impl Fn(&Tasks<T>) -> bool) -> MutexGuard<'_, Tasks<T>> {
        let mut state = lock(&self.state);
        while !done(&state) {
            let next = if state.is_running { None } else { state.waiting.pop_front() };
            let Some(mut task) = next else {
                state = self.wait_for_change(state);
                continue;
            };
            state.is_running = true;
            drop(state);
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| task.run()));
            self.finish(
                outcome
                    .unwrap_or_else(|_| abort(1, "a panic interrupted a non-blocking collective")),
            );
            // This may close the communicator, which takes the lock.
            drop(task);
            state = lock(&self.state);
        }
        state
    }

    fn wait_for_change<'a>(&'a self, state: MutexGuard<'a, Tasks<T>>) -> MutexGuard<'a, Tasks<T>> {
        if !state.is_running {
            return self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        let waited = self.changed.wait_timeout(state, interrupt::PERIOD);
        let (state, waited) = waited.unwrap_or_else(PoisonError::into_inner);
        if !waited.timed_out() {
            return state;
        }
        drop(state);
        if let (Err(error), Some(member)) = (interrupt::check(), self.member.upgrade()) {
            member.give_up(&mut member.link(), &error);
        }
        lock(&self.state)
    }

    fn finish(&self, outcome: Result<()>) {
        let mut state = lock(&self.state);
        let number = state.finished;
        let orphan = state.orphans.iter().position(|orphan| orphan.0 == number);
        let orphan = orphan.and_then(|index| state.orphans.remove(index));
        match (outcome, &orphan) {
            (Ok(()), _) => {}
            (Err(error), None) => state.failures.push((number, error)),
            (Err(error), Some(_)) => self.losses.add_dropped(&error),
        }
        state.finished = number + 1;
        state.is_running = false;
        self.unfinished.fetch_sub(1, Ordering::Release);
        drop(state);
        self.changed.notify_all();
    }
}

impl<T: Task> Ticket<T> {
    /// The outcome, once; `None` if the call is not over and this may not wait.
    pub fn outcome(&mut self, waits: bool) -> Option<Result<()>> {
        let is_over = |state: &Tasks<T>| state.finished > self.number;
        let mut state = self.queue.work_until(|state| !waits || is_over(state));
        if !is_over(&state) {
            drop(state);
            // A caller that polls may be keeping the worker from its core.
            thread::yield_now();
            return None;
        }
        Some(self.take_failure(&mut state).map_or(Ok(()), Err))
    }

    /// Keeps `buffers` until the call is over.
    pub fn abandon(self, buffers: Orphan) {
        let mut state = lock(&self.queue.state);
        if state.finished <= self.number {
            state.orphans.push_back((self.number, buffers));
        } else if let Some(error) = self.take_failure(&mut state) {
            self.queue.losses.add_dropped(&error);
        }
    }

    fn take_failure(&self, state: &mut Tasks<T>) -> Option<Error> {
        let index = state.failures.iter().position(|failure| failure.0 == self.number)?;
        Some(state.failures.swap_remove(index).1)
    }
}
