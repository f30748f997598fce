//! The two rings between a pair of ranks that answer each other in rounds, and a faster way for each round's first record.
//!
//! A ring's line crosses between the cores twice: the writer takes it from the reader, and the reader takes it back. So
//! each ring has a *slot* too, and the ends swap slots after every round. Each then writes to the lines that it has just
//! read and still owns, and they cross once.
//!
//! A slot's first word is the number of the round that it holds, stored last. An end writes in a round only after it has
//! read in the one before, which is all that keeps it off a slot that is in use.

use std::slice;
use std::sync::atomic::Ordering::{Acquire, Release};

use allcomm_reduce::prefetch_to_write;

use crate::mesh::{RingReader, RingWriter, SLOT_BYTES};

/// One end.
#[derive(Debug)]
pub struct Duplex {
    writer: RingWriter,
    reader: RingReader,
    /// The rounds whose first records have been written, and read.
    written: u64,
    read: u64,
}

impl Duplex {
    /// The most bytes in the first record of a round.
    pub const MAX_FIRST: usize = SLOT_BYTES - 8;

    /// # Safety
    /// The other end of both rings is one `Duplex` too, or this same one.
    pub unsafe fn new(writer: RingWriter, reader: RingReader) -> Self {
        Self { writer, reader, written: 0, read: 0 }
    }

    /// As [`RingWriter::write_with`], for a record that `is_first` in its round or not.
    #[inline]
    pub fn write_with(&mut self, is_first: bool, len: usize, fill: impl FnOnce(*mut u8)) -> bool {
        if !is_first {
            return self.writer.write_with(len, fill);
        }
        assert!(len <= Self::MAX_FIRST);
        if self.written > self.read {
            return false;
        }
        let (round, data) =
            if self.written.is_multiple_of(2) { self.writer.slot() } else { self.reader.slot() };
        fill(data);
        self.written += 1;
        round.store(self.written, Release);
        true
    }

    /// As [`RingReader::read`]. A first record is taken to have `len` bytes.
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
        let (round, data) =
            if self.read.is_multiple_of(2) { self.reader.slot() } else { self.writer.slot() };
        if round.load(Acquire) != self.read + 1 {
            return None;
        }
        prefetch_to_write(data.wrapping_add(56), len.saturating_sub(56));
        self.read += 1;
        // SAFETY: the slot holds that many bytes, and the next to write it is this end.
        Some(take(unsafe { slice::from_raw_parts(data, len) }))
    }
}
