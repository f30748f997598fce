//! The streamed messages that can't go on until their peers have done something.
//!
//! A rank may have thousands of them, so a poll must not visit each. A receive is found by the packet that brings its next
//! piece. The sends to one rank all wait for the same ring, so only the oldest of them is tried.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::step::Stall;
use super::wire::PieceChannel;

/// The slots of the sends that wait for room in the ring to one rank, oldest first.
struct SendQueue {
    peer: usize,
    slots: VecDeque<usize>,
}

/// The slots of one rank's stalled operations.
#[derive(Default)]
pub(super) struct StalledStreams {
    receives: FxHashMap<PieceChannel, usize>,
    /// A queue for each rank whose ring has ever been full.
    queues: Vec<SendQueue>,
    /// The number of sends in all queues.
    sends: usize,
}

impl StalledStreams {
    /// Lists the operation in `slot`, which is not listed.
    pub fn add(&mut self, slot: usize, stall: Stall) {
        match stall {
            Stall::ForPiece(channel) => {
                self.receives.insert(channel, slot);
            }
            Stall::ForRoom { peer } => {
                self.queue_for(peer).push_back(slot);
                self.sends += 1;
            }
        }
    }

    /// Forgets the operation in `slot`, which was listed with that `stall`.
    pub fn remove(&mut self, slot: usize, stall: Stall) {
        match stall {
            Stall::ForPiece(channel) => {
                self.receives.remove(&channel);
            }
            Stall::ForRoom { peer } => {
                let slots = self.queue_for(peer);
                let index = slots.iter().position(|&other| other == slot).expect("it is listed");
                slots.remove(index);
                self.sends -= 1;
            }
        }
    }

    fn queue_for(&mut self, peer: usize) -> &mut VecDeque<usize> {
        let index = self.queues.iter().position(|queue| queue.peer == peer).unwrap_or_else(|| {
            self.queues.push(SendQueue { peer, slots: VecDeque::new() });
            self.queues.len() - 1
        });
        &mut self.queues[index].slots
    }

    /// The receive that waits for the pieces of a `channel`.
    pub fn receive_of(&self, channel: PieceChannel) -> Option<usize> {
        self.receives.get(&channel).copied()
    }

    #[inline]
    pub fn has_sends(&self) -> bool {
        self.sends > 0
    }

    /// The number of queues of sends, of which some may be empty.
    pub fn queues(&self) -> usize {
        self.queues.len()
    }

    /// The oldest send in the `queue` with that index.
    pub fn oldest_send(&self, queue: usize) -> Option<usize> {
        self.queues[queue].slots.front().copied()
    }
}
