//! The data of a short call, which piggybacks on the [agreement](super).
//!
//! A rank's *payload* is all that it sends in the call. The payloads of a range of positions merge into one run of bytes, a
//! [`MergedPiece`]. Those of all ranks merge into *the whole*, from which each rank takes its result.

use std::ops::Range;

use allcomm_reduce::{AddressList, Stores, copy, deliver, fold, pack};
use allcomm_shm::Node;
use allcomm_types::plan::{Plan, Ranks, Span};
use allcomm_types::{Op, Reduction};

use crate::model::stages::folds_in_pairs;

/// The most bytes that piggyback. Passing that many from node to node, where a round costs the most, takes about as long
/// as the extra rounds of a separate collective would.
pub(crate) const MAX_PIGGYBACK: usize = Node::MIN_PAYLOAD;

/// The length of a call's payloads, and how they merge.
#[derive(Clone, Copy)]
pub(crate) struct Payloads {
    /// The bytes from each rank that sends.
    pub len: usize,
    pub merge: Merge,
}

#[derive(Clone, Copy)]
pub(crate) enum Merge {
    /// The payloads lie side by side, in the order of their positions.
    Gathered,
    /// Only the root, which has this position, has a payload.
    OfRoot { position: usize },
    /// The payloads are folded into one.
    Folded(Reduction),
}

/// What the payloads of some ranks have merged into.
#[derive(Clone, Copy)]
pub(crate) struct MergedPiece {
    /// The bytes of the whole that it stands for.
    pub span: Span,
    pub address: *const u8,
}

impl MergedPiece {
    /// The address of the byte that is `offset` bytes into the whole, and within the span.
    #[inline]
    fn address_of(self, offset: usize) -> *const u8 {
        self.address.wrapping_add(offset - self.span.at)
    }
}

impl Payloads {
    /// The payloads of a call whose data doesn't piggyback.
    pub const NONE: Self = Self { len: 0, merge: Merge::Gathered };

    /// The payloads of `plan`, if the whole is no longer than `limit` or [`MAX_PIGGYBACK`]. `position` gives a rank's position.
    ///
    /// A fold that has to be made in rank order, as a `reproducible` one may, is gathered and then made by each receiver.
    #[inline]
    pub fn of(
        plan: &Plan,
        limit: usize,
        position: impl Fn(usize) -> usize,
        reproducible: bool,
    ) -> Option<Self> {
        let pattern = &plan.pattern;
        let merge = if let Some(reduction) = pattern.fold
            && pattern.scan.is_none()
            && folds_in_pairs(reduction, reproducible)
        {
            Merge::Folded(reduction)
        } else if let Ranks::Only(root) = pattern.from {
            Merge::OfRoot { position: position(root) }
        } else {
            Merge::Gathered
        };
        let len = plan.outgoing_blocks().saturating_mul(plan.block);
        let whole = match merge {
            Merge::Gathered => len.saturating_mul(plan.size),
            Merge::OfRoot { .. } | Merge::Folded(_) => len,
        };
        (whole <= limit.min(MAX_PIGGYBACK)).then_some(Self { len, merge })
    }

    /// The bytes of the whole that the ranks at these `positions` contribute to.
    #[inline]
    pub fn span(&self, positions: &Range<usize>) -> Span {
        if positions.is_empty() {
            return Span::default();
        }
        match self.merge {
            Merge::Gathered => {
                Span { at: positions.start * self.len, len: positions.len() * self.len }
            }
            Merge::OfRoot { position } if !positions.contains(&position) => Span::default(),
            Merge::OfRoot { .. } | Merge::Folded(_) => Span { at: 0, len: self.len },
        }
    }

    /// Writes this rank's payload to `dst`.
    ///
    /// # Safety
    /// These are the payloads of `plan`, which is valid, and `dst` has room for one.
    #[inline]
    pub unsafe fn pack(&self, plan: &Plan, dst: *mut u8) {
        // SAFETY: the caller's valid plan has `self.len` bytes to send, and the caller vouches for the room.
        unsafe {
            match self.merge {
                // A fold needs this rank's block for itself too, which `pack` leaves out.
                Merge::Folded(_) => copy(plan.src, dst, self.len, Stores::Cached),
                _ => pack(plan, Span { at: 0, len: plan.block }, dst),
            }
        }
    }

    /// Merges `pieces`, which are in the order of their positions, into that `span` of the whole, at `dst`.
    ///
    /// # Safety
    /// The pieces can be read, and `dst` has room for the span. A piece that is folded covers the span, and any other lies
    /// within it.
    #[inline]
    pub unsafe fn merge(
        &self,
        pieces: impl Iterator<Item = MergedPiece>,
        span: Span,
        dst: *mut u8,
        sources: &mut AddressList,
    ) {
        if span.len == 0 {
            return;
        }
        let pieces = pieces.filter(|piece| piece.span.len > 0);
        if let Merge::Folded(reduction) = self.merge {
            let operands = sources.of(pieces.map(|piece| piece.address_of(span.at)));
            let partial = reduction.partial();
            // SAFETY: the caller promises that each piece covers the span, and that `dst` has room for it.
            unsafe { fold(partial, operands.len(), operands, dst, span.len, Stores::Cached) };
            return;
        }
        for piece in pieces {
            let place = dst.wrapping_add(piece.span.at - span.at);
            // SAFETY: the caller promises that the piece lies within the span, for which `dst` has room.
            unsafe { copy(piece.address, place, piece.span.len, Stores::Cached) };
        }
    }

    /// Writes this rank's result from `pieces` that together have all ranks' payloads. `position` gives a rank's position.
    ///
    /// # Safety
    /// These are the payloads of `plan`, which is valid, and the ranks have agreed. The pieces can be read, and each that is
    /// folded covers this rank's block.
    #[inline]
    pub unsafe fn deliver(
        &self,
        plan: &Plan,
        pieces: impl Iterator<Item = MergedPiece> + Clone,
        position: impl Fn(usize) -> usize,
        sources: &mut AddressList,
    ) {
        if self.len == 0 || !plan.receives() {
            return;
        }
        let pieces = pieces.filter(|piece| piece.span.len > 0);
        let stores = Stores::Cached;
        if let Merge::Folded(reduction) = self.merge {
            let own_block = plan.outgoing(plan.rank).at;
            let operands = sources.of(pieces.map(|piece| piece.address_of(own_block)));
            // An average has yet to be divided, and a lone rank's data has been through no fold.
            let is_finished = operands.len() == 1 && reduction.op() != Op::Avg && plan.size > 1;
            // SAFETY: the caller promises that each piece covers this rank's block, which the valid plan's `dst` takes.
            unsafe {
                if is_finished {
                    copy(operands[0], plan.dst, plan.block, stores);
                } else {
                    fold(reduction, plan.size, operands, plan.dst, plan.block, stores);
                }
            }
            return;
        }
        let payload_of = |rank| {
            let position = position(rank);
            let offset = self.span(&(position..position + 1)).at;
            let has_it = |piece: &MergedPiece| offset < piece.span.at + piece.span.len;
            pieces.clone().find(has_it).expect("the payload has come").address_of(offset)
        };
        // SAFETY: the caller's plan is valid, and the pieces have what each sender packed.
        unsafe { deliver(plan, Span { at: 0, len: plan.block }, payload_of, sources, stores) };
    }
}
