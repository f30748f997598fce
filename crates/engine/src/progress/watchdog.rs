//! The watchdog, which acts for ranks that are not reading their own packets.
//!
//! It keeps notices and messages moving while the program is busy with other things: those in rings always,
//! and those on MPI where that allows a second thread.
//!
//! A blocking call into MPI or NCCL holds the caller's memory, so it can't return an error. The watchdog
//! answers liveness probes during such a call, reports what the call would have, and ends the job instead.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use allcomm_types::lock;

use super::deadline::{Deadline, Overdue, speaks};
use super::job::{Job, Watched};
use super::link::Link;
use crate::model::mismatch::RankList;
use crate::sys::exit::{abort, abort_on_panic};
use crate::sys::output::warn;
use crate::transport::heartbeat::Heartbeat;

/// How often blocking calls are looked at, and busy links at least.
const TICK: Duration = Duration::from_millis(100);

/// How often busy links are polled just after an operation has started or moved. It costs a rank that has no
/// core to spare about 1%. Later the period is a sixteenth of the time since.
const BRISK: Duration = Duration::from_millis(1);

/// How long a call that a rank has abandoned gets to return, in case it didn't need that rank.
const ABANDONED: Duration = Duration::from_secs(1);

/// Serves `jobs`, which share one alarm, on this thread until `is_over`.
pub(crate) fn run(jobs: &[Arc<Job>], is_over: impl Fn() -> bool) {
    abort_on_panic(|| serve(jobs, is_over));
}

fn serve(jobs: &[Arc<Job>], is_over: impl Fn() -> bool) {
    let alarm = &jobs[0].alarm;
    let mut watches = Vec::new();
    let mut stirred = None;
    let mut ticked = Instant::now();
    alarm.thread.get_or_init(thread::current);
    while !is_over() {
        let period =
            stirred.map_or(TICK, |stirred: Instant| (stirred.elapsed() / 16).clamp(BRISK, TICK));
        alarm.is_dozing.store(period > BRISK, SeqCst);
        thread::park_timeout(if alarm.has_rung.load(SeqCst) { BRISK } else { period });
        let has_rung = alarm.has_rung.swap(false, SeqCst);
        if jobs.iter().filter(|job| job.progress()).count() > 0 || has_rung {
            stirred = Some(Instant::now());
        }
        if ticked.elapsed() >= TICK {
            // A late tick keeps its place, unless the whole job was suspended.
            ticked = if ticked.elapsed() < 2 * TICK { ticked + TICK } else { Instant::now() };
            alarm.tick();
            for job in jobs {
                watches.extend(lock(&job.to_watch).drain(..).map(|watched| Watch {
                    watched,
                    counter: 0,
                    stall: Stall::default(),
                }));
            }
            watches.retain_mut(Watch::tick);
        }
    }
}

struct Watch {
    watched: Watched,
    counter: u64,
    stall: Stall,
}

/// One blocking call. Times are counted in ticks, which leaves out any suspension of the whole job.
#[derive(Default)]
struct Stall {
    waited: Duration,
    abandoned: Duration,
    deadline: Deadline,
}

impl Watch {
    /// Returns whether there is still something to watch.
    fn tick(&mut self) -> bool {
        let Some(heartbeat) = self.watched.0.upgrade() else { return false };
        let counter = heartbeat.counter();
        if counter % 2 == 0 || counter != self.counter {
            self.counter = counter;
            self.stall = Stall::default();
            return true;
        }
        let link = self
            .watched
            .1
            .upgrade()
            .filter(|link| link.comm.is_threaded() && !link.control().has_left());
        // If MPI fails here, the deadline still holds.
        let _ = link.as_ref().map(|link| link.control().poll(true));
        self.stall.tick(&heartbeat, link.as_deref());
        true
    }
}

impl Stall {
    fn tick(&mut self, heartbeat: &Heartbeat, link: Option<&Link>) {
        let end_job = |why: &str| {
            abort(
                1,
                &format!(
                    "{}: {why}; MPI and NCCL can't be interrupted, so the job ends",
                    heartbeat.current()
                ),
            )
        };
        self.waited += TICK;
        if let Some(cause) =
            link.and_then(|link| link.control().cause_missing(heartbeat.number()).cloned())
        {
            self.abandoned += TICK;
            if self.abandoned >= ABANDONED {
                end_job(&format!("{cause:?}"));
            }
            return;
        }
        let Ok(Some(Overdue { limit, is_final, silent })) =
            self.deadline.check(heartbeat.call_limits(), self.waited, link)
        else {
            return;
        };
        let whom = match silent.as_deref() {
            None => "a rank that is absent, or a network that has stalled".into(),
            Some([]) => "a transfer that every rank has entered".into(),
            Some(absent) => RankList(absent).to_string(),
        };
        if is_final {
            end_job(&format!(
                "Timeout: gave up after {limit:?} (ALLCOMM_TIMEOUT) of waiting for {whom}"
            ));
        }
        if link.zip(silent).is_none_or(|(link, absent)| speaks(&link.comm, &absent)) {
            warn(&format!("{}: MPI or NCCL has waited {limit:?} for {whom}", heartbeat.current()));
        }
    }
}
