//! The layout of one ring in shared memory.
//!
//! ```text
//! | control words | the ring's lines | spare lines for a record that runs past the end | the mailbox of a duplex |
//! ```

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{self, AcqRel, Relaxed};

use allcomm_types::units::CACHE_LINE;

use crate::peer_memory::gate::Gate;
use crate::ring::Words;
use crate::segment::MAX_PAGE;

/// The bytes of the stamp that starts a record, and of the round's number that starts a mailbox.
pub(crate) const STAMP: usize = size_of::<u64>();

/// The most bytes in a record: 32 KiB, and room for a header.
pub(crate) const MAX_RECORD: usize = (32 << 10) + 2 * CACHE_LINE - STAMP;

/// The lines of a ring. They hold eight of the longest records, so that copying in and copying out overlap.
pub(crate) const LINES: usize = 4096;

/// The bytes of a ring with all its parts.
pub(crate) const RING_SIZE: usize = 5 * MAX_PAGE;

/// The mailbox starts at the first pair of lines that no record can reach.
const MAILBOX_LINE: usize = (LINES + MAX_RECORD / CACHE_LINE + 2).next_multiple_of(2);

/// The bytes that are left for the mailbox's data: 32,248.
pub(crate) const MAILBOX_DATA: usize =
    RING_SIZE - size_of::<ControlWords>() - MAILBOX_LINE * CACHE_LINE - STAMP;
const _: () = assert!(MAILBOX_DATA == 32_248);

/// A value in a pair of cache lines of its own.
#[repr(C, align(128))]
pub(crate) struct Padded<T>(pub T);

#[repr(C)]
struct ControlWords {
    /// The reader's position.
    head: Padded<AtomicU64>,
    /// The reader's way in to the buffers that the writer has lent through this ring.
    gate: Gate,
    /// The number of ends that have yet to let go of the ring.
    holders: AtomicU64,
}

/// The mailbox in which a [`Duplex`](crate::duplex::Duplex) passes the first record of a round.
#[derive(Clone, Copy)]
pub(crate) struct Mailbox<'a> {
    /// The number of the round whose record it holds.
    pub round: &'a AtomicU64,
    pub data: *mut u8,
}

/// The memory of one ring.
#[derive(Debug)]
pub(crate) struct RingMemory {
    start: *mut u8,
}

// SAFETY: it is an address in a mapping that all threads share.
unsafe impl Send for RingMemory {}

impl RingMemory {
    /// # Safety
    /// [`RING_SIZE`] bytes start at this page, are used only as a ring, and stay mapped for as long as the value lives.
    pub unsafe fn at(start: *mut u8) -> Self {
        Self { start }
    }

    /// Makes it an empty ring that both ends hold. Only the writer can reach it yet.
    pub fn reset(&self) {
        let control = self.control();
        control.gate.reset();
        control.holders.store(2, Relaxed);
        control.head.0.store(0, Relaxed);
        self.stamp(0).store(0, Relaxed);
        self.mailbox().round.store(0, Relaxed);
    }

    /// Gives up one end's hold, and returns whether that was the last.
    pub fn let_go(&self) -> bool {
        self.control().holders.fetch_sub(1, AcqRel) == 1
    }

    pub fn gate(&self) -> &Gate {
        &self.control().gate
    }

    #[inline]
    fn control(&self) -> &ControlWords {
        // SAFETY: `at` was promised a mapped ring, which starts with these words. They are all atomic.
        unsafe { &*self.start.cast() }
    }

    /// The address of a line, which may be a spare one.
    #[inline]
    pub fn line(&self, line: usize) -> *mut u8 {
        self.start.wrapping_add(size_of::<ControlWords>() + line * CACHE_LINE)
    }

    #[inline]
    fn stamp(&self, line: usize) -> &AtomicU64 {
        // SAFETY: the line is in the ring, and the protocol never races this word with a plain write.
        unsafe { AtomicU64::from_ptr(self.line(line % LINES).cast()) }
    }

    #[inline]
    pub fn mailbox(&self) -> Mailbox<'_> {
        let start = self.line(MAILBOX_LINE);
        // SAFETY: the mailbox is part of the ring's memory, and its first word is only used as an atomic.
        let round = unsafe { AtomicU64::from_ptr(start.cast()) };
        Mailbox { round, data: start.wrapping_add(STAMP) }
    }
}

impl Words for RingMemory {
    const LINES: u64 = LINES as u64;

    #[inline]
    fn load_stamp(&self, line: usize, order: Ordering) -> u64 {
        self.stamp(line).load(order)
    }

    #[inline]
    fn store_stamp(&self, line: usize, value: u64, order: Ordering) {
        self.stamp(line).store(value, order);
    }

    #[inline]
    fn load_head(&self, order: Ordering) -> u64 {
        self.control().head.0.load(order)
    }

    #[inline]
    fn store_head(&self, value: u64, order: Ordering) {
        self.control().head.0.store(value, order);
    }
}
