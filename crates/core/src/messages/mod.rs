//! Point-to-point messages: our own matching, over MPI's transfers of bytes.
//!
//! MPI never sees a user's tag, and is never given a receive that a longer message could match.
//! Every message begins as a packet that gives its tag, type and length:
//!
//! - A *short* one carries its data, so sending it needs no receive.
//! - A *long* one, or any that starts on a GPU, has an *id*. Its data follows at once, in *pieces*
//!   under an MPI tag made from the id, and the receiver asks MPI for them once it has checked the
//!   packet. Those of a message that it refuses, or will never receive, go to a scratch buffer.
//! - A long one from a GPU to a rank of the same node *offers* the sender's pinned ring instead, and
//!   waits. If the receiver can map that, each piece is only a `FILLED` and an `EMPTIED` packet.
//!
//! A receive that matches a message with an id sends a [`Reply`]. A rank's packets arrive in order,
//! so its farewell means that no more messages or replies will come from it.

mod incoming;
mod outgoing;
mod stage;
mod wait;
mod wire;

use std::collections::{BTreeMap, VecDeque};

use allcomm_types::{Error, Result};

use crate::link::post::{Packet, Post};
use crate::mpi::{Comm, Pending, runtime};
use crate::request::{self, Orphan};
use incoming::Incoming;
use outgoing::Outgoing;
use stage::Stages;
pub(crate) use wait::{Label, Ticket, until, wait_for};
pub use wire::Message;
use wire::{Context, EMPTIED, FILLED, IDS, LONG, REPLY, Reply, SHORT};
pub(crate) use wire::{End, FIRST_KIND};

/// Beyond this many unmatched messages, each is cut down to its own length.
const ROOMY: usize = 64;

/// The bytes in a piece: long enough that its microseconds of overhead don't show, and short enough
/// that the three stages of a device message overlap.
const PIECE: usize = 1 << 20;

/// The place of an unfinished operation, or of an outcome that has yet to be collected.
pub(crate) type Slot = usize;

/// An operation that has been started: its outcome, in elements, or where that will be.
pub(crate) enum Started {
    Over(Result<usize>),
    At(Slot),
}

#[derive(Default)]
enum Transfer {
    #[default]
    Free,
    Out(Outgoing),
    In(Incoming),
    Over(Result<usize>),
}

#[derive(Default)]
struct Entry {
    transfer: Transfer,
    /// The pieces that MPI has, oldest first.
    pending: VecDeque<Pending>,
    /// Set if nobody will collect the outcome.
    orphan: Option<Orphan>,
    /// Whether it [was behind](Messages::is_behind) another when it began.
    is_behind: bool,
}

/// One rank's messages on one communicator.
#[derive(Default)]
pub(crate) struct Messages {
    entries: Vec<Entry>,
    free: Vec<Slot>,
    /// Receives that no message has matched, and messages that no receive has, oldest first.
    posted: VecDeque<Slot>,
    unmatched: VecDeque<Packet>,
    /// Sends, and matched receives.
    moving: Vec<Slot>,
    last_id: u32,
    /// What to tell an operation that needs a rank that has left.
    departed: BTreeMap<usize, Error>,
    /// Once this rank has left: whether a message that it never received is still news.
    left: Option<bool>,
    piece: usize,
    stages: Stages,
    /// Counts the pieces moved, so that a wait can tell that it isn't idle.
    activity: u64,
}

impl Messages {
    pub fn new(chunk: Option<usize>) -> Self {
        Self { piece: chunk.unwrap_or(PIECE), ..Self::default() }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.moving.is_empty() && self.posted.is_empty()
    }

    #[inline]
    fn insert(&mut self, transfer: Transfer) -> Slot {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.entries.push(Entry::default());
            self.entries.len() - 1
        });
        self.entries[slot].transfer = transfer;
        slot
    }

    /// A `synchronous` send lasts until it is matched. With `shares`, the peer is on this node.
    ///
    /// # Safety
    /// The buffer stays valid and unchanged until the operation is over.
    #[inline]
    pub unsafe fn send(
        &mut self,
        (comm, post): (&Comm, &mut Post),
        end: &End,
        synchronous: bool,
        shares: bool,
    ) -> Result<Started> {
        if let Some(news) = self.departed.get(&end.peer) {
            return Err(news.clone());
        }
        let id = if synchronous || !end.is_short() { self.next_id()? } else { 0 };
        let stage = self.stages.take(end, self.piece, shares)?;
        // SAFETY: the caller's promise.
        let outgoing = unsafe { Outgoing::start((comm, post), end, id, stage) }?;
        if id == 0 && post.is_flushed()? {
            return Ok(Started::Over(Ok(end.len)));
        }
        let slot = self.insert(Transfer::Out(outgoing));
        self.set_moving((comm, post), slot);
        Ok(Started::At(slot))
    }

    fn next_id(&mut self) -> Result<u32> {
        for _ in 0..IDS {
            self.last_id = self.last_id % IDS + 1;
            if self.outgoing(self.last_id).is_none() {
                return Ok(self.last_id);
            }
        }
        Err(Error::invalid(format!("{IDS} long sends are unfinished; wait for some")))
    }

    /// # Safety
    /// The buffer stays valid and otherwise unused until the operation is over.
    #[inline]
    pub unsafe fn receive(&mut self, line: (&Comm, &mut Post), end: &End) -> Result<Started> {
        let index = self.unmatched.iter().position(|packet| end.matches(&packet.envelope));
        if let Some(news) = self.departed.get(&end.peer).filter(|_| index.is_none()) {
            return Err(news.clone());
        }
        let stage = self.stages.take(end, self.piece, false)?;
        let slot = self.insert(Transfer::In(Incoming::new(end, stage)));
        match index.and_then(|index| self.unmatched.remove(index)) {
            Some(packet) => self.accept(line, slot, packet),
            None => self.posted.push_back(slot),
        }
        Ok(Started::At(slot))
    }

    /// The oldest unmatched message from `peer` with `tag`, where `None` is any. An error if none
    /// can come.
    pub fn probe(
        &self,
        comm: &Comm,
        peer: Option<usize>,
        tag: Option<u32>,
    ) -> Option<Result<Message>> {
        let mut messages = self.unmatched.iter().map(|packet| Message::of(&packet.envelope));
        let found = messages.find(|message| {
            peer.is_none_or(|peer| peer == message.source())
                && tag.is_none_or(|tag| tag == message.tag())
        });
        let news = match peer {
            Some(peer) => self.departed.get(&peer),
            None => {
                self.departed.values().next().filter(|_| self.departed.len() + 1 >= comm.size())
            }
        };
        found.map(Ok).or_else(|| news.cloned().map(Err))
    }

    /// Takes a packet of one of this module's kinds.
    #[inline]
    pub fn handle(&mut self, (comm, post): (&Comm, &mut Post), packet: Packet) {
        let envelope = packet.envelope;
        match envelope.kind {
            SHORT | LONG => return self.arrive((comm, post), packet),
            REPLY => {
                let reply = Reply::decode(envelope.detail);
                self.outgoing(envelope.extra).into_iter().for_each(|out| out.hear(reply));
            }
            EMPTIED => self.outgoing(envelope.extra).into_iter().for_each(Outgoing::emptied),
            FILLED => self.moving.iter().for_each(|&slot| {
                if let Transfer::In(incoming) = &mut self.entries[slot].transfer {
                    incoming.filled(&envelope);
                }
            }),
            _ => {}
        }
        post.recycle(packet);
    }

    fn outgoing(&mut self, id: u32) -> Option<&mut Outgoing> {
        let has_id = |&&slot: &&Slot| matches!(&self.entries[slot].transfer, Transfer::Out(out) if out.id == id);
        let slot = *self.moving.iter().find(has_id)?;
        let Transfer::Out(outgoing) = &mut self.entries[slot].transfer else { return None };
        Some(outgoing)
    }

    #[inline]
    fn arrive(&mut self, (comm, post): (&Comm, &mut Post), packet: Packet) {
        if self.left.is_some() {
            return self.discard((comm, post), packet);
        }
        let wants = |&slot: &Slot| matches!(&self.entries[slot].transfer, Transfer::In(incoming) if incoming.end.matches(&packet.envelope));
        match self.posted.iter().position(wants).and_then(|index| self.posted.remove(index)) {
            Some(slot) => self.accept((comm, post), slot, packet),
            None if self.unmatched.len() < ROOMY => self.unmatched.push_back(packet),
            None => self.unmatched.push_back(post.shrink(packet)),
        }
    }

    #[inline]
    fn accept(&mut self, (comm, post): (&Comm, &mut Post), slot: Slot, packet: Packet) {
        let Transfer::In(incoming) = &mut self.entries[slot].transfer else {
            unreachable!("only receives are posted")
        };
        let reply = incoming.accept(&packet, self.piece, &mut self.stages);
        if packet.envelope.extra != 0 {
            wire::notify(
                (comm, post),
                incoming.end.peer,
                REPLY,
                packet.envelope.extra,
                reply as u8,
            );
        }
        post.recycle(packet);
        self.set_moving((comm, post), slot);
    }

    /// Takes the pieces of a message that arrives too late, so that MPI lets its sender go.
    #[cold]
    fn discard(&mut self, (comm, post): (&Comm, &mut Post), packet: Packet) {
        if self.left.replace(false) == Some(true) {
            let (rank, message) = (comm.rank(), Message::of(&packet.envelope));
            runtime::warn(&format!("rank {rank} left a communicator without receiving {message}"));
        }
        if let Some(incoming) = Incoming::discarding(&packet, self.piece) {
            let slot = self.insert(Transfer::In(incoming));
            self.entries[slot].orphan = Some(Box::new(()));
            self.set_moving((comm, post), slot);
        }
        post.recycle(packet);
    }

    #[inline]
    fn set_moving(&mut self, line: (&Comm, &mut Post), slot: Slot) {
        self.entries[slot].is_behind = self.is_behind(slot);
        if self.entries[slot].is_behind || !self.step(line, slot) {
            self.moving.push(slot);
        }
    }

    /// Whether an earlier receive has yet to ask MPI for pieces under this one's id. A sender reuses
    /// an id once MPI has taken the last piece, which may be long before the receiver does.
    #[inline]
    fn is_behind(&self, slot: Slot) -> bool {
        let claim = |slot: Slot| match &self.entries[slot].transfer {
            Transfer::In(incoming) => incoming.unposted_id(),
            _ => None,
        };
        let mut earlier = self.moving.iter().take_while(|&&other| other != slot);
        claim(slot).is_some_and(|ours| earlier.any(|&other| claim(other) == Some(ours)))
    }

    /// Moves every transfer as far as it goes without waiting.
    #[inline]
    pub fn advance(&mut self, (comm, post): (&Comm, &mut Post)) {
        let mut index = 0;
        while let Some(&slot) = self.moving.get(index) {
            let waits = self.entries[slot].is_behind && self.is_behind(slot);
            if !waits && self.step((comm, post), slot) {
                self.moving.remove(index);
            } else {
                index += 1;
            }
        }
    }

    /// Returns whether the transfer is over.
    #[inline]
    fn step(&mut self, (comm, post): (&Comm, &mut Post), slot: Slot) -> bool {
        let Entry { transfer, pending, .. } = &mut self.entries[slot];
        let mut context = Context { comm, post, pending, piece: self.piece, moved: 0 };
        let outcome = match transfer {
            Transfer::Out(outgoing) => outgoing.advance(&mut context),
            Transfer::In(incoming) => incoming.advance(&mut context),
            _ => unreachable!("only transfers move"),
        };
        self.activity += context.moved;
        outcome.map(|outcome| self.finish(slot, outcome)).is_some()
    }

    #[inline]
    fn finish(&mut self, slot: Slot, outcome: Result<usize>) {
        let is_clean = outcome.is_ok();
        if let Some(stage) = self.take_stage(slot) {
            self.stages.give_back(stage, is_clean);
        }
        self.entries[slot].transfer = Transfer::Over(outcome);
        if self.entries[slot].orphan.take().is_some() {
            self.collect(slot).and_then(Result::err).inspect(request::report_unheard);
        }
    }

    #[inline]
    fn take_stage(&mut self, slot: Slot) -> Option<Box<stage::Stage>> {
        match &mut self.entries[slot].transfer {
            Transfer::Out(outgoing) => outgoing.stage.take(),
            Transfer::In(incoming) => incoming.stage.take(),
            _ => None,
        }
    }

    /// The outcome, once, if the operation is over.
    #[inline]
    pub fn collect(&mut self, slot: Slot) -> Option<Result<usize>> {
        let transfer = &mut self.entries[slot].transfer;
        let Transfer::Over(outcome) = transfer else { return None };
        let outcome = std::mem::replace(outcome, Ok(0));
        *transfer = Transfer::Free;
        self.free.push(slot);
        Some(outcome)
    }

    /// Keeps `buffers` until the operation is over. A receive that is not yet matched is withdrawn.
    /// Makes no MPI call.
    pub fn abandon(&mut self, slot: Slot, buffers: Orphan) {
        if let Some(index) = self.posted.iter().position(|&posted| posted == slot) {
            self.posted.remove(index);
            self.finish(slot, Ok(0));
        }
        match self.collect(slot) {
            Some(outcome) => drop(outcome.inspect_err(request::report_unheard)),
            None => self.entries[slot].orphan = Some(buffers),
        }
    }

    /// Takes the buffer back from an unfinished operation, unless MPI holds it.
    fn wrest(&mut self, slot: Slot) -> bool {
        if matches!(self.entries[slot].transfer, Transfer::Over(_)) {
            return self.collect(slot).is_some();
        }
        let stage = self.take_stage(slot);
        if stage.is_none() && !self.entries[slot].pending.is_empty() {
            return false;
        }
        // MPI or the peer may still use the ring, and the entry stays taken for the same reason.
        stage.into_iter().for_each(|stage| Box::leak(stage).drain());
        self.moving.retain(|&other| other != slot);
        self.posted.retain(|&other| other != slot);
        true
    }

    /// Fails what waits for `peer` to begin something. Transfers that it has matched go on.
    pub fn peer_left(&mut self, peer: usize, news: &Error) {
        for &slot in &self.moving {
            if let Transfer::Out(outgoing) = &mut self.entries[slot].transfer {
                outgoing.peer_left(peer, news);
            }
        }
        self.fail_posted(Some(peer), news);
        self.departed.insert(peer, news.clone());
    }

    fn fail_posted(&mut self, peer: Option<usize>, error: &Error) {
        for slot in std::mem::take(&mut self.posted) {
            match &self.entries[slot].transfer {
                Transfer::In(incoming) if peer.is_some_and(|peer| peer != incoming.end.peer) => {
                    self.posted.push_back(slot)
                }
                _ => self.finish(slot, Err(error.clone())),
            }
        }
    }

    /// From now on no message is received. An `orderly` rank reports one that it leaves behind.
    pub fn leave(&mut self, (comm, post): (&Comm, &mut Post), news: &Error, orderly: bool) {
        self.left = Some(orderly);
        self.fail_posted(None, news);
        self.peer_left(comm.rank(), news);
        for packet in std::mem::take(&mut self.unmatched) {
            self.discard((comm, post), packet);
        }
    }
}

impl std::fmt::Debug for Messages {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Messages({} moving, {} posted)", self.moving.len(), self.posted.len())
    }
}
