//! Transfers between pairs of ranks that share slabs.
//!
//! An *outbox* is a fixed place in a rank's slab for the data that it sends to one peer. In a *round*, each rank fills its
//! outboxes for some peers, meets those peers, and reads their outboxes for it. So only neighbours wait for each other, and
//! no memory is mapped after the route's set-up.
//!
//! Each pair has two outboxes in each direction, for its even and its odd meetings. A rank therefore refills an outbox only
//! after a meeting to which the reader came having read it.

use std::ptr::null;
use std::sync::Arc;

use allcomm_device::driver::RawStream;
use allcomm_device::kernel::Guard;
use allcomm_types::Result;

use super::shared::peer_set::PeerSet;
use super::shared::signals::Signals;
use super::shared::slabs::Slabs;
use super::streams::meetings::{MeetingLaunch, Meetings};
use super::streams::turn::Turn;
use crate::model::call::Call;

/// The outboxes of all ranks. They lie at the start of each slab's scratch memory.
#[derive(Debug)]
pub(crate) struct Outboxes {
    slabs: Arc<Slabs>,
    size: usize,
}

impl Outboxes {
    /// The scratch memory that a slab needs for outboxes of that `size`, among so many `ranks`.
    pub(super) fn extent(ranks: usize, size: usize) -> usize {
        2 * ranks * size
    }

    /// The `slabs` are those of all ranks, and have room for the [`extent`](Self::extent).
    pub(super) fn new(slabs: Arc<Slabs>, size: usize) -> Self {
        Self { slabs, size }
    }

    /// The bytes of one outbox, which is also the distance from a pair's even outbox to its odd one.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether the ranks are processes that share a GPU, and so take turns on its compute engine.
    pub fn do_ranks_take_turns(&self) -> bool {
        matches!(self.slabs.signals, Signals::Flags(_))
    }

    /// Begins the rounds of a `call`, which the kernels compare with their peers' at each meeting.
    pub fn begin<'a, 't>(&'a self, turn: &'a mut Turn<'t>, call: &Call) -> OutboxRounds<'a, 't> {
        let meetings = Meetings::new(turn, &self.slabs, call, MeetingLaunch::ArriveThenWait);
        OutboxRounds { meetings, size: self.size }
    }
}

/// Where a kernel finds one outbox.
#[derive(Clone, Copy)]
pub(crate) struct OutboxLocation {
    pub address: *mut u8,
    /// If this is not null, the `address` is that of the even outbox, and the kernel picks between the two by this count of
    /// the pair's meetings. That count is on the GPU, so a replay of a graph picks anew.
    pub meeting_count: *const u32,
}

/// One call's rounds.
pub(crate) struct OutboxRounds<'a, 't> {
    meetings: Meetings<'a, 't>,
    size: usize,
}

impl OutboxRounds<'_, '_> {
    pub fn stream(&self) -> RawStream {
        self.meetings.turn.stream()
    }

    /// The guard that every kernel of the call must have.
    pub fn guard(&self) -> Guard {
        self.meetings.guard()
    }

    /// This rank's outbox for `peer`, which it fills before their next meeting.
    pub fn outgoing(&self, peer: usize) -> OutboxLocation {
        let slabs = self.meetings.slabs;
        self.pick(slabs.scratch(slabs.own, 2 * peer * self.size), peer, 1)
    }

    /// The outbox that `peer` has filled for this rank before their last meeting.
    pub fn incoming(&self, peer: usize) -> OutboxLocation {
        let slabs = self.meetings.slabs;
        self.pick(slabs.scratch(peer, 2 * slabs.own * self.size), peer, 0)
    }

    /// Picks between the `even` outbox and its twin, for the meeting with `peer` that is `ahead` of the last one.
    fn pick(&self, even: *mut u8, peer: usize, ahead: usize) -> OutboxLocation {
        let slabs = self.meetings.slabs;
        match &slabs.signals {
            Signals::Kernels(_) => {
                OutboxLocation { address: even, meeting_count: slabs.meeting_count(peer) }
            }
            Signals::Flags(flags) => {
                let parity = (flags.meetings_with(peer) as usize + ahead) % 2;
                OutboxLocation {
                    address: even.wrapping_add(parity * self.size),
                    meeting_count: null(),
                }
            }
        }
    }

    /// Holds the stream until those of `peers` have filled their outboxes too.
    pub fn meet(&mut self, peers: impl Iterator<Item = usize>) -> Result<()> {
        self.meetings.meet(peers.fold(PeerSet::NONE, PeerSet::with))
    }

    /// Ends the call, after its last kernel.
    pub fn end(mut self) -> Result<()> {
        self.meetings.end(PeerSet::NONE)
    }
}
