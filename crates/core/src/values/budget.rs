//! Making sure that there is memory for a value before it is decoded.
//!
//! The types that are decoded allocate for themselves, and abort if they can't. So the decoder estimates what each is about
//! to need, and every few megabytes *probes*: it allocates that much in a way that can fail, and frees it untouched.

use super::format::{Coded, CodingError};

/// The most memory that a collection takes while it grows, in multiples of its elements' bytes. A hash table is the worst,
/// when it holds both its old slots and twice as many new ones.
const GROWTH: usize = 4;

/// A B-tree has room for about this many elements however few it holds.
const SMALLEST_NODE: usize = 12;

/// What the allocator adds to a small block, at most.
const OVERHEAD: usize = 32;

/// A value of fewer bytes is decoded with no probe.
const UNPROBED: usize = 1 << 20;

/// Each probe asks for this much more than is needed, and the next one comes when that is spent.
const PROBE_SURPLUS: usize = 8 << 20;

/// The memory that the decoding of one value is known to have.
pub struct Budget {
    /// The bytes that may be allocated before the next probe.
    credit: usize,
    /// The bytes to which the collections that are still being filled may grow. When one is full, this is set back.
    pub promised: usize,
}

impl Budget {
    pub fn new() -> Self {
        Self { credit: UNPROBED, promised: 0 }
    }

    /// Makes sure of the memory for a block of so many `bytes`, which may be allocated next.
    #[inline]
    pub fn spend(&mut self, bytes: usize) -> Coded<()> {
        match self.credit.checked_sub(bytes.saturating_add(OVERHEAD)) {
            Some(left) => self.credit = left,
            None => self.probe(bytes)?,
        }
        Ok(())
    }

    /// Notes that the decoder has itself allocated so many `bytes`, in a way that can fail and so needs no probe.
    #[inline]
    pub fn note_allocated(&mut self, bytes: usize) {
        self.credit = self.credit.saturating_sub(bytes.saturating_add(OVERHEAD));
    }

    /// Makes sure of the memory for a collection of `len` elements of type `T`, which is filled next.
    #[inline]
    pub fn promise<T>(&mut self, len: usize) -> Coded<()> {
        let bytes = len.saturating_mul(GROWTH).max(SMALLEST_NODE).saturating_mul(size_of::<T>());
        self.spend(bytes)?;
        self.promised += bytes;
        Ok(())
    }

    #[cold]
    fn probe(&mut self, bytes: usize) -> Coded<()> {
        let total = bytes.saturating_add(self.promised).saturating_add(PROBE_SURPLUS);
        // Linux refuses one block that is larger than all memory, even where no limit is set, so there are several.
        let mut blocks = [const { Vec::<u8>::new() }; GROWTH];
        for block in &mut blocks {
            block
                .try_reserve_exact(total / GROWTH)
                .map_err(|_| CodingError::out_of_memory(total))?;
        }
        // The compiler may leave out an allocation that nothing uses.
        std::hint::black_box(&blocks);
        self.credit = PROBE_SURPLUS;
        Ok(())
    }
}
