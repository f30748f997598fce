//! Keeps watch over a communicator's work in streams, and ends it if it fails.
//!
//! Each call's work ends by writing a *ticket* to pinned memory, so following it takes no driver call. A thread looks
//! now and then, since the program may be blocked in the driver, waiting for a stream that waits for a lost rank. It
//! stays out of the driver, where it could be kept waiting for that same stream.

use std::sync::atomic::{
    AtomicBool, AtomicU32,
    Ordering::{Acquire, Relaxed, SeqCst},
};
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use allcomm_device::driver::has_reached;
use allcomm_device::{Device, Stream, Words};
use allcomm_types::{Error, ErrorKind, Result};

use super::nccl_handle::NcclHandle;
use super::signals::{Signals, members};
use super::slabs::Slabs;
use crate::model::mismatch::RankList;
use crate::progress::clock::Clock;
use crate::progress::deadline::Deadline;
use crate::progress::member::Member;
use crate::sys::output::warn;

const TICK: Duration = Duration::from_millis(100);

/// How long work that stands still is given once a rank has failed, in case it doesn't need that rank.
const ABANDONED: Duration = Duration::from_secs(1);

/// What the proxy, or a call that waits for the work, is given to report the deadline itself, which it does in more detail.
const HEAD_START: Duration = Duration::from_secs(3);

/// How long a rank that has seen a peer give up waits for its notice, which says why.
const NOTICE_MILLISECONDS: usize = 100;

/// The words after the ticket. The proxy's two have cache lines of their own.
const VERDICT: usize = 1;
pub(super) const READY: usize = 32;
pub(super) const OVER: usize = 64;

/// Whatever holds this keeps all that the work uses, as a graph does.
#[derive(Debug)]
pub(crate) struct Watch {
    member: Arc<Member>,
    /// The first is the ticket of the last call that is over.
    pub(super) words: Words,
    /// That of the last call that was enqueued.
    pub(super) issued: AtomicU32,
    /// The number of the proxy's last task.
    pub(super) tasks: AtomicU32,
    /// A call is waiting for the work, and will return its failure.
    pub(super) is_attended: AtomicBool,
    /// That call keeps the deadline itself.
    pub(super) is_timed: AtomicBool,
    pub(super) slabs: OnceLock<Arc<Slabs>>,
    pub(super) nccl: OnceLock<Arc<NcclHandle>>,
    /// It has no work, so asking about it only shows a GPU that has failed.
    idle: Stream,
    failure: OnceLock<Error>,
    has_spoken: AtomicBool,
}

/// Work that stands still. Times are counted in ticks, which leaves out any suspension of the whole job.
#[derive(Default)]
struct Stall {
    /// Where it stands.
    place: (u32, u32),
    waited: Duration,
    abandoned: Duration,
    deadline: Deadline,
}

impl Watch {
    pub(super) fn new(member: Arc<Member>, device: &Device) -> Result<Self> {
        let (issued, tasks, is_attended, is_timed, slabs, nccl, failure, has_spoken) =
            Default::default();
        let (words, idle) = (Words::new(device, 8 * OVER)?, device.new_stream()?);
        Ok(Self {
            member,
            words,
            issued,
            tasks,
            is_attended,
            is_timed,
            slabs,
            nccl,
            idle,
            failure,
            has_spoken,
        })
    }

    /// Starts the thread, which ends with the watch.
    pub(super) fn start(self: &Arc<Self>) -> Result<()> {
        let (watch, mut stall) = (Arc::downgrade(self), Stall::default());
        let run = move || {
            thread::sleep(TICK);
            while Weak::upgrade(&watch).map(|watch| watch.tick(&mut stall)).is_some() {
                thread::sleep(TICK);
            }
        };
        let spawned = thread::Builder::new().name("allcomm-stream".into()).spawn(run);
        spawned.map(drop).map_err(|error| Error::io("starting a thread", error))
    }

    /// Whether all that the host has enqueued is over. Graphs that the program launches itself don't count.
    #[inline]
    pub fn is_done(&self) -> bool {
        has_reached(self.words.at(0).load(Acquire), self.issued.load(Relaxed))
    }

    /// Fails, and ends the communicator, if some work has failed. The caller doesn't hold the link's control.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let Some(slabs) = self.slabs.get() else { return Ok(()) };
        let is_spoilt = self.words.at(VERDICT).load(Acquire) != 0;
        let spoilt =
            || Error::new(ErrorKind::PeerFailed, "a rank on another GPU gave up its enqueued work");
        let own = slabs.signals.check(self.member.comm().rank, &slabs.ranks);
        own.and_then(|()| if is_spoilt { Err(spoilt()) } else { Ok(()) }).map_err(|error| {
            // A peer that has let its stream go says why in its notice.
            let cause = (error.kind() == ErrorKind::PeerFailed).then(|| self.await_peers_failure());
            self.fail(cause.flatten().unwrap_or(error))
        })
    }

    /// Where the GPU writes anything but zero if a result has come from ranks that had given up.
    pub(super) fn verdict_word(&self) -> *mut u8 {
        self.words.on_device(VERDICT).cast()
    }

    /// Asks NCCL and the driver for errors, after which no ticket would come.
    pub fn health(&self) -> Result<()> {
        self.nccl.get().map_or(Ok(()), |nccl| nccl.health())?;
        self.idle.is_idle().map(drop)
    }

    /// The ranks that the work is known to be waiting for.
    fn awaited(&self) -> Vec<usize> {
        let Some(slabs) = self.slabs.get() else { return Vec::new() };
        members(slabs.signals.awaited().0).map(|peer| slabs.ranks[peer]).collect()
    }

    /// Reading packets may move device messages, so it is left to the watchdog, for the next time.
    fn peers_failure(&self) -> Option<Error> {
        let (Member { job, link, .. }, mut control) =
            (&*self.member, self.member.link.try_control()?);
        job.register(link, &mut control);
        job.alarm.ring();
        control.failure().cloned()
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

    /// Ends the communicator, lets its streams go, and returns the first cause.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        let cause = self.failure.get_or_init(|| error);
        // The others should hear the cause before a consequence. But a thread that has the lock may be waiting in the driver.
        let control = self.member.link.try_control();
        control.is_none().then(|| self.release());
        self.member.give_up(&mut control.unwrap_or_else(|| self.member.link.control()), cause);
        self.release();
        cause.clone()
    }

    fn release(&self) {
        self.slabs.get().inspect(|slabs| slabs.signals.release(self.member.comm().rank));
        self.nccl.get().inspect(|nccl| nccl.abort_in_background(&self.member.job.cleanup));
        self.words.at(OVER).store(self.tasks.load(SeqCst), SeqCst);
    }

    /// Prints a failure that no call has returned. The program may never make another, and use wrong results.
    fn speak(&self, error: &Error) {
        if !self.member.has_told() && !self.has_spoken.swap(true, Relaxed) {
            warn(&format!("rank {}: enqueued work failed: {error:?}", self.member.comm().rank));
        }
    }

    /// Waits until the work is over or has failed, for a communicator that is closing.
    pub fn see_out(&self) {
        let mut clock = Clock::default();
        while !self.is_done() && self.check().is_ok() {
            clock.rest();
            clock.tick();
            if let Some(Err(error)) = clock.is_napping().then(|| self.health()) {
                self.fail(error);
            }
        }
        if let Some(error) = self.check().err().filter(|_| !self.member.has_told()) {
            self.speak(&error);
            self.member.job.fail(&error);
        }
    }

    fn tick(&self, stall: &mut Stall) {
        if let Err(error) = self.check().and_then(|()| self.inspect(stall)) {
            let is_attended = self.is_attended.load(Relaxed);
            let error = self.fail(error);
            if !is_attended {
                self.speak(&error);
            }
        }
    }

    fn inspect(&self, stall: &mut Stall) -> Result<()> {
        let (slabs, nccl) = (self.slabs.get(), self.nccl.get());
        let (awaited, step) = slabs.map_or((0, 0), |slabs| slabs.signals.awaited());
        let [done, ready, over] = [0, READY, OVER].map(|word| self.words.at(word).load(Relaxed));
        let (place, awaits_proxy) = ((done, step.wrapping_add(over)), !has_reached(over, ready));
        if place != stall.place || awaited == 0 && self.is_done() {
            *stall = Stall { place, ..Stall::default() };
            return Ok(());
        }
        nccl.map_or(Ok(()), |nccl| nccl.health())?;
        if let Some(cause) = self.peers_failure() {
            stall.abandoned += TICK;
            return if stall.abandoned < ABANDONED { Ok(()) } else { Err(cause) };
        }
        // A stream that is busy with the program's own work is the other ranks' to time.
        if awaited == 0 && nccl.is_none() && !awaits_proxy {
            return Ok(());
        }
        stall.waited += TICK;
        let limits = self.member.settings.limits;
        let is_timed = self.is_timed.load(Relaxed) || awaits_proxy;
        let waited =
            stall.waited.saturating_sub(if is_timed { HEAD_START } else { Duration::ZERO });
        let Some(overdue) = stall.deadline.check(limits, waited, None)? else {
            return Ok(());
        };
        let (absent, limit) = (self.awaited(), overdue.limit);
        let whom = if absent.is_empty() {
            "the other ranks".into()
        } else {
            RankList(&absent).to_string()
        };
        match slabs.map(|slabs| &slabs.signals) {
            _ if !overdue.is_final && is_timed => Ok(()),
            _ if !overdue.is_final => {
                let rank = self.member.comm().rank;
                warn(&format!("rank {rank}: enqueued work has waited {limit:?} for {whom}"));
                Ok(())
            }
            // A kernel keeps its own deadline, and knows its call.
            Some(Signals::Kernels(_)) if awaited != 0 => Ok(()),
            _ => Err(Error::new(
                ErrorKind::Timeout,
                format!(
                    "enqueued work gave up after {limit:?} (ALLCOMM_TIMEOUT) of waiting for {whom}"
                ),
            )
            .blaming(absent)),
        }
    }
}
