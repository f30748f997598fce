//! Counts of the short messages between a rank and each other, where a process may exit before the others have left.
//!
//! A short send is over before its message is received. Under MPI and on threads the receiver stays until the end, and sees
//! what comes too late. Over sockets it doesn't, so its close notice says how many had arrived, and the sender compares.

use rustc_hash::FxHashMap;

/// The short messages that this rank has sent to each rank, and that have arrived from each.
#[derive(Debug, Default)]
pub(super) struct MessageTally {
    sent: FxHashMap<usize, u64>,
    arrived: FxHashMap<usize, u64>,
}

impl MessageTally {
    pub fn count_send(&mut self, to: usize) {
        *self.sent.entry(to).or_default() += 1;
    }

    pub fn count_arrival(&mut self, from: usize) {
        *self.arrived.entry(from).or_default() += 1;
    }

    pub fn arrivals_from(&self, rank: usize) -> u64 {
        self.arrived.get(&rank).copied().unwrap_or(0)
    }

    /// The number of messages to `rank` that are not among its `arrivals`.
    pub fn missed_by(&self, rank: usize, arrivals: u64) -> u64 {
        self.sent.get(&rank).map_or(0, |sent| sent.saturating_sub(arrivals))
    }
}
