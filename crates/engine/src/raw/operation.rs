//! A non-blocking collective or message.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use allcomm_types::process::Origin;
use allcomm_types::{ErrorKind, Result};

use crate::engine::communicator::{Communicator, Queued};
use crate::engine::queue::Ticket;
use crate::model::packing::Packings;
use crate::p2p::message::Message;
use crate::p2p::messages::Slot;
use crate::progress::job::Job;
use crate::progress::leaving::peers::Waiting;
use crate::progress::waits::label::Label;
use crate::progress::waits::message_wait;

/// An operation that has been started. With any outcome it has let go of its buffers; one that can't, ends
/// the job. An outcome is the number of elements in a message, or in each rank's part of a collective.
pub struct Operation {
    pub(super) progress: Standing,
    packings: Packings,
    origin: Origin,
    message: Option<Message>,
    was_over_at_once: bool,
    pub(super) receives: bool,
    /// Its job, which hears of what is lost if it is dropped. A message that is under way has that from its communicator.
    job: Option<Arc<Job>>,
    /// How often a wait for any of several has found it over.
    pub(super) seen_over: u32,
}

pub(super) enum Standing {
    /// With the length of a rank's part, and its communicator's [patience](crate::progress::member::Member::timed_waits).
    Collective(Ticket<Queued>, usize, Arc<AtomicUsize>),
    /// It keeps the communicator open.
    Message(Arc<Communicator>, Label, Slot),
    Over(Result<usize>),
    /// It is over, and the program has been told how.
    Reported(Result<usize>),
}

impl Operation {
    #[inline]
    pub(super) fn new(world: &Communicator, progress: Standing, packings: Packings) -> Self {
        let job = &world.member.job;
        let may_lose = matches!(progress, Standing::Collective(..) | Standing::Over(Err(_)));
        Self {
            was_over_at_once: matches!(progress, Standing::Over(_)),
            progress,
            packings,
            origin: job.origin,
            message: None,
            receives: false,
            job: may_lose.then(|| job.clone()),
            seen_over: 0,
        }
    }

    /// Whether it has an error that has been there from the start, and has not been reported.
    pub fn failed_to_start(&self) -> bool {
        self.was_over_at_once && matches!(self.progress, Standing::Over(Err(_)))
    }

    /// The outcome, or `None` if it is not over and this may not wait.
    ///
    /// # Panics
    /// For a message, on a thread that may not call MPI: an error would mean that the buffers are free.
    #[inline]
    pub fn outcome(&mut self, waits: bool) -> Option<Result<usize>> {
        let outcome = match &self.progress {
            Standing::Reported(outcome) => return Some(outcome.clone()),
            Standing::Over(outcome) => outcome.clone(),
            _ if self.origin.is_inherited() => return Some(self.origin.check().map(|()| 0)),
            _ => self.collect(waits)?,
        };
        if outcome.is_ok() {
            // SAFETY: the destination was lent until now, and the operation is over.
            unsafe { self.packings.write_back() };
        }
        self.progress = Standing::Reported(outcome.clone());
        Some(outcome)
    }

    /// Takes the outcome of one that is under way.
    #[inline]
    fn collect(&mut self, waits: bool) -> Option<Result<usize>> {
        match &mut self.progress {
            Standing::Collective(ticket, len, _) => Some(ticket.outcome(waits)?.map(|()| *len)),
            Standing::Message(owner, label, slot) => {
                let (outcome, message) = message_outcome(owner, *label, *slot, waits)?;
                self.message = message;
                Some(outcome)
            }
            _ => None,
        }
    }

    /// Whether its [`outcome`](Self::outcome) is there, which stays unreported.
    pub(super) fn is_over(&mut self, waits: bool) -> bool {
        if self.origin.is_inherited() {
            return true;
        }
        if let Some(outcome) = self.collect(waits) {
            if let Standing::Message(owner, ..) = &self.progress {
                self.job = Some(owner.member.job.clone());
            }
            self.progress = Standing::Over(outcome);
        }
        matches!(self.progress, Standing::Over(_) | Standing::Reported(_))
    }

    /// The message that a receive has matched, once the receive is over.
    pub fn message(&self) -> Option<Message> {
        self.message
    }

    /// Withdraws a receive that no message has matched, and says whether it did.
    pub fn cancel(&mut self) -> bool {
        let Standing::Message(owner, _, slot) = &self.progress else { return false };
        let is_withdrawn =
            !self.origin.is_inherited() && owner.member.link().messages.withdraw(*slot);
        if is_withdrawn {
            self.progress = Standing::Reported(Ok(0));
        }
        is_withdrawn
    }

    /// Lets it go on unattended. The owner of its `buffers` is dropped once it is over. If it fails, or is a
    /// receive that has a message, the job will fail.
    pub fn abandon(&mut self, buffers: impl Send + 'static) {
        let buffers = (buffers, std::mem::take(&mut self.packings));
        match std::mem::replace(&mut self.progress, Standing::Reported(Ok(0))) {
            progress if self.origin.is_inherited() => std::mem::forget(progress),
            Standing::Collective(ticket, ..) => ticket.abandon(Box::new(buffers)),
            Standing::Message(owner, _, slot) => {
                owner.member.link().messages.abandon(slot, Box::new(buffers));
                owner.member.job.cleanup.free_orphans();
            }
            Standing::Over(outcome) => self.write_off(outcome),
            Standing::Reported(_) => {}
        }
    }

    /// Records the loss, if there is one, in an `outcome` that the program has not been given.
    fn write_off(&self, outcome: Result<usize>) {
        let Some(job) = &self.job else { return };
        match (self.message, outcome) {
            (Some(message), _) => job.losses.add(message.dropped()),
            // Nothing was on its way, so the drop is the same as one that had come earlier and withdrawn it.
            (None, Err(error)) if self.receives && error.kind() != ErrorKind::InvalidArgument => {}
            (None, Err(error)) => job.losses.add_dropped(&error),
            (None, Ok(_)) => {}
        }
    }
}

#[inline]
fn message_outcome(
    owner: &Communicator,
    label: Label,
    slot: Slot,
    waits: bool,
) -> Option<(Result<usize>, Option<Message>)> {
    let member = &*owner.member;
    member.comm().check_thread().expect("a request was moved to another thread");
    member.job.cleanup.free_orphans();
    let mut link = member.link();
    if waits {
        let (link, outcome) = message_wait::wait_for(member, link, label, slot);
        return Some((outcome, link.messages.message_in(slot)));
    }
    // If MPI fails here, it does so again in a wait, which can act on it.
    let _ = link.inquire(label.peer, Waiting::Not);
    let _ = link.poll(Waiting::Not);
    member.job.progress();
    let outcome = link.messages.collect(slot)?;
    let outcome = outcome.map_err(|error| message_wait::present(member, &link, label, error));
    Some((outcome, link.messages.message_in(slot)))
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.progress {
            Standing::Over(outcome) | Standing::Reported(outcome) => outcome.fmt(f),
            _ => f.write_str("started"),
        }
    }
}
