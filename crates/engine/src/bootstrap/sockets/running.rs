//! The jobs over sockets that a process has running, and their end when it exits.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use allcomm_types::process::Origin;
use allcomm_types::{Error, ErrorKind, Result, lock};

use crate::bootstrap::end::{self, Ending, EndingPoll};
use crate::model::placement::Placement;
use crate::progress::job::Job;
use crate::progress::waits::blame::{Blame, Stalled};
use crate::progress::waits::deadline::Deadline;
use crate::progress::waits::watchdog;
use crate::sys::interrupt;
use crate::sys::limits::Limits;
use crate::sys::output::warn;
use crate::transport::sockets::switch::Switch;

/// How long an exiting process waits for the others, except for them to take its messages. It may be failing, and they may
/// be waiting for its end.
const GRACE: Duration = Duration::from_secs(5);

/// The jobs that have yet to end.
static RUNNING: Mutex<Vec<Arc<Running>>> = Mutex::new(Vec::new());

/// The first failure or loss of a job that has ended.
static PAST_FAILURE: OnceLock<Error> = OnceLock::new();

/// The process in which the first listener was made.
static ORIGIN: OnceLock<Origin> = OnceLock::new();

/// One job over sockets.
struct Running {
    job: Arc<Job>,
    switch: Arc<Switch>,
    placement: Arc<Placement>,
    limits: Limits,
}

impl Running {
    /// Keeps the job's failure or loss, if it has one, for the process's exit.
    fn record_outcome(&self) {
        if let Some(cause) = self.job.failure.get().or(self.job.losses.first()) {
            PAST_FAILURE.get_or_init(|| cause.clone());
        }
    }
}

/// Fails in a forked child of a process that has used sockets.
pub(super) fn check_origin() -> Result<()> {
    ORIGIN.get_or_init(Origin::here).check()
}

/// Whether this process has used sockets itself. A forked child has no jobs, and may have their lock held for ever.
fn has_own_jobs() -> bool {
    ORIGIN.get().is_some_and(|origin| !origin.is_inherited())
}

fn running() -> Vec<Arc<Running>> {
    if has_own_jobs() { lock(&RUNNING).clone() } else { Vec::new() }
}

/// Returns true the first time that it is called in a process.
pub(super) fn take_first_turn() -> bool {
    static IS_TAKEN: AtomicBool = AtomicBool::new(false);
    !IS_TAKEN.swap(true, Relaxed)
}

/// Lists a job, and starts its watchdog. That ends the job once every rank has left all its communicators.
pub(super) fn watch(
    job: Arc<Job>,
    switch: Arc<Switch>,
    placement: Arc<Placement>,
    limits: Limits,
) -> Result<()> {
    let running = Arc::new(Running { job, switch, placement, limits });
    lock(&RUNNING).push(running.clone());
    let spawned = watchdog::thread_builder().spawn(move || serve(&running));
    spawned.map(drop).map_err(|error| Error::io("starting the watchdog thread", error))
}

fn serve(running: &Arc<Running>) {
    let job = &running.job;
    watchdog::run(std::slice::from_ref(job), || {
        job.collect(usize::MAX);
        job.is_over()
    });
    job.write_reports();
    running.record_outcome();
    running.switch.shut();
    lock(&RUNNING).retain(|other| !Arc::ptr_eq(other, running));
}

/// Ends all the process's communicators over sockets, and tells the other ranks that this one `failed` in that way.
pub(crate) fn fail(failed: &str) {
    for running in running() {
        running.job.break_open(&Error::new(ErrorKind::Io, failed));
    }
}

/// At the process's exit: closes the communicators that have no MPI, and waits until the other ranks need nothing more
/// from this one.
///
/// # Errors
/// The process must exit with a failure: a job has seen a timeout or a death, or has lost data, or a signal has come.
pub fn wind_down() -> Result<()> {
    let exiting = |running| Exiting { running, deadline: Deadline::default() };
    let mut endings = Vec::from_iter(running().into_iter().map(exiting));
    end::wind_down(&mut endings)?;
    for ending in &endings {
        ending.running.record_outcome();
    }
    match PAST_FAILURE.get() {
        Some(failure) if has_own_jobs() => Err(failure.clone()),
        _ => Ok(()),
    }
}

/// A job whose process is exiting. The other ranks can go on without it, so it waits only for what they need of it.
struct Exiting {
    running: Arc<Running>,
    deadline: Deadline,
}

impl Exiting {
    /// Whether the other ranks need nothing more, or have had their time.
    fn is_free(&mut self, poll: EndingPoll) -> bool {
        let Running { job, placement, limits, .. } = &*self.running;
        if job.failure.get().is_some() {
            return true;
        }
        if job.owes_nothing() {
            // Other ranks' kernels may be reading this one's memory until they have closed too.
            let is_released =
                if placement.has_device() { job.is_over() } else { job.cleanup.is_done() };
            return (poll.is_closed && is_released) || poll.waited > GRACE;
        }
        let stalled = Stalled::Exit { rank: job.rank };
        let blame = |_| Blame::new(stalled, "its messages to be taken".into());
        let Err(timeout) = self.deadline.enforce(*limits, poll.waited, None, blame) else {
            return false;
        };
        warn(&timeout.to_string());
        job.fail(&timeout);
        true
    }
}

impl Ending for Exiting {
    fn job(&self) -> &Job {
        &self.running.job
    }

    /// A close notice that is still in its socket may say that a message of this rank's was never received.
    fn catch_up(&self) {
        self.running.switch.catch_up();
    }

    fn may_end(&mut self, poll: EndingPoll) -> Result<bool> {
        if self.is_free(poll) {
            return Ok(true);
        }
        interrupt::check()?;
        Ok(false)
    }

    fn give_up_rest(&self) {
        let job = self.job();
        let cause = Error::new(ErrorKind::Io, "it has exited with calls under way");
        if job.give_up_open(&cause) && job.failure.get().is_none() {
            job.losses.add(cause);
        }
    }
}
