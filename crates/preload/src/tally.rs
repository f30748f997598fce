//! Counts of the calls that went to MPI, by reason, and the time in all calls.

use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// Why a call is passed through.
#[derive(Clone, Copy, Debug)]
pub enum Why {
    Arithmetic,
    Declined,
    NotBlocking,
    Lacking,
    BetweenNodes,
    GpuAware,
    Intercommunicator,
    OneRank,
    NoSharedNode,
    Spawned,
    TooMany,
    Invalid,
    Off,
}

/// In the order of [`Why`].
const REASONS: [&str; 13] = [
    "a user's operator, or a type or operator that allcomm lacks",
    "a long array with gaps, or AMD's or Intel's GPU runtime, on some rank",
    "non-blocking, or the making of a persistent request",
    "MPI_Alltoallw, or among neighbours",
    "a call that is taken only inside one node",
    "a call that is taken only on the host, and MPI reaches the GPU",
    "an intercommunicator",
    "MPI is faster: one rank",
    "MPI is faster: no two ranks share memory",
    "ranks from another job",
    "too many communicators at once",
    "arguments that MPI refuses",
    "ALLCOMM_TAKE_OVER=0",
];

/// Calls and nanoseconds for each reason, and last for the calls that allcomm took.
#[derive(Default)]
pub struct Tally([[AtomicU64; 2]; REASONS.len() + 1]);

impl Tally {
    pub fn add(&self, passed: Option<Why>, time: Duration) {
        let [calls, nanos] = &self.0[passed.map_or(REASONS.len(), |why| why as usize)];
        calls.fetch_add(1, Relaxed);
        nanos.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    pub fn report(&self) -> String {
        let mut text = format!("MPI's collectives, on rank 0\n{:>12} {:>12}", "calls", "seconds");
        let labels = REASONS.iter().map(|why| format!("passed through: {why}"));
        for (label, row) in labels.chain(["taken over, set-up included".into()]).zip(&self.0) {
            if let [calls @ (1..), nanos] = row.each_ref().map(|count| count.load(Relaxed)) {
                let _ = write!(text, "\n{calls:>12} {:>12.6}  {label}", nanos as f64 / 1e9);
            }
        }
        text
    }
}
