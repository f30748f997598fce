//! The segment of a pool, and the directories in which ranks list and find rings.

use std::cell::UnsafeCell;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use allcomm_types::{Error, ErrorKind, Result, lock};

use super::ring_memory::{Padded, RING_SIZE, RingMemory};
use crate::peer_memory::{Identity, IdentityTable, PeerKind, PeerMemory};
use crate::segment::{MAX_PAGE, Segment, numa_node};

/// A rank can write this many rings at a time for each rank of its node, over all communicators and halos. A ring that is not
/// in use costs only addresses.
const RINGS_FOR_A_PEER: usize = 16;

/// The number of rings that a rank can write is within these bounds.
pub(super) const MIN_RINGS: usize = 256;
const MAX_RINGS: usize = 4096;

const _: () = assert!(size_of::<Directory>() <= MAX_PAGE);

/// The number of rings that each of so many `ranks` can write.
fn capacity(ranks: usize) -> usize {
    (ranks * RINGS_FOR_A_PEER).clamp(MIN_RINGS, MAX_RINGS)
}

/// The bytes of a rank's area: a page for its directory, and then its rings.
fn area_size(ranks: usize) -> usize {
    MAX_PAGE + capacity(ranks) * RING_SIZE
}

/// The key of a ring that is not in use.
const FREE: u64 = 0;

/// What the owner of an area tells the other ranks, and where they ring for it.
#[repr(C)]
struct Directory {
    /// The number of rings that have been opened to the owner.
    doorbell: Padded<AtomicU64>,
    /// The NUMA node that the owner runs on.
    numa_node: AtomicU32,
    identity: UnsafeCell<Identity>,
    /// No ring from this index on has been used.
    used: AtomicUsize,
    /// The [`key`] of each ring, or [`FREE`]. Those past the pool's [`capacity`] are never touched.
    keys: [AtomicU64; MAX_RINGS],
}

/// The key of the ring to rank `to` in `context`. Its lowest bit keeps it from being [`FREE`].
fn key(context: u64, to: usize) -> u64 {
    (context ^ to as u64) << 1 | 1
}

/// Which of a pool's rings one is.
#[derive(Clone, Copy, Debug)]
pub(super) struct RingId {
    /// The rank that writes it, and in whose area it lies.
    pub writer: usize,
    pub index: usize,
}

/// One rank's handle on the rings of its node. Ranks are numbered within the node.
#[derive(Debug)]
pub struct RingPool {
    segment: Segment,
    rank: usize,
    size: usize,
    area_size: usize,
    pub(super) peers: PeerMemory,
    /// This is held while a ring is opened, which any of the rank's threads may do.
    opening: Mutex<()>,
}

impl RingPool {
    /// The size of the segment for so many ranks. Little of it is ever backed by memory.
    pub fn extent(ranks: usize) -> usize {
        ranks * area_size(ranks)
    }

    /// Joins the other ranks on a fresh segment of that [extent](Self::extent). No rank uses the pool before all have joined.
    pub fn new(mut segment: Segment, rank: usize, size: usize) -> Result<Arc<Self>> {
        assert!(rank < size && segment.size() == Self::extent(size));
        let area_size = area_size(size);
        let directory_size = offset_of!(Directory, keys) + capacity(size) * size_of::<AtomicU64>();
        segment.reserve(rank * area_size..rank * area_size + directory_size)?;
        segment.close_file();
        segment.hide_from_dumps();
        let identities =
            IdentityTable { first: offset_of!(Directory, identity), stride: area_size };
        let peers = if segment.is_private() { PeerKind::Threads } else { PeerKind::Processes };
        // SAFETY: each directory has a place for its owner's identity, and the pool is used only once all have joined.
        let peers = unsafe { PeerMemory::join(&segment, identities, rank, size, peers) }?;
        let pool = Self { segment, rank, size, area_size, peers, opening: Mutex::new(()) };
        pool.directory(rank).numa_node.store(numa_node(), Relaxed);
        Ok(Arc::new(pool))
    }

    /// Whether the process of `rank` is known to have ended.
    pub fn has_died(&self, rank: usize) -> bool {
        self.peers.has_died(rank)
    }

    /// A number that changes whenever a ring is opened to this rank.
    #[inline]
    pub fn doorbell(&self) -> u64 {
        self.directory(self.rank).doorbell.0.load(Acquire)
    }

    #[inline]
    fn directory(&self, rank: usize) -> &Directory {
        assert!(rank < self.size);
        // SAFETY: each area starts with a directory, which starts as zeros, and holds only atomics and a cell.
        unsafe { &*self.segment.as_ptr().add(rank * self.area_size).cast() }
    }

    /// The bytes of a `ring` in the segment.
    fn range_of(&self, ring: RingId) -> Range<usize> {
        let start = ring.writer * self.area_size + MAX_PAGE + ring.index * RING_SIZE;
        start..start + RING_SIZE
    }

    /// # Safety
    /// The result is dropped before the pool is.
    pub(super) unsafe fn memory_of(&self, ring: RingId) -> RingMemory {
        assert!(ring.writer < self.size && ring.index < capacity(self.size));
        // SAFETY: the ring lies in the segment, which the caller keeps mapped by keeping the pool.
        unsafe { RingMemory::at(self.segment.as_ptr().add(self.range_of(ring).start)) }
    }

    /// Makes an empty ring to rank `to` in `context`, and lists it. It fails if there is no room or no memory.
    pub(super) fn add_ring(&self, context: u64, to: usize) -> Result<RingId> {
        let _opening = lock(&self.opening);
        let directory = self.directory(self.rank);
        let keys = &directory.keys[..capacity(self.size)];
        let Some(index) = keys.iter().position(|key| key.load(Acquire) == FREE) else {
            let message =
                format!("all {} of a rank's rings in shared memory are in use", keys.len());
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        };
        let ring = RingId { writer: self.rank, index };
        // A reader that polls memory of another socket pays for each miss, where a writer's stores are posted.
        let readers_node = self.directory(to).numa_node.load(Relaxed);
        if readers_node != numa_node() {
            self.segment.prefer(self.range_of(ring), readers_node);
        }
        self.segment.reserve(self.range_of(ring))?;
        // SAFETY: the memory is used only within this statement.
        unsafe { self.memory_of(ring) }.reset();
        directory.keys[index].store(key(context, to), Release);
        directory.used.fetch_max(index + 1, Relaxed);
        self.directory(to).doorbell.0.fetch_add(1, Release);
        Ok(ring)
    }

    /// Looks for the ring that rank `from` has listed for this one in `context`.
    pub(super) fn look_up_ring(&self, context: u64, from: usize) -> Option<RingId> {
        let directory = self.directory(from);
        let wanted = key(context, self.rank);
        let mut keys = directory.keys.iter().take(directory.used.load(Relaxed));
        let index = keys.position(|key| key.load(Acquire) == wanted)?;
        let ring = RingId { writer: from, index };
        // The writer has reserved the pages, so this only maps them here ahead of their use.
        let _ = self.segment.reserve(self.range_of(ring));
        Some(ring)
    }

    /// Gives a ring's pages back, and its place in the directory.
    ///
    /// # Safety
    /// Both ends have let go of it.
    pub(super) unsafe fn remove_ring(&self, ring: RingId) {
        // SAFETY: a ring starts on a page, and the caller promises that no end needs its contents.
        unsafe { self.segment.release(self.range_of(ring)) };
        self.directory(ring.writer).keys[ring.index].store(FREE, Release);
    }
}
