//! A communicator's control state: it reads the packets, and knows who has left and who is waiting.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use allcomm_types::{Error, ErrorKind, Result};

use super::notice::{Notice, audience_of};
use crate::p2p::messages::{Messages, Started};
use crate::p2p::wire::{End, FIRST_KIND};
use crate::sys::output::report_unheard;
use crate::transport::channel::Inbox;
use crate::transport::comm::Comm;
use crate::transport::packet::{Envelope, Packet};

/// Its `tag` counts the halo exchanges that the sender has begun with the receiver.
const CLOSE: u8 = 0;
/// The liveness probe: "Are you waiting in a collective too?"
const ASK: u8 = 1;
const HERE: u8 = 2;

/// The most packets read in one poll, so that a flood can't keep a rank from its own call.
const BATCH: usize = 1024;

#[derive(Debug)]
pub(crate) struct Control {
    pub inbox: Inbox,
    pub messages: Messages,
    /// Whether the job has it on its list of links to poll.
    pub(super) is_registered: bool,
    /// Whether the ranks' waits go in the statistics at the end.
    pub reports_waits: bool,
    peers: Peers,
    gave_up: Arc<OnceLock<Error>>,
    /// The communicator may have been freed, and MPI finalized.
    is_shut: bool,
    /// The messages that were waiting for a receive when this rank left.
    left_behind: Option<String>,
}

#[derive(Debug, Default)]
struct Peers {
    own: Option<Notice>,
    notices: BTreeMap<usize, Notice>,
    /// The ranks that have answered the latest liveness probe.
    present: BTreeSet<usize>,
    /// How many of the job's lost processes have been looked at.
    lost: usize,
}

impl Peers {
    /// Only a rank that is waiting `in_collective`, or in a halo's exchange, answers a liveness probe.
    #[inline]
    fn take(&mut self, messages: &mut Messages, packet: Packet, in_collective: bool) -> Result<()> {
        match packet.envelope.kind {
            FIRST_KIND.. => return messages.handle(packet),
            CLOSE => {
                self.note(messages, packet.from(), Notice::decode(packet), packet.envelope.tag)
            }
            ASK if in_collective && self.own.is_none() => {
                return notify(messages, packet.from(), HERE);
            }
            HERE => _ = self.present.insert(packet.from()),
            _ => {}
        }
        Ok(())
    }

    fn note(&mut self, messages: &mut Messages, rank: usize, notice: Notice, exchanges: u32) {
        messages.peer_left(rank, &notice.cause, notice.orderly);
        messages.halos.peer_left(rank, &notice.cause, notice.orderly.then_some(exchanges));
        self.notices.insert(rank, notice);
    }
}

fn notify(messages: &mut Messages, to: usize, kind: u8) -> Result<()> {
    messages.outbox.send(to, Envelope { kind, ..Envelope::default() }, [&[], &[]])
}

impl Control {
    pub(super) fn new(inbox: Inbox, messages: Messages, gave_up: Arc<OnceLock<Error>>) -> Self {
        let peers = Peers::default();
        Self {
            inbox,
            messages,
            is_registered: false,
            reports_waits: false,
            peers,
            gave_up,
            is_shut: false,
            left_behind: None,
        }
    }

    fn comm(&self) -> &Comm {
        &self.messages.outbox.comm
    }

    fn audience(&self) -> Vec<usize> {
        audience_of(self.comm().rank, self.comm().size(), self.messages.halos.neighbours())
    }

    /// What starts a send or a receive, unless this rank has left.
    #[inline]
    pub fn open(&mut self) -> Result<&mut Messages> {
        match &self.peers.own {
            None => Ok(&mut self.messages),
            Some(own) if own.orderly => Err(self.comm().ended()),
            Some(own) => Err(self
                .gave_up
                .get()
                .unwrap_or(&own.cause)
                .clone()
                .during("the communicator no longer works")),
        }
    }

    /// Has MPI ready for a packet, if that is how one from `peer` comes.
    #[inline]
    pub fn expect_from(&mut self, peer: Option<usize>) -> Result<()> {
        let is_far = peer.is_some_and(|peer| !self.messages.outbox.is_near(peer));
        if is_far && !self.has_left() { self.inbox.post().map(drop) } else { Ok(()) }
    }

    /// Starts a receive. If it is alone, up to `spins` polls of the rings come first: a
    /// short message that arrives meanwhile is never posted or matched, which shortens the way to its answer.
    ///
    /// # Safety
    /// As for [`Messages::receive`].
    #[inline]
    pub unsafe fn receive(&mut self, end: &End, blocks: bool, spins: u32) -> Result<Started> {
        for _ in 0..if self.open()?.is_alone(end) { spins } else { 0 } {
            // SAFETY: the caller's promise.
            let take = |packet: Packet| match unsafe { self.messages.receive_from(packet, end) } {
                None => self.peers.take(&mut self.messages, packet, false).map(|()| None),
                outcome => Ok(outcome),
            };
            match self.inbox.read_ring(take).transpose().inspect_err(|error| self.give_up(error))? {
                Some(Some(outcome)) => return outcome.map(|len| Started::Over(Ok(len))),
                Some(None) => break,
                None => std::hint::spin_loop(),
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.messages.receive(end, blocks) }
    }

    /// Reads what has arrived, and moves what is under way. Returns whether anything happened.
    pub fn poll(&mut self, in_collective: bool) -> Result<bool> {
        if self.is_shut {
            return Ok(false);
        }
        let (activity, mut read) = (self.messages.activity, 0);
        let lost = self.comm().lost_from(self.peers.lost);
        while read < BATCH && self.read(true, in_collective)? {
            read += 1;
        }
        // All that those have sent has now been read.
        for rank in lost.into_iter().filter(|_| read < BATCH) {
            self.peers.lost += 1;
            rank.inspect(|&rank| self.messages.outbox.forsake(rank));
            if let Some(rank) = rank.filter(|&rank| !self.has_heard_from(rank)) {
                self.peers.note(&mut self.messages, rank, Notice::of_lost(rank), 0);
            }
        }
        self.advance().map(|()| read > 0 || self.messages.activity != activity)
    }

    /// One step of a wait for a message, in which the time to look for a second packet would add to the
    /// latency. So would asking MPI, unless the peer `is_far`. Returns whether it read one.
    #[inline]
    pub fn poll_once(&mut self, is_far: bool, in_collective: bool) -> Result<bool> {
        if self.is_shut {
            return Ok(false);
        }
        let has_read = self.read(is_far, in_collective)?;
        self.advance().map(|()| has_read)
    }

    #[inline]
    fn advance(&mut self) -> Result<()> {
        self.messages.advance()?;
        match self.messages.halos.unheard.take() {
            Some(error) if self.has_left() => report_unheard(&error),
            Some(error) => self.give_up(&error),
            None => {}
        }
        Ok(())
    }

    #[inline]
    fn read(&mut self, asks_comm: bool, in_collective: bool) -> Result<bool> {
        let mut take = |packet: Packet| self.peers.take(&mut self.messages, packet, in_collective);
        let mut taken = self.inbox.read_ring(&mut take);
        if taken.is_none() && asks_comm {
            taken = self.inbox.read_comm(take)?;
        }
        taken.transpose().map(|taken| taken.is_some()).inspect_err(|error| self.give_up(error))
    }

    /// Ends the communicator, outside a collective.
    #[cold]
    pub fn give_up(&mut self, error: &Error) {
        self.gave_up.get_or_init(|| error.clone());
        self.leave(Notice::failing(self.comm().rank, self.comm().heartbeat.unfinished(), error));
    }

    /// Tells the others, unless it has before, that this rank makes no more calls. Never waits.
    pub fn leave(&mut self, notice: Notice) {
        if self.peers.own.is_some() {
            return;
        }
        self.left_behind = self.messages.unreceived(None);
        self.messages.leave(self.gave_up.get().unwrap_or(&notice.cause), notice.orderly);
        let (envelope, body) = self.peers.own.insert(notice).encode();
        for to in self.audience() {
            let tag = self.messages.halos.begun_with(to);
            // If MPI fails here, the others still have their deadline.
            let _ = self.messages.outbox.send(
                to,
                Envelope { kind: CLOSE, tag, ..envelope },
                [&body, &[]],
            );
        }
    }

    /// The messages that are waiting for a receive, or were when this rank left, in words.
    pub fn unreceived(&self) -> Option<String> {
        self.left_behind.clone().or_else(|| self.messages.unreceived(None))
    }

    /// How long each rank that has left in order had waited.
    pub fn waits(&self) -> Vec<(usize, Duration)> {
        let own = self.peers.own.iter().map(|own| (self.comm().rank, own));
        let all = own.chain(self.peers.notices.iter().map(|(&rank, notice)| (rank, notice)));
        all.filter(|(_, notice)| notice.orderly)
            .map(|(rank, notice)| (rank, notice.waited))
            .collect()
    }

    #[inline]
    pub fn needs_polling(&self) -> bool {
        !self.is_shut && (self.has_left() || !self.messages.is_idle())
    }

    #[inline]
    pub fn has_left(&self) -> bool {
        self.peers.own.is_some()
    }

    pub fn has_heard_from(&self, rank: usize) -> bool {
        self.peers.notices.contains_key(&rank)
    }

    pub fn has_lost(&self, rank: usize) -> bool {
        self.peers.notices.get(&rank).is_some_and(|notice| notice.misses == u64::MAX)
    }

    /// The cause from a rank that takes no part in call `number`. A failure explains more than the
    /// departures that follow from it, so it comes first.
    pub fn cause_missing(&self, number: u64) -> Option<&Error> {
        let missing = self.peers.notices.values().filter(|notice| notice.misses <= number);
        let first = missing.min_by_key(|notice| {
            (notice.misses, notice.orderly, notice.cause.kind() == ErrorKind::PeerLeft)
        });
        self.gave_up.get().or(first.map(|notice| &notice.cause))
    }

    /// The cause from a rank that has failed, this one included, as against one that has only left.
    pub fn failure(&self) -> Option<&Error> {
        let mut notices = self.peers.own.iter().chain(self.peers.notices.values());
        let has_failed = |it: &&Notice| !it.orderly || it.cause.kind() != ErrorKind::PeerLeft;
        notices.find(has_failed).map(|notice| &notice.cause)
    }

    /// The error of a rank that is known to have given up waiting.
    pub fn timeout(&self) -> Option<&Error> {
        let mut causes =
            self.peers.own.iter().chain(self.peers.notices.values()).map(|notice| &notice.cause);
        causes.find(|cause| cause.kind() == ErrorKind::Timeout)
    }

    /// Asks its audience, or `everyone`, whether they are waiting too. Unless it `is_first`, only those that have yet to answer.
    pub fn probe_liveness(&mut self, is_first: bool, everyone: bool) -> Result<()> {
        if is_first {
            self.peers.present.clear();
        }
        self.silent(everyone).into_iter().try_for_each(|to| notify(&mut self.messages, to, ASK))
    }

    /// The ranks that have not answered.
    pub fn silent(&self, everyone: bool) -> Vec<usize> {
        let (rank, size) = (self.comm().rank, self.comm().size());
        let mut asked = if everyone { (0..size).collect() } else { self.audience() };
        asked.retain(|other| {
            *other != rank && !self.peers.present.contains(other) && !self.has_heard_from(*other)
        });
        asked
    }

    /// Shuts the channel if this rank and all that write to it have left. Then returns whether
    /// nothing can be in flight, so that the communicator may be freed: MPI reuses a freed one's
    /// context, and would hand a stray message to its successor.
    pub fn shut_if_deserted(&mut self) -> Option<bool> {
        let own = self.peers.own.as_ref()?;
        if !self.messages.is_idle() || self.peers.notices.len() < self.audience().len() {
            return None;
        }
        self.inbox.shut();
        self.messages.outbox.shut();
        self.is_shut = true;
        Some(
            self.messages.halos.shut()
                && self
                    .peers
                    .notices
                    .values()
                    .chain([own])
                    .all(|other| other.orderly && other.misses == own.misses),
        )
    }
}
