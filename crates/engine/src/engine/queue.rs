//! A communicator's non-blocking collectives, which run in the order started.
//!
//! They are the blocking ones, on a thread that the first of them starts, the *worker*. A thread that waits for
//! one runs it itself if the worker has not yet begun it, which saves two wake-ups. A blocking
//! collective first waits for the queue, so the ranks meet in the order of their calls.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;

use allcomm_types::trace::Recorder;
use allcomm_types::{Error, Result, lock};

use super::started::StartedCall;
use crate::progress::member::Member;
use crate::sys::cleanup::Orphan;
use crate::sys::exit::{abort, run_own_thread};
use crate::sys::interrupt;
use crate::sys::limits::PROGRAM_STACK;
use crate::sys::losses::{ErrorKeeper, Losses};

pub(crate) struct Queue {
    /// The number of calls that are started and not yet over, which can be read without the lock.
    unfinished: AtomicUsize,
    state: Mutex<State>,
    changed: Condvar,
    /// The rank whose calls they are. A signal that comes during a wait for the worker ends its communicator.
    member: Weak<Member>,
    /// It takes the errors of dropped requests, which may outlive the member.
    losses: Arc<Losses>,
}

/// Calls are numbered from 0 in the order started, and end in that order.
#[derive(Default)]
struct State {
    waiting: VecDeque<StartedCall>,
    /// How many calls have been started.
    started: u64,
    /// How many calls are over.
    finished: u64,
    is_running: bool,
    /// The calls that have failed, until their requests collect the errors.
    failures: Vec<FailedCall>,
    abandoned: VecDeque<Abandoned>,
    has_worker: bool,
    is_closed: bool,
}

struct FailedCall {
    number: u64,
    error: Error,
}

/// A call that is not over, and whose request has been dropped.
struct Abandoned {
    number: u64,
    _buffers: Orphan,
}

impl State {
    fn is_over(&self, number: u64) -> bool {
        number < self.finished
    }

    /// Takes the outcome of a call that is over.
    fn take_outcome(&mut self, number: u64) -> Result<()> {
        match self.failures.iter().position(|failure| failure.number == number) {
            Some(index) => Err(self.failures.swap_remove(index).error),
            None => Ok(()),
        }
    }

    fn take_abandoned(&mut self, number: u64) -> Option<Abandoned> {
        let index = self.abandoned.iter().position(|call| call.number == number)?;
        self.abandoned.remove(index)
    }
}

impl Queue {
    pub fn new(member: &Arc<Member>) -> Arc<Self> {
        Arc::new(Self {
            unfinished: AtomicUsize::new(0),
            state: Mutex::default(),
            changed: Condvar::new(),
            member: Arc::downgrade(member),
            losses: member.job.losses.clone(),
        })
    }

    /// Starts the worker, unless there is one. Its time is counted by the `recorder`.
    pub fn ensure_worker(self: &Arc<Self>, recorder: &Arc<Recorder>) -> Result<()> {
        let mut state = lock(&self.state);
        if state.has_worker {
            return Ok(());
        }
        let queue = self.clone();
        let recorder = recorder.clone();
        let work = move || {
            recorder.enter();
            drop(queue.work_until(|state| state.is_closed));
        };
        // A call may run the program's code, which must have as much room here as on the thread that waits.
        let builder = thread::Builder::new().name("allcomm-queue".into()).stack_size(PROGRAM_STACK);
        let spawned = builder.spawn(|| run_own_thread(work));
        spawned.map_err(|error| Error::io("starting a thread", error))?;
        state.has_worker = true;
        Ok(())
    }

    pub fn push(self: &Arc<Self>, call: StartedCall) -> QueuedRequest {
        let mut state = lock(&self.state);
        state.waiting.push_back(call);
        self.unfinished.fetch_add(1, Ordering::Relaxed);
        let number = state.started;
        state.started += 1;
        drop(state);
        self.changed.notify_all();
        QueuedRequest { queue: self.clone(), number }
    }

    /// Whether every call that has been started is over.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.unfinished.load(Ordering::Acquire) == 0
    }

    /// The error of the oldest call that has failed, and whose outcome has not been taken.
    pub fn first_failure(&self) -> Option<Error> {
        let state = lock(&self.state);
        let oldest = state.failures.iter().min_by_key(|failure| failure.number)?;
        Some(oldest.error.clone())
    }

    /// Waits for every call started.
    #[cold]
    pub fn drain(&self) {
        drop(self.work_until(|state| state.finished == state.started));
    }

    /// Ends the worker. Every call keeps the communicator open, so there are none.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        self.changed.notify_all();
    }

    /// Runs calls, or waits while another thread does, until `is_done`.
    fn work_until(&self, is_done: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        while !is_done(&state) {
            let next = if state.is_running { None } else { state.waiting.pop_front() };
            let Some(mut call) = next else {
                state = self.wait_for_change(state);
                continue;
            };
            state.is_running = true;
            drop(state);
            let Ok(outcome) = panic::catch_unwind(AssertUnwindSafe(|| call.run())) else {
                abort(1, "a panic interrupted a non-blocking collective")
            };
            self.finish(outcome);
            // This may close the communicator, which takes the lock.
            drop(call);
            state = lock(&self.state);
        }
        state
    }

    /// Sleeps until the state may have changed. While another thread runs a call, it also looks for signals.
    fn wait_for_change<'a>(&'a self, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        if !state.is_running {
            return self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        let waited = self.changed.wait_timeout(state, interrupt::PERIOD);
        let (state, waited) = waited.unwrap_or_else(PoisonError::into_inner);
        if !waited.timed_out() {
            return state;
        }
        drop(state);
        if let Err(error) = interrupt::check()
            && let Some(member) = self.member.upgrade()
        {
            member.give_up(&mut member.link(), &error);
        }
        lock(&self.state)
    }

    /// Records the `outcome` of the call that was running.
    fn finish(&self, outcome: Result<()>) {
        let mut state = lock(&self.state);
        let number = state.finished;
        // Its buffers are dropped last, with the lock released.
        let abandoned = state.take_abandoned(number);
        if let Err(error) = outcome {
            if abandoned.is_some() {
                self.losses.add_dropped(&error);
            } else {
                state.failures.push(FailedCall { number, error });
            }
        }
        state.finished = number + 1;
        state.is_running = false;
        self.unfinished.fetch_sub(1, Ordering::Release);
        drop(state);
        self.changed.notify_all();
    }
}

impl ErrorKeeper for Queue {
    fn unreported(&self) -> Option<Error> {
        self.first_failure()
    }
}

/// The request for a call in a queue. It gives the call's outcome once.
pub(crate) struct QueuedRequest {
    queue: Arc<Queue>,
    number: u64,
}

impl QueuedRequest {
    /// Waits until the call is over, and takes its outcome.
    pub fn wait(&mut self) -> Result<()> {
        self.queue.work_until(|state| state.is_over(self.number)).take_outcome(self.number)
    }

    /// Takes the outcome, if the call is over.
    pub fn test(&mut self) -> Option<Result<()>> {
        let mut state = lock(&self.queue.state);
        if state.is_over(self.number) {
            return Some(state.take_outcome(self.number));
        }
        drop(state);
        // A caller that polls may be keeping the worker from its core.
        thread::yield_now();
        None
    }

    /// Lets the call go on unattended, and keeps its `buffers` until it is over.
    pub fn abandon(self, buffers: Orphan) {
        let mut state = lock(&self.queue.state);
        if !state.is_over(self.number) {
            state.abandoned.push_back(Abandoned { number: self.number, _buffers: buffers });
        } else if let Err(error) = state.take_outcome(self.number) {
            self.queue.losses.add_dropped(&error);
        }
    }
}
