//! The memory of the [protocol](super::protocol).
//!
//! Each rank has an *area* of shared memory. It starts with the ring, then has the number of the
//! rank's last record in the backlog and that of the last [started](super::started) call that it has finished, and ends
//! with the segments.

use std::sync::atomic::{AtomicU64, Ordering};

use super::protocol::{SEGMENT_BYTES, SEGMENTS, Words, slot_of};
use crate::segment::MAX_PAGE;

/// The number of records in a ring.
pub(super) const RECORDS: u64 = 128;

/// The longest payload that a record holds itself.
pub(super) const MAX_INLINE: usize = 88;

const RING_BYTES: usize = RECORDS as usize * size_of::<Record>();

/// The two words are a record apart, since waiting ranks read the first while the second is written.
const LAST_FINISHED_AT: usize = RING_BYTES + size_of::<Record>();

/// The bytes that are in use before the segments.
pub(super) const RING_AND_WORD_BYTES: usize = LAST_FINISHED_AT + size_of::<AtomicU64>();

/// How many calls ahead a rank asks for the cache line of its own record. A line takes about two
/// short calls to come.
pub(super) const OWN_PREFETCH_DISTANCE: u64 = 8;

/// The offset of the segments in an area, which is the start of a page of any size.
pub(super) const FIRST_SEGMENT: usize = MAX_PAGE;

pub(super) const AREA_BYTES: usize = FIRST_SEGMENT + SEGMENTS * SEGMENT_BYTES;

/// One call of one rank. The first 24 bytes of an inline payload share a cache line with the rest.
#[repr(C, align(128))]
pub(super) struct Record {
    number: AtomicU64,
    pub chain: u32,
    /// The offset of the payload in the rank's area.
    pub payload_at: u32,
    pub header: [u64; 3],
    inline: [u8; MAX_INLINE],
}

/// Returns the offset in an area of the payload that record `number` holds itself.
#[inline]
pub(super) fn inline_payload_at(number: u64) -> usize {
    record_at(slot_of::<Areas>(number)) + std::mem::offset_of!(Record, inline)
}

#[inline]
fn record_at(slot: usize) -> usize {
    slot * size_of::<Record>()
}

/// The areas of all ranks of a node.
#[derive(Clone, Copy)]
pub(super) struct Areas {
    start: *mut u8,
    ranks: usize,
}

impl Areas {
    /// # Safety
    /// `start` is on a page, and has an area for each of the `ranks` behind it. They stay mapped for
    /// as long as the result is used, and their atomic words are only ever accessed as atomics.
    #[inline]
    pub unsafe fn new(start: *mut u8, ranks: usize) -> Self {
        Self { start, ranks }
    }

    /// Returns the address of that `offset` in the area of `rank`.
    #[inline]
    pub fn address(&self, rank: usize, offset: usize) -> *mut u8 {
        assert!(rank < self.ranks);
        self.start.wrapping_add(rank * AREA_BYTES + offset)
    }

    /// Returns the slot of `rank`'s ring in which record `number` belongs.
    #[inline]
    pub fn record(&self, rank: usize, number: u64) -> *mut Record {
        self.address(rank, record_at(slot_of::<Self>(number))).cast()
    }

    #[inline]
    fn number(&self, rank: usize, slot: usize) -> &AtomicU64 {
        let record = self.record(rank, slot as u64);
        // SAFETY: `record` is in an area, which the maker of `self` keeps mapped, and the field is atomic.
        unsafe { &(*record).number }
    }

    #[inline]
    fn last_in_backlog(&self, rank: usize) -> &AtomicU64 {
        let word = self.address(rank, RING_BYTES);
        // SAFETY: the word is aligned as the ring is, and the maker of `self` keeps it mapped and atomic.
        unsafe { AtomicU64::from_ptr(word.cast()) }
    }

    #[inline]
    pub fn last_finished(&self, rank: usize) -> &AtomicU64 {
        let word = self.address(rank, LAST_FINISHED_AT);
        // SAFETY: the word is aligned as a record is, and the maker of `self` keeps it mapped and atomic.
        unsafe { AtomicU64::from_ptr(word.cast()) }
    }
}

impl Words for Areas {
    const RECORDS: u64 = RECORDS;

    #[inline]
    fn load_number(&self, rank: usize, slot: usize, order: Ordering) -> u64 {
        self.number(rank, slot).load(order)
    }

    #[inline]
    fn store_number(&self, rank: usize, slot: usize, number: u64, order: Ordering) {
        self.number(rank, slot).store(number, order);
    }

    #[inline]
    fn load_last_in_backlog(&self, rank: usize, order: Ordering) -> u64 {
        self.last_in_backlog(rank).load(order)
    }

    #[inline]
    fn store_last_in_backlog(&self, rank: usize, number: u64, order: Ordering) {
        self.last_in_backlog(rank).store(number, order);
    }
}
