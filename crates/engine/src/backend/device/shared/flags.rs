//! Meetings without kernels, for processes that share a GPU.
//!
//! Their streams write and wait for *flags*, which are words of pinned memory that the whole node maps. Each pair of ranks
//! counts its meetings. Each rank has a *row* of words, to which its peers write their counts, and its stream waits until
//! those have caught up with its own.

use std::sync::atomic::{
    AtomicU32,
    Ordering::{Relaxed, SeqCst},
};

use allcomm_device::driver::{Flag, has_reached};
use allcomm_device::kernel::MAX_LISTED;
use allcomm_device::{Device, Pinned, Words};
use allcomm_shm::Segment;
use allcomm_types::process::page_size;

use super::peer_set::{Awaiting, PeerSet};
use crate::backend::segments::share_file;
use crate::model::outcome::Outcome;
use crate::progress::team::Team;

/// The word that tells which rank has given up. It has the first row to itself.
const FAILED_RANK: usize = 0;

/// The words in a row: one for each peer that there can be.
const ROW: usize = MAX_LISTED;

/// One rank's view of the node's flags.
#[derive(Debug)]
pub(crate) struct Flags {
    words: Words,
    /// Where each peer's row starts.
    rows: Vec<usize>,
    /// This rank's place among the peers.
    own: usize,
    /// The meetings with each peer that have been enqueued.
    counts: Vec<AtomicU32>,
}

impl Flags {
    /// Collective. The peers are these `ranks`, and this rank is number `own` of them.
    pub fn set_up(team: Team, device: &Device, ranks: &[usize], own: usize) -> Outcome<Self> {
        let topology = &team.member.topology;
        let size = size_of::<u32>() * ROW * (topology.node_ranks().len() + 1);
        let size = size.next_multiple_of(page_size());
        let words = share_file(team, size, |segment: Segment| {
            segment.reserve(0..size)?;
            // SAFETY: the segment stays mapped until it is dropped, and the pin owns it.
            let pinned = unsafe { Pinned::existing(device, segment.as_ptr(), size, segment) }?;
            Words::within(device, pinned)
        })?;
        let rows = ranks.iter().map(|&rank| ROW * (topology.local_rank_of(rank) + 1)).collect();
        let counts = ranks.iter().map(|_| AtomicU32::new(0)).collect();
        Ok(Self { words, rows, own, counts })
    }

    #[inline]
    pub fn failed_rank(&self) -> &AtomicU32 {
        self.words.at(FAILED_RANK)
    }

    pub fn failed_rank_on_device(&self) -> *const u32 {
        self.words.on_device(FAILED_RANK)
    }

    /// The number of meetings with `peer` that have been enqueued.
    pub fn meetings_with(&self, peer: usize) -> u32 {
        self.counts[peer].load(Relaxed)
    }

    /// The index of the word to which this rank writes its count for `peer`.
    fn word_to(&self, peer: usize) -> usize {
        self.rows[peer] + self.own
    }

    /// The index of the word to which `peer` writes its count for this rank.
    fn word_from(&self, peer: usize) -> usize {
        self.rows[self.own] + peer
    }

    /// Counts a meeting with `peers`, and returns what the stream must do for it: all the writes, and then all the waits.
    pub fn next_meeting(&self, peers: PeerSet) -> impl Iterator<Item = Flag> {
        for peer in peers.iter() {
            self.counts[peer].fetch_add(1, SeqCst);
        }
        let others = peers.without(self.own);
        let writes = others.iter().map(|peer| Flag::WriteValue {
            word: self.words.on_device(self.word_to(peer)),
            value: self.meetings_with(peer),
        });
        let waits = others.iter().map(|peer| Flag::WaitValue {
            word: self.words.on_device(self.word_from(peer)),
            value: self.meetings_with(peer),
        });
        writes.chain(waits)
    }

    pub fn awaiting(&self) -> Awaiting {
        let mut awaiting = Awaiting::NOBODY;
        for peer in 0..self.rows.len() {
            let ours = self.words.at(self.word_to(peer)).load(Relaxed);
            let theirs = self.words.at(self.word_from(peer)).load(Relaxed);
            if !has_reached(theirs, ours) {
                awaiting.peers = awaiting.peers.with(peer);
            }
            awaiting.step = awaiting.step.wrapping_add(ours);
        }
        awaiting
    }

    /// Ends the waits that have been enqueued, by writing the flags in the peers' place.
    pub fn release(&self) {
        for peer in (0..self.rows.len()).filter(|&peer| peer != self.own) {
            self.words.at(self.word_from(peer)).store(self.counts[peer].load(SeqCst), SeqCst);
        }
    }
}
