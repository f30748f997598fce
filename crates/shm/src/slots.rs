//! The layout of the shared memory through which a node's ranks run collectives.
//!
//! Each rank has one *area*, and the areas lie side by side:
//!
//! ```text
//! | slot 0: head, payload | slot 1: head, payload | a row of fastboxes | status |
//! ```
//!
//! The slots are those of the [steps](crate::steps). A payload of up to [`INLINE`] bytes goes in the slot's head, so that a
//! small call's flag, header and data cross between cores in one cache line.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::fastboxes::Fastboxes;
use crate::peer_memory::{Identity, IdentityTable, Loan};
use crate::segment::Segment;
use crate::steps::Flags;
use crate::tuning::Tuning;

/// What a rank says about its call. Ranks agree when theirs are equal.
pub type Header = [u64; 3];

/// The bytes that the flag and the header leave free in their cache line.
const INLINE: usize = 32;

/// A slot has room for a payload of this many bytes, whatever the tuning.
pub(crate) const MIN_PAYLOAD: usize = 32 << 10;

/// Slots and areas start at multiples of the smallest page size.
const ALIGNMENT: usize = 4096;

/// The start of a slot. It is aligned to a pair of cache lines, because Intel CPUs fetch lines in pairs.
#[repr(C, align(128))]
pub(crate) struct SlotHead {
    flag: AtomicU64,
    pub header: Header,
    inline: [u8; INLINE],
    /// Where the owner's source is. It is written only in the first step of a long call.
    pub loan: Loan,
}

/// What a rank publishes outside the steps.
#[repr(C, align(128))]
pub(crate) struct Status {
    /// A random number. Rank 0's tells this node's memory apart from any other's.
    pub name: AtomicU64,
    /// The step in which the rank gave up waiting, or 0.
    pub gave_up_in: AtomicU64,
    /// The hash of the rank's eager calls once it has signed off, or 0.
    pub final_chain: AtomicU64,
    identity: std::cell::UnsafeCell<Identity>,
}

/// The sizes of the parts of an area, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AreaSizes {
    slot: usize,
    fastbox: usize,
    pub total: usize,
}

impl AreaSizes {
    pub fn new(ranks: usize, tuning: Tuning) -> Self {
        let payload = tuning.chunk(ranks).max(MIN_PAYLOAD);
        let slot = (size_of::<SlotHead>() + payload).next_multiple_of(ALIGNMENT);
        let fastbox = tuning.share(ranks);
        let used = 2 * slot + Fastboxes::row_size(ranks, fastbox) + size_of::<Status>();
        Self { slot, fastbox, total: used.next_multiple_of(ALIGNMENT) }
    }

    fn status_offset(self) -> usize {
        self.total - size_of::<Status>()
    }
}

/// The areas of all ranks. Its methods are given only ranks of the node, and parities of 0 or 1.
#[derive(Debug)]
pub(crate) struct Slots {
    pub segment: Segment,
    pub sizes: AreaSizes,
}

impl Slots {
    #[inline]
    pub fn head(&self, rank: usize, parity: usize) -> *mut SlotHead {
        let offset = rank * self.sizes.total + parity * self.sizes.slot;
        self.segment.as_ptr().wrapping_add(offset).cast()
    }

    /// The length of the longest payload.
    #[inline]
    pub fn max_payload(&self) -> usize {
        self.sizes.slot - size_of::<SlotHead>()
    }

    /// Where a slot holds a payload of `len` bytes.
    #[inline]
    pub fn payload(&self, rank: usize, parity: usize, len: usize) -> *mut u8 {
        let offset =
            if len <= INLINE { offset_of!(SlotHead, inline) } else { size_of::<SlotHead>() };
        self.head(rank, parity).cast::<u8>().wrapping_add(offset)
    }

    #[inline]
    fn flag(&self, rank: usize, parity: usize) -> &AtomicU64 {
        // SAFETY: the slots of the node's ranks are mapped, and the field is atomic.
        unsafe { &(*self.head(rank, parity)).flag }
    }

    pub fn status(&self, rank: usize) -> &Status {
        let offset = rank * self.sizes.total + self.sizes.status_offset();
        // SAFETY: the areas of the node's ranks are mapped. A status starts as zeros, and holds only atomics and a cell.
        unsafe { &*self.segment.as_ptr().add(offset).cast() }
    }

    pub fn identities(&self) -> IdentityTable {
        let first = self.sizes.status_offset() + offset_of!(Status, identity);
        IdentityTable { first, stride: self.sizes.total }
    }

    /// The fastboxes as `rank` sees them.
    pub fn fastboxes(&self, rank: usize) -> Fastboxes {
        let first_row = self.segment.as_ptr().wrapping_add(2 * self.sizes.slot);
        Fastboxes::new(first_row, self.sizes.total, self.sizes.fastbox, rank)
    }
}

impl Flags for Slots {
    #[inline]
    fn load(&self, rank: usize, parity: usize, order: Ordering) -> u64 {
        self.flag(rank, parity).load(order)
    }

    #[inline]
    fn store(&self, rank: usize, parity: usize, value: u64, order: Ordering) {
        self.flag(rank, parity).store(value, order);
    }
}

#[test]
fn a_rank_has_about_a_mebibyte_and_a_half_on_a_node_of_any_size() {
    for ranks in 1..=1024 {
        let bytes = AreaSizes::new(ranks, Tuning::detect(ranks)).total;
        assert!(bytes < 1750 << 10, "{bytes} bytes for each of {ranks} ranks");
    }
}
