//! The protocol by which the ranks of a node exchange data in a collective.
//!
//! Each rank owns two *slots*, each with a flag, and only the owner writes them. Ranks move in
//! numbered *steps*, and step `n` uses the slots of parity `n % 2`. In each step a rank
//!
//! 1. writes its slot,
//! 2. [publishes](Steps::publish) it, by storing `n` in the slot's flag (release), and
//! 3. waits until [all have arrived](Steps::absent), when every rank's flag holds `n` (acquire).
//!
//! It may then read any rank's slot of step `n`, up to the moment it publishes step `n + 1`. No
//! slot is overwritten under a reader: its owner next writes it for step `n + 2`, which it starts
//! only after everyone has published `n + 1`. So no flag is ever reset or acknowledged, and a step
//! costs one cache-line transfer from each rank.
//!
//! The protocol is generic over its flags so that `tests/suite/steps_model.rs` can run this very code under a
//! model checker.

use std::sync::atomic::Ordering;

/// The flags of all ranks, initially zero.
pub trait Flags {
    /// Loads the flag of a rank's slot.
    fn load(&self, rank: usize, parity: usize, order: Ordering) -> u64;
    /// Stores the flag of a rank's slot.
    fn store(&self, rank: usize, parity: usize, value: u64, order: Ordering);
}

/// One rank's position in the protocol.
#[derive(Debug)]
pub struct Steps {
    rank: usize,
    size: usize,
    published: u64,
}

impl Steps {
    /// The position of `rank`, one of `size` ranks, before the first step.
    pub fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, published: 0 }
    }

    /// The number of the step that this rank published last.
    pub fn number(&self) -> u64 {
        self.published
    }

    /// The parity of this rank's slot that it may write, for the coming step.
    #[inline]
    pub fn writing(&self) -> usize {
        self.reading() ^ 1
    }

    /// The parity of the slots that it may read, once nobody is absent.
    #[inline]
    pub fn reading(&self) -> usize {
        (self.published % 2) as usize
    }

    /// Hands this rank's slot to the others, and gives up reading those of the previous step.
    #[inline]
    pub fn publish(&mut self, flags: &impl Flags) {
        self.published += 1;
        flags.store(self.rank, self.reading(), self.published, Ordering::Release);
    }

    /// Whether `rank` has yet to publish the current step.
    #[inline]
    pub fn is_absent(&self, flags: &impl Flags, rank: usize) -> bool {
        rank != self.rank && flags.load(rank, self.reading(), Ordering::Acquire) != self.published
    }

    /// How many ranks have yet to publish the current step. Looking at all of them, rather than
    /// stopping at the first, lets the cache misses overlap.
    #[inline]
    pub fn absent(&self, flags: &impl Flags) -> usize {
        (0..self.size).map(|rank| usize::from(self.is_absent(flags, rank))).sum()
    }
}
