//! The process's communicators: the open ones, so that all can be closed at exit, and the closed
//! ones, whose resources wait until the other ranks have left too.
//!
//! That wait is why a drop needn't wait. A peer may still be reading this rank's last NCCL transfer,
//! or have a farewell on its way.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::{Link, lock};
use crate::mpi::runtime;
use crate::record;

/// How long a failing process gives the others to report and exit, before it ends the job.
const GRACE: Duration = Duration::from_secs(2);

/// The user's end of a communicator.
pub(crate) trait Owner: Send + Sync {
    /// Closes it, unless calls are running or queued.
    fn try_close(&self);
}

struct Closed {
    link: Arc<Link>,
    _resources: Box<dyn Any + Send>,
}

static OPEN: Mutex<Vec<Weak<dyn Owner>>> = Mutex::new(Vec::new());
static CLOSED: Mutex<Vec<Closed>> = Mutex::new(Vec::new());

/// Links that are not yet freed, and releases that are still running.
static UNRELEASED: Mutex<usize> = Mutex::new(0);

/// A rank has timed out or died, so the job must end in failure whatever `main` returns.
static DOOMED: AtomicBool = AtomicBool::new(false);

pub(crate) fn doom() {
    DOOMED.store(true, Relaxed);
}

/// Registers a communicator, which must later be [closed](close) exactly once.
pub(crate) fn open(owner: Weak<dyn Owner>) {
    *lock(&UNRELEASED) += 1;
    let mut open = lock(&OPEN);
    open.retain(|owner| owner.strong_count() > 0);
    open.push(owner);
}

/// Takes over a link that has said its farewell.
pub(crate) fn close(link: Arc<Link>, resources: Box<dyn Any + Send>) {
    lock(&CLOSED).push(Closed { link, _resources: resources });
    if runtime::get().allows_this_thread() {
        collect();
    }
}

/// Runs a `release` that may wait for other ranks on a thread of its own, which exit waits for.
pub(crate) fn release_in_background(release: impl FnOnce() + Send + 'static) {
    *lock(&UNRELEASED) += 1;
    let spawned = thread::Builder::new().name("allcomm-release".into()).spawn(|| {
        release();
        *lock(&UNRELEASED) -= 1;
    });
    // With no thread to be had, the resource leaks.
    *lock(&UNRELEASED) -= usize::from(spawned.is_err());
}

/// Keeps closed links' mail moving while the program is busy with other things.
pub(super) fn deliver_farewells() {
    let closed = lock(&CLOSED);
    if !closed.is_empty() && runtime::get().threaded {
        closed.iter().for_each(poll);
    }
}

fn poll(closed: &Closed) {
    let mut mailbox = closed.link.mailbox();
    if mailbox.poll(&closed.link.comm, false).is_err() || mailbox.has_timed_out() {
        doom();
    }
}

/// Frees the closed links that every rank has left.
pub(crate) fn collect() {
    let is_deserted = |closed: &mut Closed| {
        poll(closed);
        let comm = &closed.link.comm;
        let quiet = closed.link.mailbox().shut_if_deserted(comm);
        if quiet == Some(true) {
            // SAFETY: its owner is closed, and it is leaving the list of links that are polled.
            unsafe { comm.free() };
        }
        quiet.is_some()
    };
    // Releasing GPU memory waits for the GPU, so it happens outside the lock.
    let deserted: Vec<_> = lock(&CLOSED).extract_if(.., is_deserted).collect();
    let count = deserted.len();
    drop(deserted);
    *lock(&UNRELEASED) -= count;
}

/// Closes every communicator and waits for the other ranks to do the same, which is what
/// `MPI_Finalize` would wait for anyway. Returns false if the job must be aborted instead.
pub(crate) fn close_all(failing: bool) -> bool {
    let (mut deadline, start) = (None, Instant::now());
    loop {
        let owners: Vec<_> = lock(&OPEN).iter().filter_map(Weak::upgrade).collect();
        owners.iter().for_each(|owner| owner.try_close());
        drop(owners);
        collect();
        let (doomed, done) = (DOOMED.load(Relaxed), *lock(&UNRELEASED) == 0);
        if failing || doomed {
            deadline.get_or_insert_with(|| Instant::now() + GRACE);
        }
        if done || deadline.is_some_and(|deadline| Instant::now() > deadline) {
            if let Some(totals) = record::take_totals() {
                runtime::warn(&format!("collectives by route, on rank 0\n{totals}"));
            }
            return done && (failing || !doomed);
        }
        thread::sleep((start.elapsed() / 16).min(Duration::from_millis(5)));
    }
}
