//! Every collective as one geometry: who sends which block to whom, and whether blocks are folded.
//!
//! A *block* is what one rank sends to one other. Routes implement the geometry, not the
//! collectives, so each algorithm is written once:
//!
//! | collective     | senders | receivers | a block for each receiver | folds |
//! |----------------|---------|-----------|---------------------------|-------|
//! | broadcast      | root    | all       | no                        | no    |
//! | all-gather     | all     | all       | no                        | no    |
//! | gather         | all     | root      | no                        | no    |
//! | scatter        | root    | all       | yes                       | no    |
//! | all-to-all     | all     | all       | yes                       | no    |
//! | all-reduce     | all     | all       | no                        | yes   |
//! | reduce         | all     | root      | no                        | yes   |
//! | reduce-scatter | all     | all       | yes                       | yes   |
//! | scan           | all     | all       | no                        | a prefix |
//!
//! A long call runs in *rounds*, each of which handles the same *window* of every block.

use std::ops::Range;

use crate::op::Reduction;

/// Shares start at multiples of this many bytes, which is a cache line and a multiple of every element's size.
const SHARE_ALIGNMENT: usize = 64;

/// A run of bytes in a buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// Where it starts.
    pub at: usize,
    /// How long it is.
    pub len: usize,
}

impl Span {
    /// The piece of this span that `window`, counted from the span's start, covers.
    #[inline]
    pub fn clip(self, window: Span) -> Span {
        let skip = window.at.min(self.len);
        Span { at: self.at + skip, len: window.len.min(self.len - skip) }
    }

    /// Share `index` of this span cut into `shares`, at multiples of 64 bytes from its start, so
    /// that no element and no cache line is split. The last shares may be short or empty.
    #[inline]
    pub fn share(self, index: usize, shares: usize) -> Span {
        let len = self.len.div_ceil(shares).next_multiple_of(SHARE_ALIGNMENT);
        self.clip(Span { at: index * len, len })
    }
}

/// Which ranks play a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ranks {
    /// Every rank.
    All,
    /// The root alone.
    Only(usize),
}

/// Which ranks' blocks a receiver folds, if not all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scan {
    /// It folds those of the ranks up to its own.
    Inclusive,
    /// It folds those of the ranks before its own. Rank 0 receives nothing.
    Exclusive,
}

/// One row of the table above.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// Who sends.
    pub from: Ranks,
    /// Who receives.
    pub to: Ranks,
    /// Whether a sender holds a block for each receiver, rather than one for all of them.
    pub personal: bool,
    /// How a receiver combines its blocks; it keeps them side by side if this is `None`.
    pub fold: Option<Reduction>,
    /// Which prefix of the blocks a receiver folds, if not all. Only `shm` ever scans in place.
    pub scan: Option<Scan>,
}

impl Pattern {
    /// Every rank gets every rank's one block.
    pub const ALL_GATHER: Self =
        Self { from: Ranks::All, to: Ranks::All, personal: false, fold: None, scan: None };

    /// Every rank gets a block of its own from every rank.
    pub const ALL_TO_ALL: Self = Self { personal: true, ..Self::ALL_GATHER };

    /// Every rank gets the root's one block.
    pub const fn broadcast(root: usize) -> Self {
        Self { from: Ranks::Only(root), ..Self::ALL_GATHER }
    }

    /// The root gets every rank's one block.
    pub const fn gather(root: usize) -> Self {
        Self { to: Ranks::Only(root), ..Self::ALL_GATHER }
    }

    /// Every rank gets a block of its own from the root.
    pub const fn scatter(root: usize) -> Self {
        Self { from: Ranks::Only(root), ..Self::ALL_TO_ALL }
    }

    /// Every rank gets the fold of all ranks' blocks.
    pub const fn all_reduce(reduction: Reduction) -> Self {
        Self { fold: Some(reduction), ..Self::ALL_GATHER }
    }

    /// The root gets the fold of all ranks' blocks.
    pub const fn reduce(reduction: Reduction, root: usize) -> Self {
        Self { fold: Some(reduction), ..Self::gather(root) }
    }

    /// Every rank gets the fold of the blocks that all ranks hold for it.
    pub const fn reduce_scatter(reduction: Reduction) -> Self {
        Self { fold: Some(reduction), ..Self::ALL_TO_ALL }
    }

    /// Every rank gets the fold of a prefix of the ranks' blocks.
    pub const fn scan(reduction: Reduction, scan: Scan) -> Self {
        Self { scan: Some(scan), ..Self::all_reduce(reduction) }
    }

    /// The reduction, if all receivers get the same result of it.
    #[inline]
    pub fn common_fold(&self) -> Option<Reduction> {
        if self.personal || self.scan.is_some() { None } else { self.fold }
    }
}

/// One rank's side of a checked call.
///
/// A plan is *valid* when `src` can be read at every [`outgoing`](Self::outgoing) span and `dst`
/// written at every [`incoming`](Self::incoming) one, and both are aligned for the element type. No
/// incoming span overlaps another span, except that a rank's block for itself may be
/// [in place](Self::in_place). The pointers are device addresses on a device route.
#[derive(Clone, Copy, Debug)]
pub struct Plan<'a> {
    /// Who sends what to whom.
    pub pattern: Pattern,
    /// This rank's number.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// The length of a block in bytes, or of the longest on any rank where they vary.
    pub block: usize,
    /// Where the blocks lie, if their lengths vary. Only `shm`, the pairwise algorithm, and the blocking calls of `ipc`
    /// and `staged` fold varying blocks.
    pub varying: Option<Varying<'a>>,
    /// The send buffer; unused on a rank that doesn't send.
    pub src: *const u8,
    /// The receive buffer; unused on a rank that doesn't receive.
    pub dst: *mut u8,
}

/// The places of blocks whose lengths vary.
#[derive(Clone, Copy, Debug)]
pub struct Varying<'a> {
    /// A span of `src` for each receiver if the pattern is personal, else one for all.
    pub outgoing: &'a [Span],
    /// A span of `dst` for each sender if a receiver keeps a block from each, else one for its only block.
    pub incoming: &'a [Span],
}

impl Plan<'_> {
    /// A plan that moves nothing: a barrier.
    #[inline]
    pub fn empty(rank: usize, size: usize) -> Self {
        let pattern = Pattern::ALL_GATHER;
        let nowhere = std::ptr::dangling_mut::<u128>().cast::<u8>();
        Self { pattern, rank, size, block: 0, varying: None, src: nowhere, dst: nowhere }
    }

    /// Whether this rank's block for itself is read and written at one address.
    #[inline]
    pub fn in_place(&self) -> bool {
        if !(self.sends() && self.receives()) {
            return false;
        }
        self.src_at(self.outgoing(self.rank)) == self.dst_at(self.incoming(self.rank))
    }

    /// The ranks that send.
    #[inline]
    pub fn senders(&self) -> Range<usize> {
        self.range(self.pattern.from)
    }

    /// The ranks that receive.
    #[inline]
    pub fn receivers(&self) -> Range<usize> {
        if self.is_exclusive() { 1..self.size } else { self.range(self.pattern.to) }
    }

    #[inline]
    fn is_exclusive(&self) -> bool {
        self.pattern.scan == Some(Scan::Exclusive)
    }

    /// How many ranks' blocks, from the first on, a fold combines for rank `to`.
    #[inline]
    pub fn operands(&self, to: usize) -> usize {
        match self.pattern.scan {
            None => self.size,
            Some(Scan::Inclusive) => to + 1,
            Some(Scan::Exclusive) => to,
        }
    }

    /// Whether this rank's result is a fold of nothing. No route writes that, but the call does.
    #[inline]
    pub fn gets_identity(&self) -> bool {
        self.is_exclusive() && self.rank == 0
    }

    /// Whether the call writes this rank's `dst`.
    #[inline]
    pub fn writes(&self) -> bool {
        self.receives() || self.gets_identity()
    }

    #[inline]
    fn range(&self, ranks: Ranks) -> Range<usize> {
        match ranks {
            Ranks::All => 0..self.size,
            Ranks::Only(root) => root..root + 1,
        }
    }

    /// Whether this rank sends.
    #[inline]
    pub fn sends(&self) -> bool {
        self.senders().contains(&self.rank)
    }

    /// Whether this rank receives.
    #[inline]
    pub fn receives(&self) -> bool {
        self.receivers().contains(&self.rank)
    }

    /// How many blocks a sender holds.
    #[inline]
    pub fn outgoing_blocks(&self) -> usize {
        if self.pattern.personal { self.size } else { 1 }
    }

    /// How many blocks a receiver ends up with.
    #[inline]
    pub fn incoming_blocks(&self) -> usize {
        if self.pattern.fold.is_some() { 1 } else { self.senders().len() }
    }

    /// The bytes that this rank sends or those that it receives, whichever are more.
    #[inline]
    pub fn bytes(&self) -> usize {
        let total = |spans: &[Span]| spans.iter().map(|span| span.len).sum::<usize>();
        match self.varying {
            Some(Varying { outgoing, incoming }) => total(outgoing).max(total(incoming)),
            None => self.outgoing_blocks().max(self.incoming_blocks()) * self.block,
        }
    }

    /// Which of a sender's blocks goes to rank `to`.
    #[inline]
    pub fn outgoing_index(&self, to: usize) -> usize {
        if self.pattern.personal { to } else { 0 }
    }

    /// Which of a receiver's blocks comes from rank `from`.
    #[inline]
    pub fn incoming_index(&self, from: usize) -> usize {
        if self.incoming_blocks() > 1 { from } else { 0 }
    }

    /// Where in `src` this rank's block for rank `to` lies.
    #[inline]
    pub fn outgoing(&self, to: usize) -> Span {
        self.span(self.varying.map(|varying| varying.outgoing), self.outgoing_index(to))
    }

    /// Where in `dst` the block from rank `from` goes, or the result of a fold.
    #[inline]
    pub fn incoming(&self, from: usize) -> Span {
        self.span(self.varying.map(|varying| varying.incoming), self.incoming_index(from))
    }

    #[inline]
    fn span(&self, spans: Option<&[Span]>, index: usize) -> Span {
        match spans {
            Some(spans) => spans[index],
            None => Span { at: index * self.block, len: self.block },
        }
    }

    /// The address of `span` in `src`.
    #[inline]
    pub fn src_at(&self, span: Span) -> *const u8 {
        self.src.wrapping_add(span.at)
    }

    /// The address of `span` in `dst`.
    #[inline]
    pub fn dst_at(&self, span: Span) -> *mut u8 {
        self.dst.wrapping_add(span.at)
    }

    /// The other ranks, starting after this one, so that no two ranks visit the same peer at once.
    #[inline]
    pub fn peers(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        (self.rank + 1..self.size).chain(0..self.rank)
    }

    /// The windows of the rounds, each at most `width` bytes.
    #[inline]
    pub fn windows(&self, width: usize) -> impl ExactSizeIterator<Item = Span> + Clone + use<> {
        let block = self.block;
        (0..block).step_by(width).map(move |at| Span { at, len: width.min(block - at) })
    }

    /// The piece of a sender's `src` that rank `owner` folds in the round for `window`: its own
    /// block if blocks are personal, else its share of the one block.
    #[inline]
    pub fn folded_by(&self, owner: usize, window: Span) -> Span {
        let piece = self.outgoing(owner).clip(window);
        if self.pattern.personal { piece } else { piece.share(owner, self.size) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_a_span_once_and_split_no_cache_line() {
        for len in [0, 1, 63, 64, 65, 1000, 4096] {
            for shares in 1..10 {
                let span = Span { at: 128, len };
                let mut end = span.at;
                for share in (0..shares).map(|index| span.share(index, shares)) {
                    assert_eq!(share.at, end);
                    assert!(share.len == 0 || share.at % 64 == 0);
                    end += share.len;
                }
                assert_eq!(end, span.at + len);
            }
        }
    }

    #[test]
    fn a_window_past_a_short_block_is_empty() {
        let block = Span { at: 10, len: 100 };
        assert_eq!(block.clip(Span { at: 64, len: 64 }), Span { at: 74, len: 36 });
        assert_eq!(block.clip(Span { at: 128, len: 64 }).len, 0);
    }
}
