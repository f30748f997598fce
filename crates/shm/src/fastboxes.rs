//! Buffers that two ranks hand back and forth, so that a cache line never crosses between cores empty.
//!
//! An outbox costs each of its lines two trips: one to the reader, and one back when the owner writes it
//! again. A *fastbox* is instead written next by the rank that has just read it, in whose cache it then is.
//!
//! Each pair of ranks has two fastboxes, and each of the two *holds* one. Only the holder touches a fastbox. At a
//! step that has agreed, all ranks may [trade](Fastboxes::trade), and each then holds its peers' fastboxes for it.
//! The step orders the old holder's accesses before the new one's.

/// Keeps the fastboxes, which a fold reads side by side, out of each other's cache sets.
const STAGGER: usize = 384;

#[derive(Debug)]
pub(crate) struct Fastboxes {
    /// The address of rank 0's row, which has a fastbox for each rank.
    first: usize,
    row_stride: usize,
    cell_stride: usize,
    rank: usize,
    traded: bool,
}

impl Fastboxes {
    /// The bytes of a row of fastboxes that hold `share` bytes each.
    pub fn row(ranks: usize, share: usize) -> usize {
        (ranks * Self::stride(share)).next_multiple_of(4096)
    }

    fn stride(share: usize) -> usize {
        share.next_multiple_of(128) + STAGGER
    }

    pub fn new(first: *mut u8, row_stride: usize, share: usize, rank: usize) -> Self {
        Self {
            first: first.expose_provenance(),
            row_stride,
            cell_stride: Self::stride(share),
            rank,
            traded: false,
        }
    }

    /// The fastbox that this rank holds, of the two that it shares with `peer`.
    #[inline]
    pub fn with(&self, peer: usize) -> *mut u8 {
        let (row, column) = if self.traded { (peer, self.rank) } else { (self.rank, peer) };
        let offset = row * self.row_stride + column * self.cell_stride;
        std::ptr::with_exposed_provenance_mut(self.first + offset)
    }

    /// Swaps fastboxes with every peer. All ranks must do so after the same step.
    #[inline]
    pub fn trade(&mut self) {
        self.traded = !self.traded;
    }
}
