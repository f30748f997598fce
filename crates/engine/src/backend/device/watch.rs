//! What is known of a communicator's work in streams, and what happens when it fails.
//!
//! Each call's work ends by writing a *ticket* to pinned memory, so following it takes no driver call. A call is *done* once
//! its ticket is written, and *confirmed* once no failure can have spoiled its result.
//!
//! Work that fails holds its stream until the watch *releases* it. Before that, the watch marks the streams in the GPU's
//! ledger, fails the other communicators that have work there, and tells the other ranks. If code that is not ours could
//! read the wrong results, the process ends instead.

use std::sync::atomic::{
    AtomicBool, AtomicU32,
    Ordering::{AcqRel, Acquire, Relaxed, SeqCst},
};
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use allcomm_device::driver::has_reached;
use allcomm_device::ledger::{Failure, Ledger, Verdict, Watched};
use allcomm_device::{Device, Stream, Words};
use allcomm_types::{Error, ErrorKind, Result};

use super::lease::{self, Lease};
use super::nccl_handle::NcclHandle;
use super::signals::Signals;
use super::slabs::Slabs;
use crate::model::outcome::Severity;
use crate::progress::leaving::peers::Waiting;
use crate::progress::link::Link;
use crate::progress::member::Member;
use crate::progress::waits::clock::Clock;
use crate::sys::output::warn;

/// How long a rank that has seen a peer give up waits for its notice, which says why.
const NOTICE_MILLISECONDS: usize = 100;

/// How long a rank tries to send its own notice, which takes a lock that a thread may hold while it waits in the driver.
const SENDING_MILLISECONDS: usize = 3000;

/// Why a failure ends the process.
const IS_EXPOSED: &str = "other code could read its results, so the process ends. To get the error instead, set \
    will_synchronize, and call synchronize before you trust a result";
const LACKS_THREADS: &str = "without MPI_THREAD_MULTIPLE the other ranks could take what an aborted NCCL sends for a \
    result, so the process ends. To get the error instead, start MPI with that level on every rank";
const IS_UNANNOUNCED: &str = "the other ranks could not be told, and could take what an aborted NCCL sends for a \
    result, so the process ends";

/// How long the peers' watchmen get to see a failure in shared memory, before this rank's stream lets theirs go on.
const FLAGS_GRACE: Duration = Duration::from_millis(400);

/// MPI may need a few turns to deliver a packet that has arrived.
const POLLS_TO_HEAR: usize = 4;

/// The words of the ticket, and of `ipc+nccl`'s verdict. The proxy's two have cache lines of their own.
pub(crate) const DONE: usize = 0;
const VERDICT: usize = 1;
pub(crate) const READY: usize = 32;
pub(crate) const OVER: usize = 64;

/// Whatever holds this keeps all that the work uses, as a graph does.
#[derive(Debug)]
pub(crate) struct Watch {
    pub(crate) member: Arc<Member>,
    pub(crate) words: Words,
    /// The ticket of the last call that was enqueued.
    pub(crate) issued: AtomicU32,
    /// The ticket of the last call that is confirmed.
    confirmed: AtomicU32,
    /// The number of the proxy's last task.
    pub(crate) tasks: AtomicU32,
    /// A call that is waiting for the work keeps the deadline itself.
    pub(crate) is_timed: AtomicBool,
    pub(crate) slabs: OnceLock<Arc<Slabs>>,
    pub(crate) nccl: OnceLock<Arc<NcclHandle>>,
    /// Set on the routes where only a notice shows that a peer has given up.
    pub(crate) lease: OnceLock<Lease>,
    /// Each graph that the program has captured itself holds a clone.
    pub(crate) own_graphs: Arc<()>,
    /// How the ledger knows this watch.
    pub(crate) id: Weak<dyn Watched>,
    this: Weak<Self>,
    /// It has no work, so asking about it only shows a GPU that has failed.
    idle: Stream,
    failure: OnceLock<Arc<Failure>>,
    /// Whether the notice of the failure has been sent.
    has_told_peers: AtomicBool,
    is_released: AtomicBool,
    /// Whether `synchronize` has returned an error, which may have been before the work failed.
    is_synchronized: AtomicBool,
    /// The program has dropped the communicator, and so can no longer call `synchronize`.
    is_closed: AtomicBool,
}

impl Watch {
    pub(crate) fn new(member: Arc<Member>, device: &Device) -> Result<Arc<Self>> {
        let words = Words::new(device, 8 * OVER)?;
        let idle = device.new_stream()?;
        Ok(Arc::new_cyclic(|this: &Weak<Self>| Self {
            member,
            words,
            issued: AtomicU32::new(0),
            confirmed: AtomicU32::new(0),
            tasks: AtomicU32::new(0),
            is_timed: AtomicBool::new(false),
            slabs: OnceLock::new(),
            nccl: OnceLock::new(),
            lease: OnceLock::new(),
            own_graphs: Arc::new(()),
            id: this.clone(),
            this: this.clone(),
            idle,
            failure: OnceLock::new(),
            has_told_peers: AtomicBool::new(false),
            is_released: AtomicBool::new(false),
            is_synchronized: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        }))
    }

    #[inline]
    pub(crate) fn ledger(&self) -> &Ledger {
        self.idle.device().ledger()
    }

    /// The ticket of the last call that is done.
    #[inline]
    pub(crate) fn done(&self) -> u32 {
        self.words.at(DONE).load(Acquire)
    }

    /// Whether all that the host has enqueued is done. Graphs that the program launches itself don't count.
    #[inline]
    pub fn is_done(&self) -> bool {
        has_reached(self.done(), self.issued.load(Relaxed))
    }

    /// Whether all that the host has enqueued is confirmed.
    pub fn is_settled(&self) -> bool {
        matches!(self.verdict(Some(self.issued.load(Relaxed))), Verdict::Right)
    }

    #[inline]
    pub(crate) fn has_own_graphs(&self) -> bool {
        Arc::strong_count(&self.own_graphs) > 1
    }

    #[inline]
    pub(crate) fn confirm_up_to(&self, ticket: u32) {
        let advance = |confirmed| (!has_reached(confirmed, ticket)).then_some(ticket);
        let _ = self.confirmed.fetch_update(AcqRel, Acquire, advance);
    }

    /// Takes the confirmed calls out of the ledger.
    pub(crate) fn retire(&self) {
        self.ledger().retire(&self.id, self.confirmed.load(Acquire));
    }

    /// For a call that has found the work done: whether that is confirmed. If not, the next try will tell.
    #[inline]
    pub(crate) fn confirm(&self) -> Result<bool> {
        let ticket = if self.has_own_graphs() { None } else { Some(self.issued.load(Relaxed)) };
        match self.verdict(ticket) {
            Verdict::Right | Verdict::Running => Ok(true),
            Verdict::Unconfirmed => self.listen().map(|()| false),
            Verdict::Failed(failure) => Err(failure.error.clone()),
        }
    }

    /// Comes before a launch, so that its result will seldom have to wait for a renewal.
    #[inline]
    pub(crate) fn keep_lease(&self) -> Result<()> {
        if self.lease.get().is_some_and(Lease::is_expiring) { self.listen() } else { Ok(()) }
    }

    /// Renews the lease, or fails if a rank has. It is for a thread that is making one of the communicator's calls.
    #[cold]
    fn listen(&self) -> Result<()> {
        let Some(lease) = self.lease.get() else { return Ok(()) };
        let began = Instant::now();
        let mut link = self.member.link();
        for _ in 0..POLLS_TO_HEAR {
            link.poll(Waiting::Not)?;
        }
        if let Some(cause) = link.failure() {
            return Err(cause.clone());
        }
        lease.renew(began);
        Ok(())
    }

    /// Fails if the GPU or a peer has written that some work was given up.
    #[inline]
    fn check_signals(&self) -> Result<()> {
        let Some(slabs) = self.slabs.get() else { return Ok(()) };
        slabs.signals.check(self.member.comm().rank, &slabs.ranks)?;
        if self.words.at(VERDICT).load(Acquire) != 0 {
            let message = "a rank on another GPU gave up its enqueued work";
            return Err(Error::new(ErrorKind::PeerFailed, message));
        }
        Ok(())
    }

    /// Fails, and ends the communicator, if some work has failed. The caller doesn't hold the link's lock.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.error.clone());
        }
        self.check_signals().map_err(|error| {
            // A peer that has given up says why in its notice.
            let cause = (error.kind() == ErrorKind::PeerFailed).then(|| self.await_peers_failure());
            self.fail(cause.flatten().unwrap_or(error))
        })
    }

    /// Where the GPU writes anything but zero if a result has come from ranks that had given up.
    pub(crate) fn verdict_word(&self) -> *mut u8 {
        self.words.on_device(VERDICT).cast()
    }

    /// Asks NCCL and the driver for errors, after which no ticket would come.
    pub fn health(&self) -> Result<()> {
        self.nccl.get().map_or(Ok(()), |nccl| nccl.health())?;
        self.idle.is_idle().map(drop)
    }

    /// Reading packets may move device messages, so it is left to the watchdog, for the next time.
    pub(crate) fn peers_failure(&self) -> Option<Error> {
        let mut link = self.member.try_link()?;
        self.member.keep_polling(&mut link);
        self.member.job.alarm.ring();
        link.failure().cloned()
    }

    #[cold]
    fn await_peers_failure(&self) -> Option<Error> {
        (0..NOTICE_MILLISECONDS).find_map(|_| {
            self.peers_failure().or_else(|| {
                thread::sleep(Duration::from_millis(1));
                None
            })
        })
    }

    /// Ends the communicator, has its streams released, and returns the first cause.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        let candidate = Arc::new(Failure {
            error,
            will_synchronize: self.member.settings.will_synchronize,
            is_heard: AtomicBool::new(false),
            is_synchronized: AtomicBool::new(self.is_synchronized.load(Relaxed)),
        });
        let failure = self.failure.get_or_init(|| candidate.clone());
        if Arc::ptr_eq(failure, &candidate) {
            self.contain(failure);
        } else if self.is_released.load(Acquire) {
            // A peer's late flag can undo a release.
            self.release();
        }
        failure.error.clone()
    }

    /// Makes sure that nobody will take the work's results for right, and then releases its streams.
    fn contain(&self, failure: &Arc<Failure>) {
        let cause = &failure.error;
        let damage = self.ledger().fail(&self.id, self.confirmed.load(Acquire), failure);
        if let Some(nccl) = self.nccl.get() {
            nccl.condemn();
        }
        // The others should hear the cause before a consequence. But a thread that has the lock may be waiting in the driver.
        if let Some(mut link) = self.member.try_link() {
            self.tell_peers(&mut link, cause);
        }
        if let Some(slabs) = self.slabs.get() {
            slabs.signals.announce_failure(self.member.comm().rank);
        }
        let will_be_asked = failure.will_synchronize && !self.is_closed.load(Relaxed);
        // The ledger forgets a stream that is dropped, but a graph that was captured there can be launched on any other.
        if (damage.is_exposed || self.has_own_graphs()) && !will_be_asked {
            self.end_process(cause, IS_EXPOSED);
        }
        if self.nccl_lease().is_some_and(|lease| !lease.do_notices_travel) {
            self.end_process(cause, LACKS_THREADS);
        }
        let behind: Vec<_> = damage.behind.iter().filter_map(Weak::upgrade).collect();
        self.release_after_grace(&behind);
        for other in &behind {
            other.fail_behind(cause);
        }
        if !self.has_told_peers.load(Acquire) {
            self.tell_peers(&mut self.member.link(), cause);
        }
    }

    fn tell_peers(&self, link: &mut Link, cause: &Error) {
        self.member.give_up(link, cause);
        self.has_told_peers.store(true, SeqCst);
    }

    /// The lease, if this rank has NCCL kernels that send to other ranks.
    fn nccl_lease(&self) -> Option<&Lease> {
        self.nccl.get().and(self.lease.get())
    }

    /// How long the streams must stay held, so that no other rank goes on with wrong data before it knows of the failure.
    fn grace(&self, has_work_behind: bool) -> Duration {
        if has_work_behind || self.lease.get().is_some() {
            return lease::grace(self.member.job.ranks.max(self.member.comm().size()));
        }
        match self.slabs.get().map(|slabs| &slabs.signals) {
            Some(Signals::Flags(_)) => FLAGS_GRACE,
            // Kernels that give up take their peers' kernels with them, and a proxy sends nothing after a failure.
            Some(Signals::Kernels(_)) | None => Duration::ZERO,
        }
    }

    /// It doesn't go through MPI, which can take longer to end a process than the other ranks hold their streams.
    fn end_process(&self, cause: &Error, why: &str) -> ! {
        warn(&format!("rank {}: enqueued work failed: {cause:?}; {why}", self.member.job.rank));
        // SAFETY: `_exit` runs none of the process's code, and so needs nothing of it.
        unsafe { libc::_exit(1) }
    }

    /// The grace starts once this communicator, and those with work `behind` its own, have sent their notices.
    fn release_after_grace(&self, behind: &[Arc<dyn Watched>]) {
        let grace = self.grace(!behind.is_empty());
        if grace.is_zero() {
            return self.release();
        }
        let this = self.this.upgrade().expect("a watch that is being dropped doesn't fail");
        let behind = behind.to_vec();
        self.member.job.cleanup.in_background(move || {
            let cause = &this.failure.get().expect("only work that has failed is released").error;
            this.await_own_notice(cause);
            for other in &behind {
                other.await_own_notice(cause);
            }
            thread::sleep(grace);
            this.release();
        });
    }

    fn release(&self) {
        if let Some(slabs) = self.slabs.get() {
            slabs.signals.release();
        }
        if let Some(nccl) = self.nccl.get() {
            nccl.abort_in_background(&self.member.job.cleanup);
        }
        self.words.at(OVER).store(self.tasks.load(SeqCst), SeqCst);
        self.is_released.store(true, SeqCst);
    }

    /// Waits until work that has failed no longer holds its streams. It returns at once if none has.
    pub(crate) fn await_release(&self) {
        while self.failure.get().is_some() && !self.is_released.load(Acquire) {
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Notes that a call is returning the error that has ended the communicator.
    #[cold]
    pub fn note_heard(&self) {
        if let Some(failure) = self.failure.get() {
            failure.is_heard.store(true, Relaxed);
        }
    }

    /// Notes that `synchronize` is returning it.
    #[cold]
    pub fn note_synchronized(&self) {
        self.is_synchronized.store(true, SeqCst);
        if let Some(failure) = self.failure.get() {
            failure.is_heard.store(true, Relaxed);
            failure.is_synchronized.store(true, Relaxed);
        }
    }

    /// Notes that the program has dropped the communicator.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    /// Waits until the work is confirmed or has failed, for a communicator that is closing.
    pub fn see_out(&self) {
        let mut clock = Clock::default();
        while self.check().is_ok() && !self.is_settled() {
            clock.rest();
            clock.tick();
            // The watchdog of ranks that are threads ends with them, and so may no longer read the packets.
            if clock.is_napping()
                && let Err(error) = self.health().and_then(|()| self.keep_lease())
            {
                self.fail(error);
            }
        }
        self.retire();
        let Some(failure) = self.failure.get() else { return };
        // The job fails if the link has given up and the program was never told, which a read may have done.
        self.member.give_up(&mut self.member.link(), &failure.error);
        if failure.is_heard.load(Relaxed) && !self.member.is_failure_reported() {
            self.member.note_reported(&failure.error, Severity::Broken);
        }
    }
}

impl Watched for Watch {
    #[inline]
    fn verdict(&self, ticket: Option<u32>) -> Verdict {
        // A failure shows before any ticket that it has spoiled, so the ticket is read first.
        let done = self.done();
        let failure = self.failure.get();
        let is_sound = failure.is_none() && self.check_signals().is_ok();
        let is_trusted = is_sound && self.lease.get().is_none_or(Lease::is_valid);
        if is_trusted {
            self.confirm_up_to(done);
        }
        let confirmed = self.confirmed.load(Acquire);
        if ticket.is_some_and(|ticket| has_reached(confirmed, ticket)) {
            return Verdict::Right;
        }
        if let Some(failure) = failure {
            return Verdict::Failed(failure.clone());
        }
        let has_nothing_new = is_sound && ticket.is_some() && has_reached(confirmed, done);
        if is_trusted || has_nothing_new { Verdict::Running } else { Verdict::Unconfirmed }
    }

    fn fail_behind(&self, cause: &Error) {
        // Its ranks are numbered in the other communicator.
        let message = format!("another communicator's work in the same stream failed: {cause}");
        self.fail(Error::new(cause.kind(), message));
    }

    fn await_own_notice(&self, cause: &Error) {
        for _ in 0..SENDING_MILLISECONDS {
            if self.has_told_peers.load(Acquire) {
                return;
            }
            thread::sleep(Duration::from_millis(1));
        }
        // The other routes show a failure in the memory that the ranks share, or send nothing after it.
        if self.nccl_lease().is_some() {
            self.end_process(cause, IS_UNANNOUNCED);
        }
    }
}
