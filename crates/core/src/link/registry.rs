//! The process's communicators: the open ones, so that all can be closed at exit, and the closed
//! ones, whose resources wait until the other ranks have left too.
//!
//! That wait is why a drop needn't wait. A peer may still be reading this rank's last NCCL transfer,
//! or have a farewell on its way.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use allcomm_types::Error;

use super::{Link, lock, progress};
use crate::mpi::runtime;
use crate::record;

/// How long a failing process gives the others to report and exit, before it ends the job.
/// Open MPI's launcher then takes up to 2 s more, and a panic must end the job within 5 s.
const GRACE: Duration = Duration::from_secs(1);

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
static CLOSED: Mutex<VecDeque<Closed>> = Mutex::new(VecDeque::new());

/// Links that are not yet freed, and releases that are still running.
static UNRELEASED: Mutex<usize> = Mutex::new(0);

/// A rank has timed out or died, so the job must end in failure whatever `main` returns.
static DOOM: OnceLock<Error> = OnceLock::new();

pub(crate) fn doom(cause: &Error) {
    DOOM.get_or_init(|| cause.clone());
}

/// Keeps MPI from being finalized while a communicator is being made.
pub(crate) struct Opening(());

impl Opening {
    pub fn new() -> Self {
        *lock(&UNRELEASED) += 1;
        Self(())
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        *lock(&UNRELEASED) -= 1;
    }
}

/// Registers a communicator, which must later be [closed](close) exactly once.
pub(crate) fn open(owner: Weak<dyn Owner>) {
    *lock(&UNRELEASED) += 1;
    let mut open = lock(&OPEN);
    if open.len() == open.capacity() {
        open.retain(|owner| owner.strong_count() > 0);
    }
    open.push(owner);
}

/// Takes over a link that has said its farewell.
pub(crate) fn close(link: Arc<Link>, resources: Box<dyn Any + Send>) {
    progress::enlist(&link, &mut link.mailbox());
    lock(&CLOSED).push_back(Closed { link, _resources: resources });
    if runtime::get().allows_this_thread() {
        collect_some();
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

fn poll(closed: &Closed) {
    let mut mailbox = closed.link.mailbox();
    let polled = mailbox.poll(&closed.link.comm, false);
    if let Some(cause) = mailbox.timeout().or(polled.as_ref().err()) {
        doom(cause);
    }
}

/// [`collect`], on few enough links that dropping thousands at once is not quadratic.
pub(crate) fn collect_some() {
    collect(16);
}

/// Looks at up to `most` closed links, in turn, and frees those that every rank has left.
fn collect(most: usize) {
    let is_deserted = |closed: &Closed| {
        poll(closed);
        let comm = &closed.link.comm;
        let mut mailbox = closed.link.mailbox();
        let quiet = mailbox.shut_if_deserted(comm);
        if quiet.is_some() && mailbox.reports_waits {
            record::note_waits(mailbox.waits(comm.rank()));
        }
        if quiet == Some(true) {
            // SAFETY: its owner is closed, and it is leaving the list of links that are polled.
            unsafe { comm.free() };
        }
        quiet.is_some()
    };
    // Releasing GPU memory waits for the GPU, so it happens outside the lock.
    let (mut deserted, mut all) = (Vec::new(), lock(&CLOSED));
    for _ in 0..most.min(all.len()) {
        let closed = all.pop_front().expect("it is not empty");
        if is_deserted(&closed) { deserted.push(closed) } else { all.push_back(closed) }
    }
    drop(all);
    let count = deserted.len();
    drop(deserted);
    *lock(&UNRELEASED) -= count;
}

/// Closes every communicator and waits for the other ranks to do the same, which is what
/// `MPI_Finalize` would wait for anyway. The error says why the job must be aborted instead.
pub(crate) fn close_all(failing: bool) -> Result<(), String> {
    let (mut deadline, start) = (None, Instant::now());
    loop {
        let owners: Vec<_> = lock(&OPEN).iter().filter_map(Weak::upgrade).collect();
        owners.iter().for_each(|owner| owner.try_close());
        drop(owners);
        collect(usize::MAX);
        let (doom, done) = (DOOM.get(), *lock(&UNRELEASED) == 0);
        if failing || doom.is_some() {
            deadline.get_or_insert_with(|| Instant::now() + GRACE);
        }
        // Ranks that have closed their communicators may have yet to report the timeout.
        if (done && (failing || doom.is_none()))
            || deadline.is_some_and(|deadline| Instant::now() > deadline)
        {
            record::take_report().inspect(|report| runtime::warn(report));
            // The cause is repeated, because the program may have dropped it or not yet printed it.
            return match doom {
                _ if done && failing => Ok(()),
                Some(cause) => Err(format!("{cause:?}")),
                None if done => Ok(()),
                None => Err("this rank has failed, and others have not finished".into()),
            };
        }
        thread::sleep((start.elapsed() / 16).min(Duration::from_millis(5)));
    }
}
