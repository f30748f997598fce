//! The ways in which a message ends other than by its receive, and which of those lose data.
//!
//! A loss makes the job fail, because no call is left that could return its error. These are losses:
//!
//! - A rank leaves without receiving a short message. The send of any other is still under way, and gets an error.
//! - The program drops a receive that a message has matched, or a send that fails. A request that is still held when
//!   its rank leaves counts as dropped.

use allcomm_types::{Error, ErrorKind};

use super::{Messages, Slot};
use crate::p2p::dropped::{Dropped, write_off};
use crate::p2p::entry::Stand;
use crate::p2p::incoming::Incoming;
use crate::p2p::message::Message;
use crate::p2p::outgoing::Outgoing;
use crate::p2p::unexpected::Unexpected;
use crate::p2p::wire::{self, OFFERS_BUFFER, REPLY, Reply};
use crate::sys::cleanup::Orphan;
use crate::transport::packet::Packet;

/// In a close notice, the count of arrivals that no sender can have passed.
const ALL_ARRIVED: u64 = u64::MAX;

const ADVICE: &str =
    "receive every message, or call discard or discard_rest for those that are of no use";

impl Messages {
    /// Throws away a `message` that a probe has just found. Its send succeeds.
    pub fn discard(&mut self, message: Message) {
        let wanted = (Some(message.source()), Some(message.tag()));
        let stored = self.unexpected.take(wanted).expect("the probe has found it");
        self.discard_packet(stored.packet());
        self.unexpected.recycle(stored);
    }

    fn discard_packet(&mut self, packet: Packet) {
        if packet.envelope.id != 0 {
            let taken = Reply::Taken as u8;
            wire::notify(&mut self.outbox, packet.from(), REPLY, packet.envelope.id, taken);
        }
        self.drain(packet);
    }

    /// Says that the messages that this rank has not received when it leaves are of no use.
    pub fn discard_rest(&mut self) {
        self.discards_rest = true;
    }

    /// For this rank's close notice: whether sends to it succeed from now on, and are thrown away.
    pub fn discards_rest(&self) -> bool {
        self.discards_rest && !self.has_failed
    }

    /// Notes that `peer`, which is about to [leave](Self::peer_left), discards what it has not received.
    pub fn note_discarder(&mut self, peer: usize) {
        self.departed.discarders.insert(peer);
    }

    /// Whether a message that this rank never receives is a loss. After a failure there is an error already.
    fn wants_all(&self) -> bool {
        !self.discards_rest && !self.has_failed
    }

    /// Takes the first packet of a message that this rank has left without receiving.
    #[cold]
    pub(super) fn turn_away(&mut self, packet: Packet) {
        if self.wants_all() && packet.envelope.id == 0 && self.losses.first().is_none() {
            let rank = self.outbox.comm.rank;
            let message = Message::of(packet);
            let what = format!("rank {rank} left a communicator without receiving {message}");
            self.lose(&what, [rank, packet.from()]);
        }
        self.drain(packet);
    }

    /// Takes the pieces of a message that has no receive, so that MPI lets its sender go.
    pub(super) fn drain(&mut self, packet: Packet) {
        if let Some(incoming) = Incoming::discarding(packet, self.piece) {
            let slot = self.insert(Stand::In(incoming));
            self.entries[slot].orphan = Some(Box::new(()));
            self.entries[slot].is_behind = self.is_behind(slot);
            self.set_moving(slot);
        }
    }

    /// Records that the `receiver` never got a message of the `sender`'s.
    fn lose(&self, what: &str, [receiver, sender]: [usize; 2]) {
        let legend = self.outbox.comm.legend(&[receiver, sender]);
        let error = Error::new(ErrorKind::Mismatch, format!("{what}{legend}; {ADVICE}"));
        self.losses.add(error.blaming([receiver]));
    }

    /// For this rank's close notice: how many of the short messages of `peer` have arrived.
    pub fn arrivals_from(&self, peer: usize) -> u64 {
        let tally = self.tally.as_ref().filter(|_| self.wants_all());
        tally.map_or(ALL_ARRIVED, |tally| tally.arrivals_from(peer))
    }

    /// Compares the `arrivals` in the close notice of `peer` with the short messages that this rank has sent it.
    pub fn check_arrivals(&self, peer: usize, arrivals: u64) {
        let missed = self.tally.as_ref().map_or(0, |tally| tally.missed_by(peer, arrivals));
        if missed > 0 {
            let rank = self.outbox.comm.rank;
            let what = format!(
                "rank {peer} left a communicator without receiving {missed} message(s) from rank {rank}"
            );
            self.lose(&what, [peer, rank]);
        }
    }

    /// Has the next wait for anybody report a rank's death, as it would a failure.
    pub fn note_death(&mut self, cause: &Error) {
        self.departed.add_failure(cause);
    }

    /// Records the loss, if there is one, in an operation that the program will never wait for.
    fn write_off(&self, slot: Slot) {
        let entry = &self.entries[slot];
        match &entry.stand {
            Stand::In(_) | Stand::Over(_) if !entry.sends => {
                write_off(&self.losses, Dropped::Receive(entry.message), None);
            }
            Stand::Over(Err(error)) => {
                let error = error.clone().during("send");
                write_off(&self.losses, Dropped::SendOrCollective, Some(&error));
            }
            _ => {}
        }
    }

    /// Follows the end of an operation that was dropped, or whose rank has left.
    #[cold]
    pub(super) fn finish_unattended(&mut self, slot: Slot) {
        let orphan = self.entries[slot].orphan.take();
        if self.entries[slot].sends && (orphan.is_some() || !self.has_failed) {
            self.write_off(slot);
        }
        if let Some(orphan) = orphan {
            self.cleanup.free_later(orphan);
            self.collect(slot);
        }
    }

    /// Takes a receive off the list of those posted, if it is still there.
    fn unpost(&mut self, slot: Slot) -> bool {
        let Stand::In(incoming) = &self.entries[slot].stand else { return false };
        self.posted.remove(&incoming.end, slot)
    }

    /// Ends a receive that is not yet matched, and frees its slot. Says whether it was one.
    pub fn withdraw(&mut self, slot: Slot) -> bool {
        let was_posted = self.unpost(slot);
        if was_posted {
            self.finish(slot, Err(Error::invalid("withdrawn")));
            self.collect(slot);
        }
        was_posted
    }

    /// Keeps `buffers` until the operation is over. A receive that is not yet matched is withdrawn.
    /// Makes no MPI call.
    pub fn abandon(&mut self, slot: Slot, buffers: Orphan) {
        if !self.withdraw(slot) {
            self.write_off(slot);
            if self.collect(slot).is_none() {
                self.entries[slot].orphan = Some(buffers);
                return;
            }
        }
        self.cleanup.free_later(buffers);
    }

    /// Ends an operation with `error` if it is unfinished. Returns false if MPI holds its buffer.
    pub fn try_cancel(&mut self, slot: Slot, error: &Error) -> bool {
        let entry = &mut self.entries[slot];
        let Some((_, stage, _)) = entry.stand.parts() else { return true };
        if stage.is_none() && !entry.pending.iter().all(|transfer| transfer.withdraws_on_drop()) {
            return false;
        }
        entry.pending.clear();
        // MPI or the peer may still use the stage.
        stage.take().into_iter().for_each(|stage| drop(Box::leak(stage).copies.drain()));
        if let Stand::Out(Outgoing { kind: OFFERS_BUFFER, end, .. }) = &entry.stand {
            self.outbox.revoke(end.peer);
        }
        if std::mem::take(&mut entry.is_moving) {
            self.moving.retain(|&other| other != slot);
        }
        self.unpost(slot);
        self.finish(slot, Err(error.clone()));
        true
    }

    /// Fails what waits for `peer` to begin something. What it has matched goes on if it left in order.
    pub fn peer_left(&mut self, peer: usize, cause: &Error, orderly: bool) {
        for slot in 0..if self.unfinished > 0 { self.entries.len() } else { 0 } {
            if self.entries[slot].stand.parts().is_none_or(|(end, ..)| end.peer != peer) {
                continue;
            }
            if self.unpost(slot) {
                self.finish(slot, Err(cause.clone()));
            } else if (orderly || !self.try_cancel(slot, cause))
                && let Stand::Out(outgoing) = &mut self.entries[slot].stand
            {
                if self.departed.discarders.contains(&peer) {
                    outgoing.hear(Reply::Taken);
                } else {
                    outgoing.give_up(cause);
                }
                self.set_moving(slot);
            }
        }
        self.departed.add(peer, cause);
    }

    /// From now on no message is received. A rank that is not `orderly` has an error of its own to report.
    pub fn leave(&mut self, cause: &Error, orderly: bool) {
        self.has_left = true;
        self.has_failed = !orderly || cause.kind() != ErrorKind::PeerLeft;
        if self.discards_rest() {
            self.note_discarder(self.outbox.comm.rank);
        }
        if !self.has_failed {
            (0..self.entries.len()).for_each(|slot| self.write_off(slot));
        }
        if !orderly {
            // The peers cancel their ends too, and only MPI's transfers go on without them.
            for slot in 0..self.entries.len() {
                match &self.entries[slot].stand {
                    Stand::Out(outgoing) if !outgoing.is_in_transfers() => {
                        self.try_cancel(slot, cause)
                    }
                    Stand::In(incoming) if incoming.needs_packets() => self.try_cancel(slot, cause),
                    _ => false,
                };
            }
        }
        for slot in self.posted.all() {
            self.try_cancel(slot, cause);
        }
        self.peer_left(self.outbox.comm.rank, cause, true);
        while let Some(stored) = self.unexpected.take((None, None)) {
            self.turn_away(stored.packet());
        }
        self.unexpected = Unexpected::default();
    }
}
