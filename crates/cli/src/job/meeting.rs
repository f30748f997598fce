//! The channel of ranks that are threads, which exchange the program's own values under a plain lock.
//!
//! A launcher ends the whole job when one process fails, and threads need the same. So a rank that
//! fails *aborts* the meeting. The ranks that wait in it then unwind without a message, and only the
//! first failure is reported.

use std::collections::BTreeMap;
use std::mem;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use allcomm::Result;

use super::channel::{Channel, Kind, keep_larger};

type Value = Arc<[u8]>;

/// The payload with which a rank unwinds when another has failed.
struct Aborted;

pub struct Meeting {
    ranks: usize,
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
    pub fn new(ranks: usize) -> Self {
        Self { ranks, state: Mutex::default(), changed: Condvar::new(), is_aborted: false.into() }
    }

    /// Returns the channel of that `rank`.
    pub fn seat(&self, rank: usize) -> impl Channel {
        Seat { meeting: self, rank }
    }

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
    fn leave_if_aborted(&self) {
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
}

struct Seat<'a> {
    meeting: &'a Meeting,
    rank: usize,
}

impl Seat<'_> {
    /// Returns the `bytes` of each rank, in rank order.
    fn exchange(&self, bytes: &[u8]) -> Vec<Value> {
        let Self { meeting, rank } = *self;
        let mut state = meeting.state();
        let round = state.rounds;
        state.offered.insert(rank, bytes.into());
        if state.offered.len() == meeting.ranks {
            state.gathered = mem::take(&mut state.offered).into_values().collect();
            state.rounds += 1;
            meeting.changed.notify_all();
        }
        drop(state);
        meeting.wait_until(|state| state.rounds > round).gathered.clone()
    }
}

impl Channel for Seat<'_> {
    fn kind(&self) -> Kind {
        Kind::Threads
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.meeting.ranks
    }

    fn all_gather(&self, bytes: &[u8]) -> Vec<u8> {
        self.exchange(bytes).concat()
    }

    fn all_gather_in_node(&self, bytes: &[u8]) -> Vec<u8> {
        self.all_gather(bytes)
    }

    fn broadcast(&self, bytes: &mut [u8], root: usize) {
        let by_rank = self.exchange(if self.rank == root { bytes } else { &[] });
        bytes.copy_from_slice(&by_rank[root]);
    }

    fn maximize(&self, values: &mut [f64]) {
        for theirs in self.exchange(bytemuck::cast_slice(values)) {
            keep_larger(values, &bytemuck::pod_collect_to_vec(&theirs));
        }
    }

    fn send_signal(&self, to: usize) {
        self.meeting.state().signals.push(Signal { from: self.rank, to });
        self.meeting.changed.notify_all();
    }

    fn probe_signal(&self) -> Option<usize> {
        let state = self.meeting.state();
        let index = state.index_of_signal_to(self.rank)?;
        Some(state.signals[index].from)
    }

    fn receive_signal(&self) {
        let Self { meeting, rank } = *self;
        let mut state = meeting.wait_until(|state| state.index_of_signal_to(rank).is_some());
        let index = state.index_of_signal_to(rank).expect("the lock is still held");
        state.signals.swap_remove(index);
    }

    fn keep_moving(&self) {
        self.meeting.leave_if_aborted();
    }
}
