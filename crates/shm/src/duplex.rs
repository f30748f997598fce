//! The two rings between a pair of ranks that answer each other in rounds, and a faster way for each round's first record.
//!
//! A ring's line crosses between the cores twice: the writer takes it from the reader, and the reader takes it back. So
//! each ring has a *slot* too, and the ends swap slots after every round. Each then writes to the lines that it has just
//! read and still owns, and they cross once.
//!
//! A slot's first word is the number of the round that it holds, stored last. An end writes in a round only after it has
//! read in the one before, which is all that keeps it off a slot that is in use.

use std::slice;
use std::sync::atomic::Ordering::{self, Acquire, Release};

use allcomm_reduce::prefetch_to_write;
use allcomm_types::units::CACHE_LINE;

use crate::mesh::ends::{RingReader, RingWriter};
use crate::mesh::ring_memory::{SLOT_DATA, STAMP, Slot};

/// The first words of the two slots: in shared memory, or in a model checker. An end's own ring has its slot 0.
pub trait RoundWords {
    /// Reads the number of the round in a slot.
    fn load_round(&self, slot: usize, order: Ordering) -> u64;
    /// Writes the number of the round in a slot.
    fn store_round(&self, slot: usize, round: u64, order: Ordering);
}

/// The numbers of rounds that one end has written and read. Both slots start with a round's number of zero.
#[derive(Debug, Default)]
pub struct RoundCounts {
    written: u64,
    read: u64,
}

impl RoundCounts {
    /// Has `fill` write the slot that it is given. Returns false if the last round has yet to be read.
    #[inline]
    pub fn write(&mut self, slots: &impl RoundWords, fill: impl FnOnce(usize)) -> bool {
        if self.written > self.read {
            return false;
        }
        let slot = (self.written % 2) as usize;
        fill(slot);
        self.written += 1;
        slots.store_round(slot, self.written, Release);
        true
    }

    /// Gives `take` the slot that holds the other end's next round, if it has come.
    #[inline]
    pub fn read<T>(&mut self, slots: &impl RoundWords, take: impl FnOnce(usize) -> T) -> Option<T> {
        let slot = 1 - (self.read % 2) as usize;
        if slots.load_round(slot, Acquire) != self.read + 1 {
            return None;
        }
        self.read += 1;
        Some(take(slot))
    }
}

impl RoundWords for [Slot<'_>; 2] {
    #[inline]
    fn load_round(&self, slot: usize, order: Ordering) -> u64 {
        self[slot].round.load(order)
    }

    #[inline]
    fn store_round(&self, slot: usize, round: u64, order: Ordering) {
        self[slot].round.store(round, order);
    }
}

/// One end of the two rings between a pair of ranks.
#[derive(Debug)]
pub struct Duplex {
    writer: RingWriter,
    reader: RingReader,
    rounds: RoundCounts,
}

impl Duplex {
    /// The most bytes in the first record of a round.
    pub const MAX_FIRST: usize = SLOT_DATA;

    /// Pairs the ring to a rank with the ring from it.
    ///
    /// # Safety
    /// The other end of both rings is one `Duplex` too, or this same one.
    pub unsafe fn new(writer: RingWriter, reader: RingReader) -> Self {
        Self { writer, reader, rounds: RoundCounts::default() }
    }

    /// Has `fill` write a record of `len` bytes: to the slot if it `is_first` in its round, and else to the ring. Returns
    /// false if there is no room yet.
    #[inline]
    pub fn write_with(&mut self, is_first: bool, len: usize, fill: impl FnOnce(*mut u8)) -> bool {
        if !is_first {
            return self.writer.write_with(len, fill);
        }
        assert!(len <= Self::MAX_FIRST);
        let slots = [self.writer.slot(), self.reader.slot()];
        self.rounds.write(&slots, |slot| fill(slots[slot].data))
    }

    /// Gives `take` the next record, if it has come. One that `is_first` in its round is taken to have `len` bytes.
    #[inline]
    pub fn read<T>(
        &mut self,
        is_first: bool,
        len: usize,
        take: impl FnOnce(&[u8]) -> T,
    ) -> Option<T> {
        if !is_first {
            return self.reader.read(take);
        }
        assert!(len <= Self::MAX_FIRST);
        let slots = [self.writer.slot(), self.reader.slot()];
        self.rounds.read(&slots, |slot| {
            let data = slots[slot].data;
            // This end writes these lines next. The first has just come, with the round's number.
            let in_first_line = CACHE_LINE - STAMP;
            prefetch_to_write(data.wrapping_add(in_first_line), len.saturating_sub(in_first_line));
            // SAFETY: the slot holds that many bytes, and the next to write it is this end.
            take(unsafe { slice::from_raw_parts(data, len) })
        })
    }
}
