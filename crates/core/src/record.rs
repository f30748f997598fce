//! Step 5 of a call: counting it by route, and remembering the last few for error reports.

use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use allcomm_types::units::Bytes;

use crate::Route;
use crate::call::{Call, Collective};
use crate::link::lock;

/// How much a route has been used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    calls: u64,
    bytes: u64,
    time: Duration,
}

impl Usage {
    /// The calls that completed.
    pub fn calls(&self) -> u64 {
        self.calls
    }

    /// The sum, over those calls, of the larger of this rank's two buffers.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The time in those calls. Zero unless [`Config::stats`](crate::Config::stats) is on, because
    /// reading the clock would be a tenth of a small call's cost.
    pub fn time(&self) -> Duration {
        self.time
    }

    fn add(&mut self, other: Usage) {
        self.calls += other.calls;
        self.bytes += other.bytes;
        self.time += other.time;
    }
}

/// One rank's use of a communicator so far. It displays as a table.
#[derive(Clone, Debug, Default)]
pub struct Stats {
    usage: [Usage; Route::ALL.len()],
    last_route: Option<Route>,
    pub(crate) scratch_bytes: usize,
}

impl Stats {
    /// The use of one route.
    pub fn usage(&self, route: Route) -> Usage {
        self.usage[route as usize]
    }

    /// The route of the last collective that completed.
    pub fn last_route(&self) -> Option<Route> {
        self.last_route
    }

    /// The shared, pinned, host and device memory that the communicator holds for this rank. It
    /// doesn't grow with the arrays, and leaves out what MPI and NCCL hold themselves.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    #[inline]
    pub(crate) fn count(&mut self, route: Route, bytes: usize, time: Duration) {
        self.last_route = Some(route);
        self.usage[route as usize].add(Usage { calls: 1, bytes: bytes as u64, time });
    }

    fn merge(&mut self, other: &Stats) {
        self.usage.iter_mut().zip(other.usage).for_each(|(total, usage)| total.add(usage));
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<8} {:>12} {:>12} {:>12}", "route", "calls", "bytes", "seconds")?;
        for (route, usage) in Route::ALL.iter().zip(self.usage).filter(|(_, usage)| usage.calls > 0)
        {
            let (bytes, seconds) = (Bytes(usage.bytes as usize), usage.time.as_secs_f64());
            write!(f, "\n{route:<8} {:>12} {bytes:>12} {seconds:>12.6}", usage.calls)?;
        }
        Ok(())
    }
}

/// The sum over this process's closed communicators that asked for a table at exit.
static TOTALS: Mutex<Option<Stats>> = Mutex::new(None);

pub(crate) fn add_to_totals(stats: &Stats) {
    lock(&TOTALS).get_or_insert_default().merge(stats);
}

/// How long each rank had waited for others, when it left the last communicator to report that.
static WAITS: Mutex<Vec<(usize, Duration)>> = Mutex::new(Vec::new());

pub(crate) fn note_waits(waits: Vec<(usize, Duration)>) {
    *lock(&WAITS) = waits;
}

/// What to print at exit, once.
pub(crate) fn take_report() -> Option<String> {
    let mut report = format!("collectives by route, on rank 0\n{}", lock(&TOTALS).take()?);
    let waits = lock(&WAITS);
    // The rank that arrives last is the one that has no need to wait.
    if let Some(&(rank, least)) = waits.iter().min_by_key(|wait| wait.1).filter(|_| waits.len() > 1)
    {
        let mean =
            (waits.iter().map(|wait| wait.1).sum::<Duration>() - least) / (waits.len() as u32 - 1);
        report += &format!(
            "\nthe others waited most for rank {rank}: {mean:.1?} each, against its {least:.1?}"
        );
    }
    Some(report)
}

const REMEMBERED: usize = 4;

/// The latest calls, which are numbered from 1; `init` is call 0.
#[derive(Debug)]
pub(crate) struct History {
    calls: [Call; REMEMBERED],
    number: u64,
}

impl History {
    pub fn new() -> Self {
        Self { calls: [Call::bare(Collective::Init); REMEMBERED], number: 0 }
    }

    #[inline]
    pub fn begin(&mut self, call: &Call) {
        self.number += u64::from(call.collective != Collective::Init);
        self.calls[self.number as usize % REMEMBERED] = *call;
    }

    /// The number of the call in progress, or else of the last.
    #[inline]
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The call in progress, as errors begin: `all_reduce (call 41)`.
    pub fn current(&self) -> String {
        name_call(self.calls[self.number as usize % REMEMBERED].collective, self.number)
    }

    /// The calls before the one in progress, latest first.
    pub fn earlier(&self) -> String {
        let numbers = (1..self.number).rev().take(REMEMBERED - 1);
        let calls: Vec<_> = numbers
            .map(|n| format!("{} (call {n})", self.calls[n as usize % REMEMBERED]))
            .collect();
        if calls.is_empty() { "none".into() } else { calls.join(", ") }
    }
}

pub(crate) fn name_call(collective: Collective, number: u64) -> String {
    if number == 0 { collective.to_string() } else { format!("{collective} (call {number})") }
}
