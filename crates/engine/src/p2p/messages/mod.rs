//! One rank's sends and receives on one communicator: matching them, and keeping them moving.

mod endings;

use std::sync::Arc;

use allcomm_types::{Error, Result};
use rustc_hash::FxHashMap;

use super::departures::Departures;
use super::entry::{Entry, Stand};
use super::incoming::Incoming;
use super::message::Message;
use super::outgoing::{self, MAX_HELD, Outgoing};
use super::posted::Posted;
use super::stage::Stages;
use super::tally::Tally;
use super::unexpected::Unexpected;
use super::wire::{
    self, Context, EAGER, EMPTIED, End, FILLED, IDS, Manner, REPLY, Reply, STREAMED, Step,
};
use crate::model::settings::Settings;
use crate::model::stats::Traffic;
use crate::sys::cleanup::Cleanup;
use crate::sys::losses::Losses;
use crate::transport::channel::{Flush, Outbox};
use crate::transport::packet::{Envelope, Packet};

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

pub(crate) struct Messages {
    pub outbox: Outbox,
    pub traffic: Traffic,
    /// Counts the pieces moved, so that a wait can tell that it isn't idle.
    pub activity: u64,
    entries: Vec<Entry>,
    free: Vec<Slot>,
    unfinished: usize,
    posted: Posted<Slot>,
    unexpected: Unexpected,
    /// The operations that must be polled, oldest first.
    moving: Vec<Slot>,
    sends_by_id: FxHashMap<u16, Slot>,
    last_id: u16,
    departed: Departures,
    has_left: bool,
    /// It has left because of an error or a panic.
    has_failed: bool,
    /// The program has said that the messages that it leaves behind are of no use.
    discards_rest: bool,
    pub losses: Arc<Losses>,
    /// Kept only where the ranks are connected by sockets.
    tally: Option<Tally>,
    piece: usize,
    stages: Stages,
    cleanup: Arc<Cleanup>,
}

impl Messages {
    pub fn new(
        outbox: Outbox,
        settings: &Settings,
        cleanup: Arc<Cleanup>,
        losses: Arc<Losses>,
    ) -> Self {
        Self {
            tally: (!outbox.comm.capabilities.ranks_end_together).then(Tally::default),
            outbox,
            traffic: Traffic::default(),
            activity: 0,
            entries: Vec::new(),
            free: Vec::new(),
            unfinished: 0,
            posted: Posted::new(),
            unexpected: Unexpected::new(settings.unreceived_limit),
            moving: Vec::new(),
            sends_by_id: FxHashMap::default(),
            last_id: 0,
            departed: Departures::default(),
            has_left: false,
            has_failed: false,
            discards_rest: false,
            losses,
            piece: settings.chunk_size.unwrap_or(PIECE),
            stages: Stages::default(),
            cleanup,
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.unfinished == 0 && self.outbox.held() == 0
    }

    #[inline]
    fn insert(&mut self, stand: Stand) -> Slot {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.entries.push(Entry::default());
            self.entries.len() - 1
        });
        let entry = &mut self.entries[slot];
        entry.sends = matches!(stand, Stand::Out(_));
        entry.message = None;
        entry.stand = stand;
        self.unfinished += 1;
        slot
    }

    /// # Safety
    /// The buffer stays valid and unchanged until the operation is over.
    #[inline]
    pub unsafe fn send(&mut self, end: &End, manner: Manner) -> Result<Started> {
        if let Some(cause) = self.departed.of(end.peer) {
            let is_discarded = self.departed.discarders.contains(&end.peer);
            return if is_discarded { Ok(Started::Over(Ok(end.len))) } else { Err(cause.clone()) };
        }
        let id = if end.needs_reply(manner) { self.next_id(end, manner)? } else { 0 };
        let stage = self.stages.take(end, self.piece, self.outbox.is_near(end.peer))?;
        // SAFETY: the caller's promise.
        let kind =
            unsafe { outgoing::announce(&mut self.outbox, end, id, manner, stage.as_deref()) }?;
        if let Some(tally) = self.tally.as_mut().filter(|_| id == 0) {
            tally.count_send(end.peer);
        }
        if id == 0 && self.outbox.held() <= MAX_HELD {
            self.traffic.sent.count(end.bytes(), Default::default());
            return Ok(Started::Over(Ok(end.len)));
        }
        let slot = self.insert(Stand::Out(Outgoing::new(end, id, kind, stage)));
        self.sends_by_id.extend((id != 0).then_some((id, slot)));
        self.set_moving(slot);
        Ok(Started::At(slot))
    }

    fn next_id(&mut self, end: &End, manner: Manner) -> Result<u16> {
        if manner.blocks && end.peer == self.outbox.comm.rank && !self.posted.takes(end.key()) {
            return Err(Error::invalid(
                "this send to oneself would wait for ever for its receive; use send_receive, or start the receive first",
            ));
        }
        if self.sends_by_id.len() >= IDS.into() {
            return Err(Error::invalid(format!("{IDS} long sends are unfinished; wait for some")));
        }
        loop {
            self.last_id = self.last_id % IDS + 1;
            if !self.sends_by_id.contains_key(&self.last_id) {
                return Ok(self.last_id);
            }
        }
    }

    /// # Safety
    /// The buffer stays valid and otherwise unused until the operation is over.
    #[inline]
    pub unsafe fn receive(&mut self, end: &End, blocks: bool) -> Result<Started> {
        if let Some(cause) = self.departed.of(end.peer)
            && self.unexpected.find(Some(end.peer), end.wanted().1).is_none()
        {
            return Err(cause.clone());
        }
        let stage = self.stages.take(end, self.piece, false)?;
        let slot = self.insert(Stand::In(Incoming::new(end, stage, blocks)));
        match self.unexpected.take(end.wanted()) {
            Some(stored) => {
                self.accept(slot, stored.packet());
                self.unexpected.recycle(stored);
            }
            None => self.posted.push(end, slot),
        }
        Ok(Started::At(slot))
    }

    /// Whether a receive from the same node has no message waiting, and no operation to keep in order with or moving.
    #[inline]
    pub fn is_alone(&self, end: &End) -> bool {
        self.is_idle()
            && self.unexpected.is_empty()
            && end.device.is_none()
            && end.wanted() == (Some(end.peer), Some(end.tag))
            && self.outbox.is_near(end.peer)
    }

    /// The outcome of a receive that [is alone](Self::is_alone), if `packet` is its whole message.
    ///
    /// # Safety
    /// The buffer can be written.
    #[inline]
    pub unsafe fn receive_from(&mut self, packet: Packet, end: &End) -> Option<Result<usize>> {
        let Envelope { kind, from, tag, id, .. } = packet.envelope;
        (kind == EAGER && (from, tag) == end.key()).then(|| {
            self.count_arrival(packet);
            let mut incoming = Incoming::new(end, None, true);
            let reply = incoming.accept(packet, self.piece, &mut self.stages, &self.outbox);
            if id != 0 {
                wire::notify(&mut self.outbox, end.peer, REPLY, id, reply as u8);
            }
            let count = |len: &usize| {
                self.traffic.received.count(len * end.element.size(), Default::default());
            };
            incoming.outcome().inspect(count)
        })
    }

    /// The oldest unexpected message from `peer` with `tag`, where `None` is any. An error if none can come,
    /// and for any peer once for each that has failed.
    pub fn probe(&mut self, peer: Option<usize>, tag: Option<u32>) -> Option<Result<Message>> {
        self.unexpected.find(peer, tag).map(Ok).or_else(|| self.none_can_come(peer).map(Err))
    }

    fn none_can_come(&mut self, peer: Option<usize>) -> Option<Error> {
        self.departed.hear_of_threads(&self.outbox.comm);
        self.departed.for_probe(peer, self.outbox.comm.size())
    }

    /// The messages that are waiting for a receive, in words: those from `peer` if there are any.
    pub fn unreceived(&self, peer: Option<usize>) -> Option<String> {
        self.unexpected.list(peer)
    }

    /// Whether `peer` is in a send to this rank, and can't receive until that is over.
    pub fn is_blocking(&self, peer: usize) -> bool {
        self.unexpected.blocks(peer)
    }

    /// Takes a packet of one of this module's kinds. After an error this rank must leave.
    #[inline]
    pub fn handle(&mut self, packet: Packet) -> Result<()> {
        let envelope = packet.envelope;
        match envelope.kind {
            REPLY | EMPTIED => {
                let Some(&slot) = self.sends_by_id.get(&envelope.id) else { return Ok(()) };
                match &mut self.entries[slot].stand {
                    Stand::Out(outgoing) if outgoing.end.peer != packet.from() => {}
                    Stand::Out(outgoing) if envelope.kind == REPLY => {
                        outgoing.hear(Reply::decode(envelope.detail));
                    }
                    Stand::Out(outgoing) => outgoing.emptied(),
                    _ => unreachable!("only sends have ids"),
                }
                self.set_moving(slot);
            }
            FILLED | STREAMED => {
                let takes = |&slot: &Slot| self.entries[slot].stand.take_piece(packet);
                self.activity += u64::from(self.moving.iter().any(takes));
            }
            _ if self.has_left => self.turn_away(packet),
            _ => return self.match_or_keep(packet),
        }
        Ok(())
    }

    #[inline]
    fn match_or_keep(&mut self, packet: Packet) -> Result<()> {
        self.count_arrival(packet);
        if let Some(slot) = self.posted.pop((packet.envelope.from, packet.envelope.tag)) {
            self.accept(slot, packet);
            return Ok(());
        }
        let kept = self.unexpected.push(packet, self.outbox.comm.rank);
        if kept.is_err() {
            self.has_left = true;
            self.has_failed = true;
            self.drain(packet);
        }
        kept
    }

    #[inline]
    fn count_arrival(&mut self, packet: Packet) {
        if let Some(tally) = self.tally.as_mut().filter(|_| packet.envelope.id == 0) {
            tally.count_arrival(packet.from());
        }
    }

    #[inline]
    fn accept(&mut self, slot: Slot, packet: Packet) {
        let Stand::In(incoming) = &mut self.entries[slot].stand else {
            unreachable!("only receives are posted")
        };
        let reply = incoming.accept(packet, self.piece, &mut self.stages, &self.outbox);
        if packet.envelope.id != 0 {
            wire::notify(&mut self.outbox, packet.from(), REPLY, packet.envelope.id, reply as u8);
        }
        self.entries[slot].message = Some(Message::of(packet));
        if packet.envelope.kind != EAGER {
            self.entries[slot].is_behind = self.is_behind(slot);
        }
        self.set_moving(slot);
    }

    #[inline]
    fn set_moving(&mut self, slot: Slot) {
        if !self.entries[slot].is_moving && self.step(slot) {
            self.entries[slot].is_moving = true;
            self.moving.push(slot);
        }
    }

    /// Whether an earlier receive has yet to ask for pieces under this one's id. A sender reuses
    /// an id once MPI has taken the last piece, which may be long before the receiver does.
    fn is_behind(&self, slot: Slot) -> bool {
        let claim = |slot: Slot| match &self.entries[slot].stand {
            Stand::In(incoming) => incoming.unposted_id(),
            _ => None,
        };
        let mut earlier = self.moving.iter().take_while(|&&other| other != slot);
        claim(slot).is_some_and(|ours| earlier.any(|&other| claim(other) == Some(ours)))
    }

    /// Moves every operation as far as it goes without waiting.
    #[inline]
    pub fn advance(&mut self) -> Result<()> {
        let held = self.outbox.held();
        self.outbox.flush(if self.has_left { Flush::All } else { Flush::Oldest })?;
        self.activity += u64::from(self.outbox.held() < held);
        while let Some(slot) = self.posted.first_of_any_rank()
            && let Some(error) = self.none_can_come(None)
        {
            self.try_cancel(slot, &error);
        }
        let mut index = 0;
        while let Some(&slot) = self.moving.get(index) {
            if self.step(slot) {
                index += 1;
            } else {
                self.entries[slot].is_moving = false;
                self.moving.remove(index);
            }
        }
        Ok(())
    }

    /// Returns whether the operation must still be polled.
    #[inline]
    fn step(&mut self, slot: Slot) -> bool {
        if self.entries[slot].is_behind && self.is_behind(slot) {
            return true;
        }
        let Entry { stand, pending, .. } = &mut self.entries[slot];
        let mut context = Context {
            outbox: &mut self.outbox,
            pending,
            piece: self.piece,
            moved: &mut self.activity,
        };
        let step = match stand {
            Stand::Out(outgoing) => outgoing.advance(&mut context),
            Stand::In(incoming) => incoming.advance(&mut context),
            _ => unreachable!("only unfinished operations move"),
        };
        let is_moving = matches!(step, Step::Moving);
        if let Step::Over(outcome) = step {
            self.finish(slot, outcome);
        }
        is_moving
    }

    #[inline]
    fn finish(&mut self, slot: Slot, outcome: Result<usize>) {
        let entry = &mut self.entries[slot];
        let (end, stage, id) = entry.stand.parts().expect("it is unfinished");
        if let (Ok(len), false) = (&outcome, end.address.is_null()) {
            self.traffic.of(id.is_some()).count(len * end.element.size(), Default::default());
        }
        if let Some(stage) = stage.take() {
            self.stages.give_back(stage, outcome.is_ok(), &self.cleanup);
        }
        id.map(|id| self.sends_by_id.remove(&id));
        entry.stand = Stand::Over(outcome);
        entry.is_behind = false;
        self.unfinished -= 1;
        if entry.orphan.is_some() || self.has_left {
            self.finish_unattended(slot);
        }
    }

    /// The outcome, once, if the operation is over.
    #[inline]
    pub fn collect(&mut self, slot: Slot) -> Option<Result<usize>> {
        let stand = &mut self.entries[slot].stand;
        let Stand::Over(outcome) = stand else { return None };
        let outcome = std::mem::replace(outcome, Ok(0));
        *stand = Stand::Free;
        self.free.push(slot);
        Some(outcome)
    }

    /// The message of the receive that has just been [collected](Self::collect) from `slot`.
    #[inline]
    pub fn message_in(&self, slot: Slot) -> Option<Message> {
        self.entries[slot].message
    }
}

impl std::fmt::Debug for Messages {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Messages({} unfinished)", self.unfinished)
    }
}
