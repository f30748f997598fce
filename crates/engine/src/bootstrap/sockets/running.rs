//! The jobs over sockets that a process has running, and their end when it exits.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once, OnceLock};
use std::time::{Duration, Instant};

use allcomm_types::process::Origin;
use allcomm_types::{Error, ErrorKind, Result, lock};

use crate::bootstrap::end::{self, Ending, EndingPoll};
use crate::model::mismatch::RankList;
use crate::model::placement::Placement;
use crate::progress::job::Job;
use crate::progress::waits::blame::{Blame, Stalled};
use crate::progress::waits::clock::Clock;
use crate::progress::waits::deadline::Deadline;
use crate::progress::waits::watchdog;
use crate::sys::limits::Limits;
use crate::sys::output::warn;
use crate::sys::{exit, interrupt};
use crate::transport::interface::{Group, Transport};
use crate::transport::sockets::switch::Switch;
use crate::transport::sockets::transport::SocketTransport;
use crate::transport::ucx::network::{ANSWER_TIME, UcxNetwork};
use crate::transport::ucx::transport::UcxTransport;

/// How long an exiting process waits for the others, except for them to take its messages. It may be failing, and they may
/// be waiting for its end.
const GRACE: Duration = Duration::from_secs(5);

/// How long a process waits for anything if it is known to be failing, since its launcher is about to end the job.
const GRACE_IN_FAILURE: Duration = Duration::from_secs(1);

/// The jobs that have yet to end.
static RUNNING: Mutex<Vec<Arc<Running>>> = Mutex::new(Vec::new());

/// The first failure of a job that has ended, and the first loss.
static PAST_FAILURE: OnceLock<Error> = OnceLock::new();
static PAST_LOSS: OnceLock<Error> = OnceLock::new();

/// The process is known to be on its way to a failure.
static IS_FAILING: AtomicBool = AtomicBool::new(false);

/// [`wind_down`] has met a loss, and has left the rest to [`finish_wind_down`].
static AWAITS_STATUS: AtomicBool = AtomicBool::new(false);

/// The process in which the first listener was made.
static ORIGIN: OnceLock<Origin> = OnceLock::new();

/// What connects a rank to the rest of its job.
pub(super) enum Connections {
    /// All ranks are on one node.
    Sockets(Arc<Switch>),
    Ucx(Arc<UcxNetwork>),
}

impl Connections {
    pub fn transport(&self, group: &Group) -> Box<dyn Transport> {
        match self {
            Self::Sockets(switch) => SocketTransport::boxed(switch, group),
            Self::Ucx(network) => UcxTransport::boxed(network, group),
        }
    }

    /// Makes sure that the next poll sees all that has arrived.
    fn catch_up(&self) {
        match self {
            Self::Sockets(switch) => switch.catch_up(),
            Self::Ucx(network) => network.serve(),
        }
    }
}

/// One job over sockets.
struct Running {
    job: Arc<Job>,
    connections: Connections,
    placement: Arc<Placement>,
    limits: Limits,
}

impl Running {
    /// Ends the job's use of UCX, once the other ranks have all that this one has sent. What is in a Unix socket outlives
    /// the process by itself.
    ///
    /// A rank that has been stopped, or is behind a slow link, gets as long as in any wait. In a process that is failing,
    /// it gets only the time for an answer.
    fn close_ucx(&self) {
        let Connections::Ucx(network) = &self.connections else { return };
        network.send_fences();
        let start = Instant::now();
        let mut deadline = Deadline::default();
        loop {
            let behind = network.await_fences(interrupt::PERIOD);
            let waited = start.elapsed();
            if behind.is_empty() || (is_failing(&running()) && waited > ANSWER_TIME) {
                break;
            }
            let stalled = Stalled::Exit { rank: self.job.rank };
            let blame = |_| {
                Blame::new(stalled, format!("its last transfers to reach {}", RankList(&behind)))
            };
            if let Err(error) =
                deadline.enforce(self.limits, waited, None, blame).and_then(|()| interrupt::check())
            {
                self.job.losses.add(error);
                break;
            }
        }
        network.close();
    }

    /// Keeps the job's failure or loss, if it has one, for the process's exit.
    fn record_outcome(&self) {
        if let Some(cause) = self.job.failure.get() {
            PAST_FAILURE.get_or_init(|| cause.clone());
            IS_FAILING.store(true, Relaxed);
        } else if let Some(loss) = self.job.losses.first() {
            PAST_LOSS.get_or_init(|| loss.clone());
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
    connections: Connections,
    placement: Arc<Placement>,
    limits: Limits,
) -> Result<()> {
    let running = Arc::new(Running { job, connections, placement, limits });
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
    running.close_ucx();
    running.record_outcome();
    if let Connections::Sockets(switch) = &running.connections {
        switch.shut();
    }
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
/// The process must exit with a failure: a job has seen a timeout or a death, or has lost data, or a signal has come. It
/// must call [`finish_wind_down`] first.
pub fn wind_down() -> Result<()> {
    wind_down_for(ExitStatus::Unknown)
}

/// Does what a failed [`wind_down`] could not do without knowing whether the program itself `has_succeeded`. If it has, and
/// the process fails only for lost data, this waits until the other ranks have left.
pub fn finish_wind_down(has_succeeded: bool) {
    if !AWAITS_STATUS.swap(false, Relaxed) {
        return;
    }
    let jobs = running();
    if has_succeeded && outlast_others(&jobs).is_err() {
        IS_FAILING.store(true, Relaxed);
    }
    disconnect(&jobs);
}

/// Has the process's exit call [`wind_down`], and fail if that does. It is for programs that have no runtime to do so.
pub fn end_at_exit() -> Result<()> {
    static HOOKED: Once = Once::new();
    check_origin()?;
    HOOKED.call_once(|| exit::wind_down_at_exit(on_process_exit));
    Ok(())
}

extern "C" fn on_process_exit(status: c_int, _: *mut c_void) {
    static HAS_RUN: AtomicBool = AtomicBool::new(false);
    if HAS_RUN.swap(true, Relaxed) {
        return;
    }
    IS_FAILING.fetch_or(status != 0, Relaxed);
    let exit_status = if status == 0 { ExitStatus::Success } else { ExitStatus::Failure };
    if let Err(cause) = wind_down_for(exit_status)
        && status == 0
    {
        warn(&format!("ending the job: {cause:?}"));
        exit::fail_at_exit();
    }
}

/// The status with which the program itself means to exit.
#[derive(Clone, Copy, PartialEq)]
enum ExitStatus {
    Success,
    Failure,
    /// A runtime such as Python's doesn't tell its exit handlers.
    Unknown,
}

fn wind_down_for(status: ExitStatus) -> Result<()> {
    let limit = if status == ExitStatus::Failure { GRACE_IN_FAILURE } else { Duration::MAX };
    let exiting = |running| Exiting { running, limit, deadline: Deadline::default() };
    let mut endings = Vec::from_iter(running().into_iter().map(exiting));
    let mut outcome = end::wind_down(&mut endings);
    let jobs = Vec::from_iter(endings.into_iter().map(|ending| ending.running));
    if outcome.is_ok()
        && !is_failing(&jobs)
        && let Some(loss) = first_loss(&jobs)
    {
        match status {
            ExitStatus::Success => outcome = outlast_others(&jobs),
            // A program that is failing must not wait for ranks that only its exit would end.
            ExitStatus::Failure => {}
            ExitStatus::Unknown => {
                AWAITS_STATUS.store(true, Relaxed);
                return Err(loss);
            }
        }
    }
    IS_FAILING.fetch_or(outcome.is_err(), Relaxed);
    disconnect(&jobs);
    outcome?;
    match PAST_FAILURE.get().or(PAST_LOSS.get()) {
        Some(failure) if has_own_jobs() => Err(failure.clone()),
        _ => Ok(()),
    }
}

fn is_failing(jobs: &[Arc<Running>]) -> bool {
    IS_FAILING.load(Relaxed) || jobs.iter().any(|running| running.job.failure.get().is_some())
}

fn first_loss(jobs: &[Arc<Running>]) -> Option<Error> {
    let past = PAST_LOSS.get().filter(|_| has_own_jobs()).cloned();
    past.or_else(|| jobs.iter().find_map(|running| running.job.losses.settle().cloned()))
}

/// Waits until the other ranks have left. It is for a process that will fail only for lost data: its launcher would end
/// them at its exit, and their work may be sound.
fn outlast_others(jobs: &[Arc<Running>]) -> Result<()> {
    // A job that still has a call under way can never be over. The watchdogs move the others on.
    let is_going_on = |running: &Arc<Running>| running.job.close_open() && !running.job.is_over();
    let mut clock = Clock::default();
    while !is_failing(jobs) && jobs.iter().any(is_going_on) {
        clock.tick();
        interrupt::check()?;
        clock.back_off();
    }
    Ok(())
}

fn disconnect(jobs: &[Arc<Running>]) {
    for running in jobs {
        running.job.losses.settle();
        running.close_ucx();
        running.record_outcome();
    }
}

/// A job whose process is exiting. The other ranks can go on without it, so it waits only for what they need of it.
struct Exiting {
    running: Arc<Running>,
    /// The longest that it waits for anything.
    limit: Duration,
    deadline: Deadline,
}

impl Exiting {
    /// Whether the other ranks need nothing more, or have had their time.
    fn is_free(&mut self, poll: EndingPoll) -> bool {
        let Running { job, placement, limits, .. } = &*self.running;
        if job.failure.get().is_some() || poll.waited > self.limit {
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
        self.running.connections.catch_up();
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
