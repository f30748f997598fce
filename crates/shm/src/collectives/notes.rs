//! The first step of a call whose parts differ in length.
//!
//! In this step each rank publishes a *note*, which shares the cache line of its header. The ranks learn from the notes
//! whether the call is sound, and how long its longest part is. A sender whose own parts are all short *encloses* them, in
//! case the others' are too. The call then needs no other step. If they are not, or the call is refused, nobody reads them.
//!
//! An outbox has a *cell* for each of its owner's parts, so a receiver finds its own without knowing the others' lengths:
//!
//! ```text
//! | length, part for rank 0 | length, part for rank 1 | ...
//! ```

use allcomm_reduce::{Stores, deliver, pack, prefetch_to_write};
use allcomm_types::Result;
use allcomm_types::plan::{Plan, Span};
use allcomm_types::units::whole_lines;

use crate::node::{Header, Node, Verdict, Wait};

/// What a rank tells all the others about its parts.
pub type Note = [u64; 4];

/// The cells of an outbox share this many bytes, though none has less than a cache line. It bounds what a sender copies
/// in vain.
const ALL_CELLS: usize = 4 << 10;

/// A part starts this many bytes into its cell, which leaves room for its length and suits any element.
const PART_OFFSET: usize = 16;

/// The bytes from one cell of `plan` to the next.
#[inline]
fn cell_size(plan: &Plan) -> usize {
    whole_lines(ALL_CELLS / plan.outgoing_blocks())
}

/// The window in which parts are packed and delivered. It covers all of an enclosed part.
#[inline]
fn cell_window(plan: &Plan) -> Span {
    Span { at: 0, len: cell_size(plan) }
}

impl Node {
    /// Whether an outbox holds the cells of `plan`, so that its call may begin with notes. It is the same on all ranks.
    #[inline]
    pub fn takes_notes(plan: &Plan) -> bool {
        plan.outgoing_blocks() * cell_size(plan) + PART_OFFSET <= Self::MIN_PAYLOAD
    }

    /// Whether a cell of `plan` holds a part of so many `bytes`. A tuning with tiny chunks lowers the limit, so that
    /// short parts still reach the other algorithms.
    #[inline]
    pub fn can_enclose(&self, plan: &Plan, bytes: usize) -> bool {
        bytes <= (cell_size(plan) - PART_OFFSET).min(self.tuning.loans_from)
    }

    #[inline]
    fn own_cells(&self) -> *mut u8 {
        self.outbox(Self::MIN_PAYLOAD)
    }

    #[inline]
    fn cells_of(&self, rank: usize) -> *const u8 {
        self.inbox(rank, Self::MIN_PAYLOAD)
    }

    /// Puts the length of each of this rank's parts in its cell, for the coming step.
    ///
    /// # Safety
    /// `plan` [takes notes](Self::takes_notes).
    #[inline]
    pub unsafe fn list_lengths(&mut self, plan: &Plan) {
        let cell_size = cell_size(plan);
        for to in 0..plan.outgoing_blocks() {
            let cell = self.own_cells().wrapping_add(to * cell_size);
            // SAFETY: the caller promises that the cells fit in the outbox, and each starts at a cache line.
            unsafe { cell.cast::<usize>().write(plan.outgoing(to).len) };
        }
    }

    /// Puts this rank's parts in their cells, for the coming step.
    ///
    /// # Safety
    /// `plan` [takes notes](Self::takes_notes), its source can be read at every outgoing span, and a cell
    /// [holds](Self::can_enclose) the longest of those.
    #[inline]
    pub unsafe fn enclose(&mut self, plan: &Plan) {
        // SAFETY: the caller promises the source, and that the cells fit in the outbox after this offset.
        unsafe { pack(plan, cell_window(plan), self.own_cells().wrapping_add(PART_OFFSET)) };
    }

    /// Takes a [step](Self::step) that publishes this rank's `note`, and whatever is in its cells.
    #[inline]
    pub fn swap_notes(
        &mut self,
        header: &Header,
        note: Note,
        wait: &mut impl Wait,
    ) -> Result<Verdict> {
        // SAFETY: the outbox is aligned, and has room for the length that was asked for.
        unsafe { self.outbox(size_of::<Note>()).cast::<Note>().write(note) };
        self.step(header, wait)
    }

    /// The note of the rank `from`.
    ///
    /// # Safety
    /// That is one of the node's ranks, and all of them [swapped notes](Self::swap_notes) in the last step.
    #[inline]
    pub unsafe fn note_of(&self, from: usize) -> Note {
        // SAFETY: the caller promises that the rank wrote a note there, which stays until this rank's next step.
        unsafe { self.inbox(from, size_of::<Note>()).cast::<Note>().read() }
    }

    /// The bytes of the part that the rank `from` has for this one.
    ///
    /// # Safety
    /// That rank [listed the lengths](Self::list_lengths) of a plan with the same pattern before the last step.
    #[inline]
    pub unsafe fn listed_length(&self, plan: &Plan, from: usize) -> usize {
        let offset = plan.outgoing_index(plan.rank) * cell_size(plan);
        // SAFETY: the caller promises that the rank wrote a length at the start of this cell.
        unsafe { self.cells_of(from).add(offset).cast::<usize>().read() }
    }

    /// Copies or folds the parts that were enclosed for this rank into its `dst`. It takes no step.
    ///
    /// # Safety
    /// `plan` is valid, and every sender [enclosed](Self::enclose) the parts of a matching plan before the last step.
    #[inline]
    pub unsafe fn deliver_enclosed(&mut self, plan: &Plan) {
        let window = cell_window(plan);
        let mut sources = std::mem::take(&mut self.sources);
        let payload = |from| self.cells_of(from).wrapping_add(PART_OFFSET);
        // SAFETY: the caller's plan is valid, and it promises that each sender has packed this window there.
        unsafe { deliver(plan, window, payload, &mut sources, Stores::Cached) };
        self.sources = sources;
        if plan.sends() {
            // A repeat of the call would write these cache lines.
            for to in plan.peers().take(plan.outgoing_blocks()) {
                let cell = self.own_cells().wrapping_add(plan.outgoing_index(to) * window.len);
                prefetch_to_write(cell, PART_OFFSET + plan.outgoing(to).len);
            }
        }
    }
}
