//! Where ranks that are threads exchange the program's own values, under a plain lock.
//!
//! A launcher ends the whole job when one process fails, and threads need the same. So a rank that
//! fails *aborts* the meeting. The ranks that wait in it then unwind without a message, and only the
//! first failure is reported.

use std::any::Any;
use std::collections::BTreeMap;
use std::mem;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use allcomm::Result;

type Value = Arc<dyn Any + Send + Sync>;

/// The payload with which a rank unwinds when another has failed.
struct Aborted;

#[derive(Default)]
pub struct Meeting {
    state: Mutex<State>,
    changed: Condvar,
    is_aborted: AtomicBool,
}

#[derive(Default)]
struct State {
    /// The number of all-gathers that are complete.
    rounds: u64,
    /// The values of the all-gather that is under way, by rank.
    offered: BTreeMap<usize, Value>,
    /// The values of the last all-gather. The next can't replace them before every rank has read
    /// them, since it needs a value from each.
    gathered: Vec<Value>,
    /// The signals that have not been received.
    signals: Vec<Signal>,
}

/// A message with no content.
struct Signal {
    from: usize,
    to: usize,
}

impl State {
    fn index_of_signal_to(&self, rank: usize) -> Option<usize> {
        self.signals.iter().position(|signal| signal.to == rank)
    }
}

impl Meeting {
    /// Runs one rank's `part`. Returns `None` if another rank's failure has cut it short.
    pub fn attend<T>(&self, part: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        let outcome = panic::catch_unwind(AssertUnwindSafe(part));
        if !matches!(outcome, Ok(Ok(_))) {
            // With the lock held, no rank is between its check of the flag and its wait.
            let _state = self.state();
            self.is_aborted.store(true, Relaxed);
            self.changed.notify_all();
        }
        match outcome {
            Ok(result) => result.map(Some),
            Err(payload) if payload.is::<Aborted>() => Ok(None),
            Err(payload) => panic::resume_unwind(payload),
        }
    }

    /// Unwinds to [`attend`](Self::attend) if a rank has failed.
    pub fn leave_if_aborted(&self) {
        if self.is_aborted.load(Relaxed) {
            panic::resume_unwind(Box::new(Aborted));
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_until(&self, is_ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let mut state = self.state();
        while !is_ready(&state) {
            self.leave_if_aborted();
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        state
    }

    /// Returns the `value` of each of the `ranks`, in rank order.
    pub fn all_gather<T: Any + Send + Sync>(
        &self,
        rank: usize,
        ranks: usize,
        value: T,
    ) -> Vec<Arc<T>> {
        let mut state = self.state();
        let round = state.rounds;
        state.offered.insert(rank, Arc::new(value));
        if state.offered.len() == ranks {
            state.gathered = mem::take(&mut state.offered).into_values().collect();
            state.rounds += 1;
            self.changed.notify_all();
        }
        drop(state);
        let state = self.wait_until(|state| state.rounds > round);
        let downcast = |value: &Value| value.clone().downcast().expect("the ranks are in step");
        state.gathered.iter().map(downcast).collect()
    }

    pub fn send_signal(&self, from: usize, to: usize) {
        self.state().signals.push(Signal { from, to });
        self.changed.notify_all();
    }

    /// Returns the sender of a signal to `rank`, if there is one.
    pub fn probe_signal(&self, rank: usize) -> Option<usize> {
        let state = self.state();
        let index = state.index_of_signal_to(rank)?;
        Some(state.signals[index].from)
    }

    pub fn receive_signal(&self, rank: usize) {
        let mut state = self.wait_until(|state| state.index_of_signal_to(rank).is_some());
        let index = state.index_of_signal_to(rank).expect("the lock is still held");
        state.signals.swap_remove(index);
    }
}
