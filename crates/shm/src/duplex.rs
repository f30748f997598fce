//! The two rings between a pair of ranks that answer each other in rounds, and a faster way for each round's first record.
//!
//! A ring's line crosses between the cores twice: the writer takes it from the reader, and the reader takes it back. So
//! each ring has a *mailbox* too, and the ends swap mailboxes after every round. Each then writes to the lines that it has just
//! read and still owns, and they cross once.
//!
//! A mailbox's first word is the number of the round that it holds, stored last. An end writes in a round only after it has
//! read in the one before, which is all that keeps it off a mailbox that is in use.

use std::slice;
use std::sync::atomic::Ordering::{self, Acquire, Release};

use allcomm_reduce::{prefetch, prefetch_to_write};
use allcomm_types::units::CACHE_LINE;

use crate::ring_pool::ends::{RingReader, RingWriter};
use crate::ring_pool::ring_memory::{MAILBOX_DATA, Mailbox, STAMP};

/// So many bytes of a record are fetched ahead of its reading. More would only wait for the core's fill buffers.
const FETCHED_EARLY: usize = 2048;

/// The first words of the two mailboxes: in shared memory, or in a model checker. An end's own ring has its mailbox 0.
pub trait RoundWords {
    /// Reads the number of the round in a mailbox.
    fn load_round(&self, mailbox: usize, order: Ordering) -> u64;
    /// Writes the number of the round in a mailbox.
    fn store_round(&self, mailbox: usize, round: u64, order: Ordering);
}

/// The numbers of rounds that one end has written and read. Both mailboxes start with a round's number of zero.
#[derive(Debug, Default)]
pub struct RoundCounts {
    written: u64,
    read: u64,
}

impl RoundCounts {
    /// Has `fill` write the mailbox that it is given. Returns false if the last round has yet to be read.
    #[inline]
    pub fn write(&mut self, mailboxes: &impl RoundWords, fill: impl FnOnce(usize)) -> bool {
        if self.written > self.read {
            return false;
        }
        let mailbox = (self.written % 2) as usize;
        fill(mailbox);
        self.written += 1;
        mailboxes.store_round(mailbox, self.written, Release);
        true
    }

    /// Gives `take` the mailbox that holds the other end's next round, if it has come.
    #[inline]
    pub fn read<T>(
        &mut self,
        mailboxes: &impl RoundWords,
        take: impl FnOnce(usize) -> T,
    ) -> Option<T> {
        if !self.has_come(mailboxes) {
            return None;
        }
        let mailbox = self.next_to_read();
        self.read += 1;
        Some(take(mailbox))
    }

    /// The mailbox in which the other end's next round comes.
    #[inline]
    fn next_to_read(&self) -> usize {
        1 - (self.read % 2) as usize
    }

    #[inline]
    fn has_come(&self, mailboxes: &impl RoundWords) -> bool {
        mailboxes.load_round(self.next_to_read(), Acquire) == self.read + 1
    }
}

impl RoundWords for [Mailbox<'_>; 2] {
    #[inline]
    fn load_round(&self, mailbox: usize, order: Ordering) -> u64 {
        self[mailbox].round.load(order)
    }

    #[inline]
    fn store_round(&self, mailbox: usize, round: u64, order: Ordering) {
        self[mailbox].round.store(round, order);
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
    pub const MAX_FIRST: usize = MAILBOX_DATA;

    /// Pairs the ring to a rank with the ring from it.
    ///
    /// # Safety
    /// The other end of both rings is one `Duplex` too, or this same one.
    pub unsafe fn new(writer: RingWriter, reader: RingReader) -> Self {
        Self { writer, reader, rounds: RoundCounts::default() }
    }

    #[inline]
    fn mailboxes(&self) -> [Mailbox<'_>; 2] {
        [self.writer.mailbox(), self.reader.mailbox()]
    }

    /// Starts to fetch the line that shows whether the next round has come.
    #[inline]
    pub fn fetch_round(&self) {
        prefetch(self.mailboxes()[self.rounds.next_to_read()].data);
    }

    /// If the next round has come, starts to fetch the beginning of its first record, which has `len` bytes.
    #[inline]
    pub fn fetch_first_record(&self, len: usize) {
        let mailboxes = self.mailboxes();
        if self.rounds.has_come(&mailboxes) {
            take_lines(mailboxes[self.rounds.next_to_read()], len.min(FETCHED_EARLY));
        }
    }

    /// Has `fill` write a record of `len` bytes: to the mailbox if it `is_first` in its round, and else to the ring. Returns
    /// false if there is no room yet.
    #[inline]
    pub fn write_with(&mut self, is_first: bool, len: usize, fill: impl FnOnce(*mut u8)) -> bool {
        if !is_first {
            return self.writer.write_with(len, fill);
        }
        assert!(len <= Self::MAX_FIRST);
        let mailboxes = [self.writer.mailbox(), self.reader.mailbox()];
        self.rounds.write(&mailboxes, |mailbox| fill(mailboxes[mailbox].data))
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
        let mailboxes = [self.writer.mailbox(), self.reader.mailbox()];
        self.rounds.read(&mailboxes, |mailbox| {
            take_lines(mailboxes[mailbox], len);
            let data = mailboxes[mailbox].data;
            // SAFETY: the mailbox holds that many bytes, and the next to write it is this end.
            take(unsafe { slice::from_raw_parts(data, len) })
        })
    }
}

/// Starts to take the lines of a record of `len` bytes that has come in a `mailbox`, since this end writes them next. The first
/// has just come, with the round's number.
#[inline]
fn take_lines(mailbox: Mailbox, len: usize) {
    let in_first_line = CACHE_LINE - STAMP;
    prefetch_to_write(mailbox.data.wrapping_add(in_first_line), len.saturating_sub(in_first_line));
}
