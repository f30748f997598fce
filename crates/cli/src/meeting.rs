//! Where ranks that are threads exchange the program's own values, under a plain lock.
//!
//! A launcher ends the job when a process fails. Here a rank that fails [adjourns](Meeting::attend) the
//! meeting, and those that wait in it unwind without a message, so that its failure alone is reported.

use std::any::Any;
use std::collections::BTreeMap;
use std::mem;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use allcomm::Result;

type Value = Arc<dyn Any + Send + Sync>;

/// The payload with which a rank unwinds when another has failed.
struct Adjourned;

#[derive(Default)]
pub struct Meeting {
    state: Mutex<State>,
    changed: Condvar,
    is_adjourned: AtomicBool,
}

#[derive(Default)]
struct State {
    /// The exchanges that are complete.
    rounds: u64,
    /// By rank, for the exchange under way.
    offered: BTreeMap<usize, Value>,
    /// Those of the last exchange. The next can't replace them before every rank has read them.
    gathered: Vec<Value>,
    /// The receiver and the sender of each signal that has not been taken.
    signals: Vec<[usize; 2]>,
}

impl Meeting {
    /// Runs one rank's `part`. Gives `None` if it was cut short by another's failure.
    pub fn attend<T>(&self, part: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        let outcome = panic::catch_unwind(AssertUnwindSafe(part));
        if !matches!(outcome, Ok(Ok(_))) {
            let _state = self.state();
            self.is_adjourned.store(true, Relaxed);
            self.changed.notify_all();
        }
        match outcome {
            Ok(result) => result.map(Some),
            Err(payload) if payload.is::<Adjourned>() => Ok(None),
            Err(payload) => panic::resume_unwind(payload),
        }
    }

    /// Unwinds to [`attend`](Self::attend) if a rank has failed.
    pub fn leave_if_adjourned(&self) {
        if self.is_adjourned.load(Relaxed) {
            panic::resume_unwind(Box::new(Adjourned));
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_until(&self, is_ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let mut state = self.state();
        while !is_ready(&state) {
            self.leave_if_adjourned();
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        state
    }

    /// The `value` of each of the `ranks`, in rank order.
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
        let typed = |value: &Value| value.clone().downcast().expect("the ranks are in step");
        self.wait_until(|state| state.rounds > round).gathered.iter().map(typed).collect()
    }

    pub fn send_signal(&self, from: usize, to: usize) {
        self.state().signals.push([to, from]);
        self.changed.notify_all();
    }

    /// The sender of a signal for `rank`, if there is one.
    pub fn waiting_signal(&self, rank: usize) -> Option<usize> {
        self.state().signals.iter().find_map(|&[to, from]| (to == rank).then_some(from))
    }

    pub fn receive_signal(&self, rank: usize) {
        let find = |state: &State| state.signals.iter().position(|&[to, _]| to == rank);
        let mut state = self.wait_until(|state| find(state).is_some());
        let index = find(&state).expect("the lock is still held");
        state.signals.swap_remove(index);
    }
}
