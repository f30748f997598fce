//! What a [`Queue`](super::Queue) keeps under its lock.

use std::collections::VecDeque;

use allcomm_types::{Error, Result};

use crate::engine::started::StartedCall;
use crate::sys::cleanup::Orphan;

/// Calls are numbered from 0 in the order started, and end in that order. The oldest that is not over has its *turn*.
#[derive(Default)]
pub(super) struct State {
    /// The calls that are not over, but for one that a thread is running.
    pub waiting: VecDeque<StartedCall>,
    /// How many calls have been started.
    pub started: u64,
    /// How many calls are over.
    pub finished: u64,
    /// Whether a thread is running the call whose turn it is.
    pub is_running: bool,
    /// The watchdog's tick in which that turn began.
    pub turn_began: u32,
    /// The number of the call whose turn it was when the watchdog last looked.
    pub last_seen_by_watchdog: Option<u64>,
    /// The calls that have failed, until their requests collect the errors.
    pub failures: Vec<FailedCall>,
    pub abandoned: VecDeque<Abandoned>,
    pub has_worker: bool,
    /// Why there is no worker, if the call whose turn it is has needed one.
    pub spawn_error: Option<Error>,
    /// The worker runs the calls whose numbers are below this, unless another thread gets to them first.
    pub worker_runs_below: u64,
    /// How many threads are asleep until a call is over.
    pub sleepers: usize,
    /// Whether the job has the queue on its list.
    pub is_listed: bool,
    pub is_closed: bool,
}

pub(super) struct FailedCall {
    pub number: u64,
    pub error: Error,
}

/// A call that is not over, and whose request has been dropped.
pub(super) struct Abandoned {
    pub number: u64,
    pub _buffers: Orphan,
}

impl State {
    #[inline]
    pub fn is_over(&self, number: u64) -> bool {
        number < self.finished
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.finished == self.started
    }

    /// Whether the worker has been asked to run the call whose turn it is, and no thread has begun to.
    #[inline]
    pub fn has_work_for_worker(&self) -> bool {
        !self.is_running && self.finished < self.worker_runs_below
    }

    /// Takes the outcome of a call that is over.
    #[inline]
    pub fn take_outcome(&mut self, number: u64) -> Result<()> {
        match self.failures.iter().position(|failure| failure.number == number) {
            Some(index) => Err(self.failures.swap_remove(index).error),
            None => Ok(()),
        }
    }

    #[inline]
    pub fn is_abandoned(&self, number: u64) -> bool {
        self.abandoned.iter().any(|call| call.number == number)
    }

    pub fn take_abandoned(&mut self, number: u64) -> Option<Abandoned> {
        let index = self.abandoned.iter().position(|call| call.number == number)?;
        self.abandoned.remove(index)
    }
}
