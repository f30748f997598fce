//! One rank's part in a job: all its communicators, and whether the job has failed.
//!
//! It lists the open communicators, so that all can be closed at the end, and the closed ones, whose
//! resources wait until the other ranks have left too. That wait is why a drop needn't wait: a peer may
//! still be reading this rank's last NCCL transfer, or have a notice on its way.
//!
//! It also lists the *busy* links, which have messages under way or have been left. A wait on any
//! communicator keeps them all moving, since the awaited rank may first be waiting for one of them.

use std::any::Any;
use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::{
    AtomicBool, AtomicU8, AtomicUsize,
    Ordering::{Relaxed, SeqCst},
};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use allcomm_device::LaunchOrder;
use allcomm_types::process::Origin;
use allcomm_types::trace::{Recorder, Timing};
use allcomm_types::{Error, ErrorKind, lock};

use super::alarm::Alarm;
use super::control::{Control, Remains};
use super::link::Link;
use super::spares::Spares;
use crate::model::stats::Report;
use crate::sys::cleanup::Cleanup;
use crate::sys::losses::Losses;
use crate::sys::output::warn;
use crate::sys::timeline::Timeline;
use crate::transport::comm::Sweep;
use crate::transport::heartbeat::Heartbeat;

/// Another rank had an error in the call, and may go on.
const REFUSED: u8 = 1;
/// Another rank has left.
const ABANDONED: u8 = 2;

/// The most closed communicators that making or closing another looks at, so that dropping thousands is not quadratic.
const COLLECTED_AT_ONCE: usize = 16;

thread_local!(static MAKES_PROGRESS: Cell<bool> = const { Cell::new(true) });

/// The program's end of a communicator.
pub(crate) trait Closable: Send + Sync {
    /// Closes it, unless calls are running or queued. Returns whether it is closed.
    fn try_close(&self) -> bool;
    /// Ends those calls, and tells the other ranks why.
    fn give_up(&self, cause: &Error);
}

/// A communicator's blocking calls, and its link unless it is still being made.
pub(super) type Watched = (Weak<Heartbeat>, Weak<Link>);

struct Closed {
    link: Arc<Link>,
    _resources: Box<dyn Any + Send>,
}

/// Every call writes it, so the jobs of threads must not share a pair of cache lines.
#[repr(align(128))]
pub(crate) struct Job {
    /// Among all the job's ranks.
    pub rank: usize,
    pub ranks: usize,
    pub origin: Origin,
    pub cleanup: Arc<Cleanup>,
    pub recorder: Arc<Recorder>,
    pub alarm: Arc<Alarm>,
    pub timing: OnceLock<Timing>,
    pub timeline: OnceLock<Timeline>,
    pub report: Mutex<Report>,
    pub spares: Spares,
    /// The order in which this rank's started calls on device arrays reach the driver.
    pub launches: Arc<LaunchOrder>,
    /// A rank has timed out or died, so the job must end in failure whatever `main` returns.
    pub failure: OnceLock<Error>,
    pub losses: Arc<Losses>,
    /// How the latest call went: [`REFUSED`] or [`ABANDONED`] if it failed because of another rank.
    pub let_down: AtomicU8,
    /// The program may have reset its GPU by now, as many do before `MPI_Finalize`.
    pub gpu_may_be_gone: AtomicBool,
    /// What the watchdog has yet to take over.
    pub(super) to_watch: Mutex<Vec<Watched>>,
    open: Mutex<Vec<Weak<dyn Closable>>>,
    closed: Mutex<VecDeque<Closed>>,
    /// The closed communicators that may have stray transfers, and are freed once those have been taken.
    sweeps: Mutex<VecDeque<Sweep>>,
    busy: Mutex<Vec<Weak<Link>>>,
    /// The communicators that are being made, or whose links are not yet freed.
    unreleased: AtomicUsize,
}

impl Job {
    pub fn new(
        (rank, ranks): (usize, usize),
        recorder: Arc<Recorder>,
        alarm: Arc<Alarm>,
    ) -> Arc<Self> {
        Arc::new(Self {
            rank,
            ranks,
            origin: Origin::here(),
            cleanup: Arc::default(),
            recorder,
            alarm,
            timing: OnceLock::new(),
            timeline: OnceLock::new(),
            report: Mutex::default(),
            spares: Spares::default(),
            launches: Arc::default(),
            failure: OnceLock::new(),
            losses: Arc::new(Losses::of_rank(rank)),
            let_down: AtomicU8::new(0),
            gpu_may_be_gone: AtomicBool::new(false),
            to_watch: Mutex::default(),
            open: Mutex::default(),
            closed: Mutex::default(),
            sweeps: Mutex::default(),
            busy: Mutex::default(),
            unreleased: AtomicUsize::new(0),
        })
    }

    /// Notes whether an `error` that the program gets is another rank's doing.
    pub fn note(&self, error: &Error, is_refusal: bool) {
        if matches!(error.kind(), ErrorKind::PeerLeft | ErrorKind::PeerFailed) {
            self.let_down.store(if is_refusal { REFUSED } else { ABANDONED }, SeqCst);
        }
    }

    pub fn fail(&self, cause: &Error) {
        self.failure.get_or_init(|| cause.clone());
    }

    /// Has the watchdog time the blocking calls of `heartbeat`.
    pub fn watch(&self, heartbeat: &Arc<Heartbeat>, link: Weak<Link>) {
        let watched = (Arc::downgrade(heartbeat), link);
        push_weak(&self.to_watch, watched, |watched| watched.0.strong_count());
    }

    /// Keeps the job from ending while `make` makes a communicator.
    pub fn opening<T>(&self, make: impl FnOnce() -> T) -> T {
        self.unreleased.fetch_add(1, SeqCst);
        let made = make();
        self.unreleased.fetch_sub(1, SeqCst);
        made
    }

    /// Lists a communicator, which must later be [closed](Self::close) exactly once.
    pub fn open(&self, owner: Weak<dyn Closable>, link: &Arc<Link>) {
        self.collect(COLLECTED_AT_ONCE);
        self.sweep();
        self.adopt(link);
        push_weak(&self.open, owner, Weak::strong_count);
    }

    /// The same for one that another communicator owns, and will close.
    pub fn adopt(&self, link: &Arc<Link>) {
        self.watch(&link.comm.heartbeat, Arc::downgrade(link));
        self.unreleased.fetch_add(1, SeqCst);
    }

    /// Takes over a link that this rank has left.
    pub fn close(&self, link: Arc<Link>, resources: Box<dyn Any + Send>) {
        if let Some(error) = link.gave_up.get().filter(|_| !link.has_told.load(Relaxed)) {
            self.losses.add(error.clone().during("no call returned a communicator's error"));
        }
        self.register(&link, &mut link.control());
        let may_collect = link.comm.allows_this_thread();
        lock(&self.closed).push_back(Closed { link, _resources: resources });
        if may_collect {
            self.collect(COLLECTED_AT_ONCE);
        }
    }

    /// Lists `link`, whose `control` this is, as busy until it is found idle.
    #[inline]
    pub fn register(&self, link: &Arc<Link>, control: &mut Control) {
        if !std::mem::replace(&mut control.is_registered, true) {
            push_weak(&self.busy, Arc::downgrade(link), Weak::strong_count);
        }
    }

    /// For a thread that must not move device messages, which takes driver calls.
    pub fn leave_progress_to_others() {
        MAKES_PROGRESS.set(false);
    }

    /// Polls the busy links, and returns whether anything happened.
    pub fn progress(&self) -> bool {
        if !MAKES_PROGRESS.get() {
            return false;
        }
        let (Ok(mut busy), mut moved) = (self.busy.try_lock(), false) else { return false };
        busy.retain(|link| {
            let Some(link) = link.upgrade() else { return false };
            let Some(mut control) = link.try_control() else { return true };
            // Whoever waits on that link meets an error too.
            moved |= control.poll(false).unwrap_or(false);
            control.is_registered = control.needs_polling();
            control.is_registered
        });
        moved
    }

    /// Moves some of the sweeps on. Only a rank that makes a communicator needs MPI's old ones back, so a job
    /// that is about to end in its error sends nothing for this.
    fn sweep(&self) {
        let mut sweeps = lock(&self.sweeps);
        for _ in 0..COLLECTED_AT_ONCE.min(sweeps.len()) {
            let mut sweep = sweeps.pop_front().expect("it is not empty");
            if !sweep.advance() {
                sweeps.push_back(sweep);
            }
        }
    }

    /// Looks at up to `most` closed links, in turn, and frees those that every rank has left. Returns whether
    /// anything happened.
    pub fn collect(&self, most: usize) -> bool {
        let mut moved = false;
        let mut sweeps = Vec::new();
        let mut is_deserted = |link: &Link| {
            let mut control = link.control();
            let polled = control.poll(false);
            moved |= polled.as_ref().is_ok_and(|&moved| moved);
            // MPI can't be finalized without a rank, whether or not a call has missed it.
            let death = control.death().filter(|_| link.comm.switch().is_none());
            if let Some(cause) = control.timeout().or(death).or(polled.as_ref().err()) {
                self.fail(cause);
            }
            let Some(remains) = control.shut_if_deserted() else { return false };
            if control.reports_waits {
                lock(&self.report).waits = control.waits();
            }
            match remains {
                // SAFETY: its owner is closed, its channel is shut, and the callers are allowed threads.
                Remains::Nothing => unsafe { link.comm.free() },
                // SAFETY: as above, and every rank has had the same notices, so all sweep. The sweep is listed
                // only once the resources have been dropped, with their transfers.
                Remains::Strays => sweeps.extend(unsafe { link.comm.sweep() }),
                Remains::Unknown => {}
            }
            true
        };
        // Releasing GPU memory waits for the GPU, so it happens outside the lock.
        let mut deserted = Vec::new();
        let mut all = lock(&self.closed);
        for _ in 0..most.min(all.len()) {
            let closed = all.pop_front().expect("it is not empty");
            if is_deserted(&closed.link) { deserted.push(closed) } else { all.push_back(closed) }
        }
        drop(all);
        let count = deserted.len();
        drop(deserted);
        lock(&self.sweeps).extend(sweeps);
        self.unreleased.fetch_sub(count, SeqCst);
        moved
    }

    /// Closes the communicators that no call is using, and returns whether that is all of them.
    pub fn close_open(&self) -> bool {
        let owners: Vec<_> = lock(&self.open).iter().filter_map(Weak::upgrade).collect();
        owners.iter().filter(|owner| !owner.try_close()).count() == 0
    }

    /// Ends the communicators that calls are still using, and returns whether there were any.
    pub fn give_up_open(&self, cause: &Error) -> bool {
        let mut owners: Vec<_> = lock(&self.open).iter().filter_map(Weak::upgrade).collect();
        owners.retain(|owner| !owner.try_close());
        owners.iter().for_each(|owner| owner.give_up(cause));
        !owners.is_empty()
    }

    /// Ends all communicators, and fails the job.
    pub fn break_open(&self, cause: &Error) {
        self.fail(cause);
        let owners: Vec<_> = lock(&self.open).iter().filter_map(Weak::upgrade).collect();
        owners.iter().for_each(|owner| owner.give_up(cause));
    }

    /// Frees what is left of the closed links, once no rank polls any more.
    pub fn forsake(&self) {
        drop(std::mem::take(&mut *lock(&self.closed)));
    }

    /// Whether every communicator is closed and released.
    pub fn is_over(&self) -> bool {
        self.unreleased.load(SeqCst) == 0 && self.cleanup.is_done()
    }

    /// Whether the closed communicators have no message under way that another rank may be waiting for.
    pub fn owes_nothing(&self) -> bool {
        let is_idle = |closed: &Closed| closed.link.control().messages.is_idle();
        lock(&self.closed).iter().all(is_idle)
    }

    /// Adds this rank to the timeline, if one was asked for.
    pub fn write_timeline(&self) {
        let Some(timeline) = self.timeline.get() else { return };
        if let Err(error) = timeline.finish(self.rank, &self.recorder) {
            self.losses.add(error);
        }
    }

    /// Prints the statistics, if they were asked for.
    pub fn print_report(&self) {
        lock(&self.report).take().inspect(|report| warn(report));
    }
}

/// Adds to a list of weak references, and drops the dead ones before it grows. A `Weak` keeps its allocation, and
/// thousands of communicators can come and go between two looks at a list.
fn push_weak<T>(list: &Mutex<Vec<T>>, weak: T, strong_count: impl Fn(&T) -> usize) {
    let mut list = lock(list);
    if list.len() == list.capacity() {
        list.retain(|weak| strong_count(weak) > 0);
    }
    list.push(weak);
}

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Job(rank {})", self.rank)
    }
}
