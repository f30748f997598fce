//! Where things lie in the pinned memory.
//!
//! A call goes through the ring in *rounds*, each of which handles one window of every block. A rank downloads its *payload*
//! for a round into a *slot*, and the exchange leaves the *result* in another.
//!
//! A *lap* is [`DEPTH`] slots. A private ring is two laps: this rank's payloads, and its results. A
//! shared ring is a lap of payloads for each rank, and one of results that all ranks fold into.

use std::ops::Range;

use allcomm_device::{Device, Pinned};
use allcomm_types::Result;
use allcomm_types::plan::{Plan, Span};
use allcomm_types::process::page_size;
use allcomm_types::units::CACHE_LINE;

/// The slots for each direction.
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

/// One round of a call.
#[derive(Clone, Copy)]
pub(crate) struct Round {
    /// Its number, counted from 0. It uses slot `number % DEPTH` of each lap.
    pub number: usize,
    /// The part of each block that it handles.
    pub window: Span,
}

/// Rounds `wanted` down to a whole number of cache lines for each of the `ranks`, and at least one.
fn whole_lines(wanted: usize, ranks: usize) -> usize {
    (wanted / ranks / CACHE_LINE).max(1) * CACHE_LINE * ranks
}

/// The bytes in a lap of a shared ring: whole pages, so that each rank can place its own.
fn shared_lap(slot: usize) -> usize {
    (DEPTH * slot).next_multiple_of(page_size())
}

/// Pinned memory, cut into slots.
#[derive(Debug)]
pub struct Ring {
    memory: Pinned,
    /// The bytes of a slot.
    slot: usize,
    /// The bytes from one lap to the next.
    lap: usize,
    /// The number of ranks that share it, if they do.
    sharers: Option<usize>,
}

impl Ring {
    /// The slot size of a private ring among so many `ranks`, near the one that is `wanted`, if any.
    pub fn private_slot_size(ranks: usize, wanted: Option<usize>) -> usize {
        whole_lines(wanted.unwrap_or(SLOT), ranks)
    }

    /// The slot size of a ring that so many `ranks` share, near the one that is `wanted`, if any.
    pub fn shared_slot_size(ranks: usize, wanted: Option<usize>) -> usize {
        whole_lines(wanted.unwrap_or(SLOT.min(SHARED_LAPS / DEPTH / ranks)), ranks)
    }

    /// A ring for this rank alone.
    pub fn private(device: &Device, slot: usize) -> Result<Self> {
        let lap = DEPTH * slot;
        Ok(Self { memory: Pinned::new(device, 2 * lap)?, slot, lap, sharers: None })
    }

    /// The bytes of a shared ring.
    pub fn shared_size(ranks: usize, slot: usize) -> usize {
        (ranks + 1) * shared_lap(slot)
    }

    /// The part of a shared ring that `rank` should place near itself. The last rank's includes the results.
    pub fn shared_part(rank: usize, ranks: usize, slot: usize) -> Range<usize> {
        let lap = shared_lap(slot);
        let end = if rank + 1 == ranks { ranks + 1 } else { rank + 1 };
        rank * lap..end * lap
    }

    /// A ring in `memory`, which all `ranks` ranks of the communicator have mapped.
    pub fn shared(memory: Pinned, ranks: usize, slot: usize) -> Self {
        assert!(memory.size() >= Self::shared_size(ranks, slot));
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
        let side_by_side = if self.is_shared() {
            plan.outgoing_blocks()
        } else {
            plan.outgoing_blocks().max(plan.incoming_blocks())
        };
        let widest = self.slot / side_by_side;
        let wanted = (plan.block / ROUNDS).max(MIN_ROUND).min(widest);
        let rounds = plan.block.div_ceil(wanted).max(1);
        plan.block.div_ceil(rounds).max(1).next_multiple_of(CACHE_LINE)
    }

    /// The rounds of `plan`, in order.
    pub(crate) fn rounds(&self, plan: &Plan) -> impl Iterator<Item = Round> + Clone + use<> {
        plan.windows(self.width(plan)).enumerate().map(|(number, window)| Round { number, window })
    }

    /// The slot into which `rank` downloads.
    pub(crate) fn payload(&self, rank: usize, round: Round) -> *mut u8 {
        let lap = if self.is_shared() { rank } else { 0 };
        self.slot_in(lap, round)
    }

    /// The slot of the result, which is in the last lap.
    pub(crate) fn result(&self, round: Round) -> *mut u8 {
        self.slot_in(self.sharers.unwrap_or(1), round)
    }

    fn slot_in(&self, lap: usize, round: Round) -> *mut u8 {
        self.memory.as_ptr().wrapping_add(lap * self.lap + round.number % DEPTH * self.slot)
    }

    /// Where the exchange leaves this rank's block from rank `from`, or the result of a fold.
    pub(crate) fn arrival(&self, plan: &Plan, from: usize, round: Round) -> *const u8 {
        let block_in = |slot: *mut u8, index: usize| slot.wrapping_add(index * round.window.len);
        if !self.is_shared() {
            block_in(self.result(round), plan.incoming_index(from))
        } else if plan.pattern.fold.is_none() {
            block_in(self.payload(from, round), plan.outgoing_index(plan.rank))
        } else if plan.pattern.scan.is_some() {
            self.payload(plan.rank, round)
        } else {
            block_in(self.result(round), plan.outgoing_index(plan.rank))
        }
    }
}

/// Sets `in_slot` to where a `window` of each of the `blocks` lies in a slot.
pub(crate) fn lay_out_in_slot(
    blocks: impl Iterator<Item = Span>,
    window: Span,
    in_slot: &mut Vec<Span>,
) {
    in_slot.clear();
    for (index, block) in blocks.enumerate() {
        in_slot.push(Span { at: index * window.len, len: block.clip(window).len });
    }
}

#[test]
fn the_ranks_parts_of_a_shared_ring_are_whole_pages_that_cover_it() {
    let slot = Ring::shared_slot_size(3, Some(1));
    let size = Ring::shared_size(3, slot);
    let mut end = 0;
    for rank in 0..3 {
        let part = Ring::shared_part(rank, 3, slot);
        assert!(part.start == end && part.len() >= DEPTH * slot);
        assert_eq!(part.end % page_size(), 0);
        assert_eq!(part.end == size, rank == 2);
        end = part.end;
    }
}
