//! The data of a short call, which piggybacks on the agreement.
//!
//! Ranks are named by their *positions*, in the order of their nodes. The payloads of a run of them merge into one stretch of
//! bytes, and every rank's into the whole, from which each takes its result.

use std::ops::Range;

use allcomm_reduce::{AddressList, Stores, copy, deliver, fold, pack};
use allcomm_shm::Node;
use allcomm_types::plan::{Plan, Ranks, Span};
use allcomm_types::{Op, Reduction};

/// The most bytes that piggyback, which cost about as much as the extra rounds of a separate collective would.
/// They pass from node to node, where a round costs the most.
pub(super) const PIGGYBACK: usize = Node::MIN_PAYLOAD;

/// So many bytes from each rank that sends.
#[derive(Clone, Copy)]
pub(super) struct Payloads {
    pub len: usize,
    pub merge: Merge,
}

#[derive(Clone, Copy)]
pub(super) enum Merge {
    /// Side by side.
    Gathered,
    /// Only the rank at this position has one.
    OfRoot(usize),
    Folded(Reduction),
}

/// What some ranks' payloads have merged into: its place in the whole, and its address.
pub(super) type Piece = (Span, *const u8);

impl Payloads {
    pub const NONE: Self = Self { len: 0, merge: Merge::Gathered };

    /// Those of `plan`, if they come to `most` bytes or fewer, which is within [`PIGGYBACK`]. Its fold, if it has one, may be made
    /// in pairs if it `is_tree`.
    #[inline]
    pub fn of(
        plan: &Plan,
        (most, position): (usize, impl Fn(usize) -> usize),
        is_tree: impl FnOnce(Reduction) -> bool,
    ) -> Option<Self> {
        let merge = match (plan.pattern.fold, plan.pattern.from) {
            (Some(it), _) if plan.pattern.scan.is_none() && is_tree(it) => Merge::Folded(it),
            (_, Ranks::Only(root)) => Merge::OfRoot(position(root)),
            _ => Merge::Gathered,
        };
        let len = plan.outgoing_blocks().saturating_mul(plan.block);
        let copies = if matches!(merge, Merge::Gathered) { plan.size } else { 1 };
        (len.saturating_mul(copies) <= most.min(PIGGYBACK)).then_some(Self { len, merge })
    }

    /// The place in the whole of what the ranks at these `positions` hold.
    #[inline]
    pub fn span(&self, positions: &Range<usize>) -> Span {
        match self.merge {
            _ if positions.is_empty() => Span::default(),
            Merge::OfRoot(root) if !positions.contains(&root) => Span::default(),
            Merge::Gathered => {
                Span { at: positions.start * self.len, len: positions.len() * self.len }
            }
            _ => Span { at: 0, len: self.len },
        }
    }

    /// # Safety
    /// They are those of `plan`, which is valid, and `payload` has room for one.
    #[inline]
    pub unsafe fn pack(&self, plan: &Plan, payload: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.merge {
                Merge::Folded(_) => copy(plan.src, payload, self.len, Stores::Cached),
                _ => pack(plan, Span { at: 0, len: plan.block }, payload),
            }
        }
    }

    /// Merges `pieces`, which are in order, into that `span` of the whole, at `dst`.
    ///
    /// # Safety
    /// The pieces can be read, and the span written. Each that is folded covers the span, and others lie within it.
    #[inline]
    pub unsafe fn merge(
        &self,
        pieces: impl Iterator<Item = Piece>,
        (span, dst): (Span, *mut u8),
        sources: &mut AddressList,
    ) {
        let pieces = pieces.filter(|piece| piece.0.len > 0);
        // SAFETY: the caller's promise.
        unsafe {
            match self.merge {
                _ if span.len == 0 => {}
                Merge::Folded(it) => {
                    let sources = sources.of(pieces.map(|(had, at)| at.add(span.at - had.at)));
                    fold(it.partial(), sources.len(), sources, dst, span.len, Stores::Cached);
                }
                _ => pieces.for_each(|(had, at)| {
                    copy(at, dst.add(had.at - span.at), had.len, Stores::Cached);
                }),
            }
        }
    }

    /// Ends `plan`, given `pieces` that together have all ranks' payloads.
    ///
    /// # Safety
    /// As for [`pack`](Self::pack), and the ranks have agreed. Each piece that is folded covers this rank's block.
    #[inline]
    pub unsafe fn deliver(
        &self,
        plan: &Plan,
        (pieces, position): (impl Iterator<Item = Piece> + Clone, impl Fn(usize) -> usize),
        sources: &mut AddressList,
    ) {
        let pieces = pieces.filter(|piece| piece.0.len > 0);
        let stores = Stores::Cached;
        let payload = |from| {
            let at = self.span(&(position(from)..position(from) + 1)).at;
            let (had, start) =
                pieces.clone().find(|(had, _)| at < had.at + had.len).expect("it has come");
            start.wrapping_add(at - had.at)
        };
        // SAFETY: the caller's promise.
        unsafe {
            match self.merge {
                _ if self.len == 0 || !plan.receives() => {}
                Merge::Folded(it) => {
                    let own = plan.outgoing(plan.rank).at;
                    match sources.of(pieces.map(|(had, at)| at.add(own - had.at))) {
                        &[whole] if it.op() != Op::Avg && plan.size > 1 => {
                            copy(whole, plan.dst, plan.block, stores);
                        }
                        sources => fold(it, plan.size, sources, plan.dst, plan.block, stores),
                    }
                }
                _ => deliver(plan, Span { at: 0, len: plan.block }, payload, sources, stores),
            }
        }
    }
}
