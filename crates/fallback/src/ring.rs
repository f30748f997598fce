//! Where things lie in the pinned memory.
//!
//! A *lap* is [`DEPTH`] slots. A private ring is two laps: this rank's payloads, and its results. A
//! shared ring is a lap of payloads for each rank, and one of results that all ranks fold into.

use std::ops::Range;

use allcomm_device::{Device, Pinned};
use allcomm_types::Result;
use allcomm_types::plan::{Plan, Span};
use allcomm_types::process::page_size;

/// Slots for each direction.
pub(crate) const DEPTH: usize = 4;

/// The default slot, in bytes. With 4 ranks on an H200, 64 MiB take 7.3 ms, and 10.6 ms with twice it.
const SLOT: usize = 2 << 20;

/// The slots of a shared ring shrink so that a lap of all ranks stays within this many bytes,
/// because every rank pins the whole ring, at about a second for each GiB.
const SHARED_LAPS: usize = 256 << 20;

/// The stages overlap only if a call has several rounds: this many, as long as a round moves
/// [`MIN_ROUND`] bytes to pay for its driver calls. With 4 ranks on an H200, 8 MB take 1.17 ms
/// in 8 rounds, 1.28 ms in 4 and 1.61 ms in 16.
const ROUNDS: usize = 8;
const MIN_ROUND: usize = 256 << 10;

/// The bytes in a lap of a shared ring: whole pages, so that each rank can place its own.
fn shared_lap(slot: usize) -> usize {
    (DEPTH * slot).next_multiple_of(page_size())
}

/// Pinned memory, cut into slots.
#[derive(Debug)]
pub struct Ring {
    memory: Pinned,
    slot: usize,
    /// The bytes from one lap to the next.
    lap: usize,
    /// The number of ranks that share it, if they do.
    sharers: Option<usize>,
}

impl Ring {
    /// The slot size for `ranks` ranks: a whole number of cache lines for each.
    pub fn slot_size(ranks: usize, shared: bool, wanted: Option<usize>) -> usize {
        let default = if shared { SLOT.min(SHARED_LAPS / DEPTH / ranks) } else { SLOT };
        (wanted.unwrap_or(default) / ranks / 64).max(1) * 64 * ranks
    }

    /// A ring for this rank alone.
    pub fn private(device: &Device, slot: usize) -> Result<Self> {
        let lap = DEPTH * slot;
        Ok(Self { memory: Pinned::new(device, 2 * lap)?, slot, lap, sharers: None })
    }

    /// The size of a shared ring, and the part of it that `rank` should place near itself.
    pub fn shared_extent(rank: usize, ranks: usize, slot: usize) -> (usize, Range<usize>) {
        let lap = shared_lap(slot);
        let end = if rank + 1 == ranks { ranks + 1 } else { rank + 1 };
        ((ranks + 1) * lap, rank * lap..end * lap)
    }

    /// A ring in `memory`, which all `ranks` ranks of the communicator have mapped.
    pub fn shared(memory: Pinned, ranks: usize, slot: usize) -> Self {
        assert!(memory.size() >= Self::shared_extent(0, ranks, slot).0);
        Self { memory, slot, lap: shared_lap(slot), sharers: Some(ranks) }
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.sharers.is_some()
    }

    /// The bytes of pinned memory that this rank contributes.
    pub fn own_bytes(&self) -> usize {
        self.memory.size() / self.sharers.unwrap_or(1)
    }

    /// How much of each block a round handles. Rounds are of even length, because a short last
    /// copy is as slow as a long one when processes share the GPU.
    pub(crate) fn width(&self, plan: &Plan) -> usize {
        let side_by_side = match self.is_shared() {
            true => plan.outgoing_blocks(),
            false => plan.outgoing_blocks().max(plan.incoming_blocks()),
        };
        let widest = self.slot / side_by_side;
        let wanted = (plan.block / ROUNDS).max(MIN_ROUND).min(widest);
        plan.block.div_ceil(plan.block.div_ceil(wanted).max(1)).max(1).next_multiple_of(64)
    }

    /// The slot into which `rank` downloads.
    pub(crate) fn payload(&self, rank: usize, slot: usize) -> *mut u8 {
        self.at(if self.is_shared() { rank } else { 0 }, slot)
    }

    pub(crate) fn result(&self, slot: usize) -> *mut u8 {
        self.at(self.sharers.unwrap_or(1), slot)
    }

    fn at(&self, lap: usize, slot: usize) -> *mut u8 {
        self.memory.as_ptr().wrapping_add(lap * self.lap + slot * self.slot)
    }

    /// In a shared ring: the piece of every payload that this rank folds, and where the result goes.
    pub(crate) fn folded_by(&self, plan: &Plan, slot: usize, window: Span) -> (Span, *mut u8) {
        let piece = match plan.pattern.personal {
            true => Span { at: plan.rank * window.len, len: window.len },
            false => Span { at: 0, len: window.len }.share(plan.rank, plan.size),
        };
        (piece, self.result(slot).wrapping_add(piece.at))
    }

    /// Where the exchange leaves this rank's block from rank `from`, or the result of a fold.
    pub(crate) fn arrival(&self, plan: &Plan, from: usize, slot: usize, window: Span) -> *const u8 {
        let (start, index) = match (self.is_shared(), plan.pattern.fold) {
            (true, None) => (self.payload(from, slot), plan.outgoing_index(plan.rank)),
            (true, Some(_)) if plan.pattern.scan.is_some() => (self.payload(plan.rank, slot), 0),
            (true, Some(_)) => (self.result(slot), plan.outgoing_index(plan.rank)),
            (false, _) => (self.result(slot), plan.incoming_index(from)),
        };
        start.wrapping_add(index * window.len)
    }
}

#[test]
fn the_ranks_parts_of_a_shared_ring_are_whole_pages_that_cover_it() {
    let slot = Ring::slot_size(3, true, Some(1));
    let mut end = 0;
    for rank in 0..3 {
        let (size, part) = Ring::shared_extent(rank, 3, slot);
        assert!(part.start == end && part.len() >= DEPTH * slot);
        assert_eq!((part.end % page_size(), part.end == size), (0, rank == 2));
        end = part.end;
    }
}
