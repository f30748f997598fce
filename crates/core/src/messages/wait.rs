//! Waiting for a message, under the same deadlines as for a collective.

use std::fmt;
use std::sync::Arc;

use allcomm_types::trace::{Phase, Span};
use allcomm_types::{Error, ErrorKind, Result};

use super::{Messages, Slot};
use crate::communicator::Shared;
use crate::engine::Facts;
use crate::link::clock::{Clock, SPINS};
use crate::link::progress;
use crate::mpi::runtime;
use crate::request::Orphan;

/// An operation, as its errors begin: `receive from rank 2 (tag 5)`.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub verb: &'static str,
    pub peer: Option<usize>,
    pub tag: Option<u32>,
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let joint = if self.verb == "send" { "to" } else { "from" };
        match self.peer {
            Some(peer) => write!(f, "{} {joint} rank {peer}", self.verb)?,
            None => write!(f, "{} {joint} any rank", self.verb)?,
        }
        self.tag.map_or(Ok(()), |tag| write!(f, " (tag {tag})"))
    }
}

/// Polls until `done` has a value. An error has ended the communicator.
#[inline]
pub(crate) fn until<T>(
    facts: &Facts,
    label: Label,
    mut done: impl FnMut(&mut Messages) -> Option<T>,
) -> Result<T> {
    let (link, _span) = (&*facts.link, Span::call(label.verb, Phase::Waiting));
    let mut spins = if facts.placement.cores == 0 { 0 } else { SPINS };
    let mut mailbox = link.mailbox();
    let (mut clock, mut activity) = (Clock::default(), mailbox.messages.activity);
    let error = loop {
        if let Some(value) = done(&mut mailbox.messages) {
            return Ok(value);
        }
        match mailbox.poll_once(&link.comm) {
            Err(error) => break error,
            Ok(_) if spins > 0 => {
                spins -= 1;
                continue;
            }
            Ok(true) => continue,
            Ok(false) => {}
        }
        if let Some(value) = done(&mut mailbox.messages) {
            return Ok(value);
        }
        // The job is going to fail, so nothing is gained by waiting out a deadline of our own.
        if let Some(timeout) = mailbox.timeout() {
            break timeout.clone();
        }
        if std::mem::replace(&mut activity, mailbox.messages.activity) != activity {
            clock = Clock::default();
        }
        progress::drive();
        drop(mailbox);
        let kept = keep_deadlines(facts, label, &mut clock);
        clock.rest();
        mailbox = link.mailbox();
        if let Err(error) = kept {
            break error;
        }
    };
    drop(mailbox);
    link.give_up(&error);
    Err(error)
}

#[cold]
fn keep_deadlines(facts: &Facts, label: Label, clock: &mut Clock) -> Result<()> {
    let comm = &facts.link.comm;
    clock.tick();
    let Some(overdue) = clock.deadline.check(comm.watch().limits(), clock.waited, None)? else {
        return Ok(());
    };
    let (rank, limit) = (comm.rank(), overdue.limit);
    if !overdue.is_final {
        runtime::warn(&format!("{label}: rank {rank} has waited {limit:?}"));
        return Ok(());
    }
    let message = format!("rank {rank} gave up after {limit:?} (ALLCOMM_TIMEOUT) in a {label}");
    Err(Error::new(ErrorKind::Timeout, message).blaming(label.peer))
}

/// Waits for the operation in `slot`, which has let go of its buffer on return.
#[inline]
pub(crate) fn wait_for(facts: &Facts, label: Label, slot: Slot) -> Result<usize> {
    let outcome = until(facts, label, |messages| messages.collect(slot)).unwrap_or_else(|error| {
        if !facts.link.mailbox().messages.wrest(slot) {
            let why = format!("{label}: {error:?}; MPI holds the buffer, so the job ends");
            runtime::abort(1, &why);
        }
        Err(error)
    });
    outcome.map_err(|error| error.during(label))
}

/// A claim on the outcome of an operation. It keeps the communicator open.
pub(crate) struct Ticket {
    pub owner: Arc<Shared>,
    pub label: Label,
    pub slot: Slot,
}

impl Ticket {
    /// The outcome, once; `None` if the operation is not over and this may not wait.
    #[inline]
    pub fn outcome(&mut self, waits: bool) -> Option<Result<usize>> {
        // An error would tell the request that its buffers are free.
        runtime::get().check_thread().expect("a request was moved to another thread");
        let facts = &*self.owner.facts;
        if waits {
            return Some(wait_for(facts, self.label, self.slot));
        }
        let mut mailbox = facts.link.mailbox();
        // If MPI fails here, it does so again in a wait, which can act on it.
        let _ = mailbox.poll(&facts.link.comm, false);
        progress::drive();
        let outcome = mailbox.messages.collect(self.slot)?;
        Some(outcome.map_err(|error| error.during(self.label)))
    }

    /// Keeps `buffers` until the operation is over.
    pub fn abandon(self, buffers: Orphan) {
        self.owner.facts.link.mailbox().messages.abandon(self.slot, buffers);
    }
}
