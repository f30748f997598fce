//! Which streams hold communicators' work that is not yet known to be right, and which hold work that has failed.
//!
//! When enqueued work fails, its stream goes on with wrong data, and CUDA knows of no error. So each GPU has a ledger, in
//! which the engine enters the work that it leaves in a stream. Every read of ours consults the ledger after its copy.
//!
//! A failure belongs to the stream, since any later work there may have used the wrong data. A stream of ours keeps it
//! for good. The default stream and other libraries' streams can't be replaced, so they keep it only until the
//! communicator's `synchronize` has returned it.
//!
//! A stream is *private* while it is ours, and neither its handle nor the address of an array on it has been handed out.
//! Only then is every read one of ours.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use allcomm_types::{Error, Result, lock};

use crate::driver::{RawStream, has_reached};

/// The time between two looks at work that is [unconfirmed](WorkState::Unconfirmed).
const CONFIRMATION_POLL: Duration = Duration::from_millis(1);

/// One communicator's work in streams. Its calls are numbered by tickets, and end in that order.
pub trait Watched: Send + Sync {
    /// What has become of the calls up to `ticket`, or with none of the graphs that the program launches itself. It
    /// waits for nothing, and takes no lock.
    fn verdict(&self, ticket: Option<u32>) -> WorkState;

    /// Ends the communicator, whose work lies in a stream behind work that has failed.
    fn fail_behind(&self, cause: &Error);

    /// Waits until the other ranks have been sent the notice of a failure with this `cause`. If that takes too long, and
    /// the work could send them wrong data unnoticed, the process ends.
    fn await_own_notice(&self, cause: &Error);
}

/// What is known of some work.
#[derive(Debug)]
pub enum WorkState {
    /// It is over, and its results are right.
    Right,
    /// Some of it has yet to run, and what has run is right.
    Running,
    /// Some of it has run, but another rank may have failed meanwhile. That will soon be known.
    Unconfirmed,
    /// Its results may be wrong.
    Failed(Arc<WorkFailure>),
}

/// Why a communicator's work has failed, and what the program knows of that.
#[derive(Debug)]
pub struct WorkFailure {
    /// The cause.
    pub error: Error,
    /// Whether the program has promised to call `synchronize` before it trusts a result.
    pub will_synchronize: bool,
    /// Whether a read or a call has returned the error.
    pub is_heard: AtomicBool,
    /// Whether the communicator's `synchronize` has returned the error.
    pub is_synchronized: AtomicBool,
}

/// The kind of work that an entry stands for.
#[derive(Clone, Debug)]
pub enum WorkKind {
    /// The call with this ticket, which has not returned, and so can return a failure itself.
    Call(u32),
    /// The calls up to this ticket, which have returned.
    Results(u32),
    /// A graph that the program has captured itself, and may launch at any time while it holds this object,
    /// which otherwise only its communicator does.
    Graph(Weak<()>),
}

impl WorkKind {
    fn is_over(&self, confirmed: u32) -> bool {
        match self {
            Self::Call(ticket) | Self::Results(ticket) => has_reached(confirmed, *ticket),
            Self::Graph(graph) => graph.strong_count() <= 1,
        }
    }
}

/// What a failure has reached.
#[derive(Default)]
pub struct Damage {
    /// Whether code that is not ours could read wrong results.
    pub is_exposed: bool,
    /// The other communicators that have work in the same streams.
    pub behind: Vec<Weak<dyn Watched>>,
}

/// When a communicator last found no other's work in its streams. It spares the next calls on them the lock, which the
/// threads of all ranks on the GPU share.
#[derive(Debug, Default)]
pub struct Clearance {
    streams: Vec<RawStream>,
    /// The serial of the newest entry at the time.
    serial: u64,
}

/// One kind of one communicator's work, in one stream.
#[derive(Clone)]
struct LedgerEntry {
    /// A number that is higher for later entries.
    serial: u64,
    stream: RawStream,
    work: Weak<dyn Watched>,
    pending: WorkKind,
    /// The work's failure, which is kept here since it outlives its communicator.
    failure: Option<Arc<WorkFailure>>,
}

impl LedgerEntry {
    fn verdict(&self) -> WorkState {
        if let Some(failure) = &self.failure {
            return WorkState::Failed(failure.clone());
        }
        match (self.work.upgrade(), &self.pending) {
            (Some(work), WorkKind::Results(ticket)) => work.verdict(Some(*ticket)),
            (Some(work), WorkKind::Graph(graph)) if graph.strong_count() > 1 => work.verdict(None),
            _ => WorkState::Right,
        }
    }

    fn holds_results(&self) -> bool {
        !matches!(self.pending, WorkKind::Call(_))
    }
}

/// Who can read the arrays of a stream that we have made.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ownership {
    /// Only our own code can.
    Private,
    /// Other code has the stream's handle, or an array's address.
    HandedOut,
}

/// The part of a ledger that is behind its lock.
#[derive(Default)]
struct Contents {
    entries: Vec<LedgerEntry>,
    next_serial: u64,
    /// The streams that we made for the program.
    ours: HashMap<RawStream, Ownership>,
}

impl Contents {
    /// Adds `entry`, or brings the one of its stream, its work and its kind up to date.
    fn enter(&mut self, entry: LedgerEntry) {
        let same = self.entries.iter_mut().find(|known| {
            known.stream == entry.stream
                && known.work.ptr_eq(&entry.work)
                && std::mem::discriminant(&known.pending) == std::mem::discriminant(&entry.pending)
        });
        let Some(known) = same else {
            self.next_serial += 1;
            self.entries.push(LedgerEntry { serial: self.next_serial, ..entry });
            return;
        };
        let is_older = matches!(
            (&known.pending, &entry.pending),
            (WorkKind::Results(known), WorkKind::Results(new)) if has_reached(*known, *new)
        );
        if !is_older {
            known.pending = entry.pending;
        }
        known.failure = known.failure.take().or(entry.failure);
    }
}

/// One GPU's record of the work that communicators have left in its streams.
#[derive(Default)]
pub struct Ledger {
    /// Whether there are any entries. It spares a program that enqueues nothing the lock.
    has_entries: AtomicBool,
    /// The serial of the newest entry.
    serial: AtomicU64,
    contents: Mutex<Contents>,
}

impl Ledger {
    #[inline]
    fn is_empty(&self) -> bool {
        !self.has_entries.load(Ordering::Acquire)
    }

    fn update<T>(&self, change: impl FnOnce(&mut Contents) -> T) -> T {
        let mut contents = lock(&self.contents);
        let value = change(&mut contents);
        self.has_entries.store(!contents.entries.is_empty(), Ordering::Release);
        self.serial.store(contents.next_serial, Ordering::Release);
        value
    }

    /// Whether `streams` are those of the `clearance`, and no stream has had a new entry since.
    #[inline]
    pub fn is_still_clear(&self, streams: &[RawStream], clearance: &Clearance) -> bool {
        clearance.serial == self.serial.load(Ordering::Acquire) && clearance.streams == streams
    }

    /// Notes that `streams` hold some of `work`.
    pub fn enter(&self, streams: &[RawStream], work: &Weak<dyn Watched>, pending: WorkKind) {
        self.update(|contents| {
            for &stream in streams {
                let pending = pending.clone();
                contents.enter(LedgerEntry {
                    serial: 0,
                    stream,
                    work: work.clone(),
                    pending,
                    failure: None,
                });
            }
        });
    }

    /// Checks the call with `ticket`, before it is launched. If other communicators' work is in its `streams`, this fails
    /// where that has failed, and makes sure that a later failure reaches the call.
    #[inline]
    pub fn admit(
        &self,
        streams: &[RawStream],
        work: &Weak<dyn Watched>,
        ticket: u32,
        clearance: &mut Clearance,
    ) -> Result<()> {
        if self.is_empty() || self.is_still_clear(streams, clearance) {
            return Ok(());
        }
        let is_ahead =
            |entry: &LedgerEntry| streams.contains(&entry.stream) && !entry.work.ptr_eq(work);
        let contents = lock(&self.contents);
        if !contents.entries.iter().any(is_ahead) {
            clearance.serial = contents.next_serial;
            streams.clone_into(&mut clearance.streams);
            return Ok(());
        }
        drop(contents);
        self.enter(streams, work, WorkKind::Call(ticket));
        self.check_others(streams, Some(work))
    }

    /// Forgets the calls of `work` up to `confirmed`, which are right.
    pub fn retire(&self, work: &Weak<dyn Watched>, confirmed: u32) {
        if self.is_empty() {
            return;
        }
        let is_over = |entry: &LedgerEntry| {
            entry.failure.is_none() && entry.work.ptr_eq(work) && entry.pending.is_over(confirmed)
        };
        self.update(|contents| contents.entries.retain(|entry| !is_over(entry)));
    }

    /// Marks the streams in which `work` has results past the ticket `confirmed`.
    pub fn fail(
        &self,
        work: &Weak<dyn Watched>,
        confirmed: u32,
        failure: &Arc<WorkFailure>,
    ) -> Damage {
        self.retire(work, confirmed);
        self.update(|contents| {
            let mut damage = Damage::default();
            let mut spoiled = Vec::new();
            contents.entries.retain(|entry| entry.holds_results() || !entry.work.ptr_eq(work));
            for entry in contents.entries.iter_mut().filter(|entry| entry.work.ptr_eq(work)) {
                entry.failure = Some(failure.clone());
                let is_private = contents.ours.get(&entry.stream) == Some(&Ownership::Private);
                damage.is_exposed |= !is_private || matches!(entry.pending, WorkKind::Graph(_));
                spoiled.push(entry.stream);
            }
            for entry in &contents.entries {
                if entry.failure.is_none() && spoiled.contains(&entry.stream) {
                    damage.behind.push(entry.work.clone());
                }
            }
            damage
        })
    }

    /// Fails if the work that has run in `streams` may have left wrong data.
    #[inline]
    pub fn check(&self, streams: &[RawStream]) -> Result<()> {
        self.check_others(streams, None)
    }

    /// [`check`](Self::check), for a communicator that knows the state of its `own` work.
    #[inline]
    pub fn check_others(
        &self,
        streams: &[RawStream],
        own: Option<&Weak<dyn Watched>>,
    ) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        self.settle(streams, own).map_err(|failure| report(&failure))
    }

    /// [`check`](Self::check), without waiting. Returns whether the answer is known.
    #[inline]
    pub(crate) fn try_check(&self, streams: &[RawStream]) -> Result<bool> {
        if self.is_empty() {
            return Ok(true);
        }
        self.review(streams, None).map_err(|failure| report(&failure))
    }

    fn settle(
        &self,
        streams: &[RawStream],
        own: Option<&Weak<dyn Watched>>,
    ) -> Result<(), Arc<WorkFailure>> {
        while !self.review(streams, own)? {
            thread::sleep(CONFIRMATION_POLL);
        }
        Ok(())
    }

    /// Returns whether no work is unconfirmed. Each verdict is asked for outside the lock, because letting go of a
    /// communicator may wait for the GPU.
    fn review(
        &self,
        streams: &[RawStream],
        own: Option<&Weak<dyn Watched>>,
    ) -> Result<bool, Arc<WorkFailure>> {
        let mut is_confirmed = true;
        let mut last_serial = 0;
        loop {
            let contents = lock(&self.contents);
            let next = contents.entries.iter().find(|entry| {
                entry.serial > last_serial
                    && entry.holds_results()
                    && streams.contains(&entry.stream)
                    && own.is_none_or(|own| !entry.work.ptr_eq(own))
            });
            let Some(entry) = next.cloned() else { return Ok(is_confirmed) };
            let is_ours = contents.ours.contains_key(&entry.stream);
            drop(contents);
            last_serial = entry.serial;
            match entry.verdict() {
                WorkState::Right | WorkState::Running => {}
                WorkState::Unconfirmed => is_confirmed = false,
                WorkState::Failed(failure)
                    if is_ours || !failure.is_synchronized.load(Ordering::Relaxed) =>
                {
                    return Err(failure);
                }
                WorkState::Failed(_) => {
                    self.update(|contents| {
                        contents.entries.retain(|other| other.serial != entry.serial);
                    });
                }
            }
        }
    }

    /// Notes that later work in `stream` may use the results so far in `source`. A failure that `synchronize` has returned
    /// is not passed on, so that a program can rescue the arrays that it knows to be right.
    pub(crate) fn inherit(&self, stream: RawStream, source: RawStream) {
        if self.is_empty() {
            return;
        }
        let is_passed_on = |entry: &&LedgerEntry| {
            let is_known =
                |failure: &Arc<WorkFailure>| failure.is_synchronized.load(Ordering::Relaxed);
            entry.stream == source
                && entry.holds_results()
                && !entry.failure.as_ref().is_some_and(is_known)
        };
        self.update(|contents| {
            let inherited: Vec<_> = contents.entries.iter().filter(is_passed_on).cloned().collect();
            for entry in inherited {
                contents.enter(LedgerEntry { stream, ..entry });
            }
        });
    }

    /// Forgets the work in `stream`, which is over, and whose results no later work there will use.
    pub fn clear(&self, stream: RawStream) {
        if !self.is_empty() {
            self.update(|contents| contents.entries.retain(|entry| entry.stream != stream));
        }
    }

    /// Notes a stream that we have made.
    pub(crate) fn open(&self, stream: RawStream) {
        lock(&self.contents).ours.insert(stream, Ownership::Private);
    }

    /// Forgets a stream that is about to be destroyed, since the driver reuses its handle.
    pub(crate) fn close(&self, stream: RawStream) {
        self.update(|contents| {
            contents.ours.remove(&stream);
            contents.entries.retain(|entry| entry.stream != stream);
        });
    }

    /// Notes that `stream` is no longer private. Fails if it holds wrong data, which the program neither knows of nor
    /// has promised to ask about.
    pub(crate) fn hand_out(&self, stream: RawStream) -> Result<()> {
        if let Some(ownership) = lock(&self.contents).ours.get_mut(&stream) {
            *ownership = Ownership::HandedOut;
        }
        match self.settle(&[stream], None) {
            Err(failure)
                if !failure.will_synchronize && !failure.is_heard.load(Ordering::Relaxed) =>
            {
                Err(report(&failure))
            }
            _ => Ok(()),
        }
    }
}

#[cold]
fn report(failure: &WorkFailure) -> Error {
    failure.is_heard.store(true, Ordering::Relaxed);
    failure
        .error
        .clone()
        .during("enqueued work has failed, so the arrays on its stream may be wrong")
}
