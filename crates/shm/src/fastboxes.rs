//! Buffers that two ranks hand back and forth, so that a cache line never crosses between cores empty.
//!
//! An outbox costs each of its lines two trips: one to the reader, and one back when the owner writes it
//! again. A *fastbox* is instead written next by the rank that has just read it, in whose cache it then is.
//!
//! Each pair of ranks has two fastboxes, and each of the two *holds* one. Only the holder touches a fastbox. At a
//! step that has agreed, all ranks may [trade](Fastboxes::trade), and each then holds its peers' fastboxes for it.
//! The step orders the old holder's accesses before the new one's.

/// A fastbox takes whole pairs of cache lines, because Intel CPUs fetch lines in pairs.
const LINE_PAIR: usize = 128;

/// The gap behind each fastbox. It keeps those that a fold reads side by side out of each other's cache sets.
const STAGGER: usize = 3 * LINE_PAIR;

/// Fastboxes of fewer bytes have a gap of one pair of lines. A large node has many such, and would fill up with gaps.
const STAGGERED_FROM: usize = 2 << 10;

/// One rank's view of the fastboxes of its node. They form a matrix, with a row in each rank's area.
#[derive(Debug)]
pub(crate) struct Fastboxes {
    /// The address of rank 0's row.
    first_row: usize,
    row_stride: usize,
    column_stride: usize,
    rank: usize,
    /// Whether this rank holds its column, as it does after an odd number of trades, and not its row.
    holds_column: bool,
}

impl Fastboxes {
    /// The bytes of a row of fastboxes that hold `capacity` bytes each.
    pub fn row_size(ranks: usize, capacity: usize) -> usize {
        ranks * Self::stride(capacity)
    }

    fn stride(capacity: usize) -> usize {
        let gap = if capacity < STAGGERED_FROM { LINE_PAIR } else { STAGGER };
        capacity.next_multiple_of(LINE_PAIR) + gap
    }

    pub fn new(first_row: *mut u8, row_stride: usize, capacity: usize, rank: usize) -> Self {
        Self {
            first_row: first_row.expose_provenance(),
            row_stride,
            column_stride: Self::stride(capacity),
            rank,
            holds_column: false,
        }
    }

    /// The fastbox that this rank holds, of the two that it shares with `peer`.
    #[inline]
    pub fn with(&self, peer: usize) -> *mut u8 {
        let row = if self.holds_column { peer } else { self.rank };
        let column = if self.holds_column { self.rank } else { peer };
        let offset = row * self.row_stride + column * self.column_stride;
        std::ptr::with_exposed_provenance_mut(self.first_row + offset)
    }

    /// Swaps fastboxes with every peer. All ranks must do so after the same step.
    #[inline]
    pub fn trade(&mut self) {
        self.holds_column = !self.holds_column;
    }
}
