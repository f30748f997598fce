//! A fold in rank order that costs each of `N` nodes about `2 log2 N` messages.
//!
//! A fold in rank order can't be a tree: it needs all ranks' values of an element in one place. Think of the data as a
//! matrix with a row for each rank, of which each node starts with its own ranks' rows. The nodes transpose it by a
//! [butterfly](super::butterfly). In each round a node gives half of its columns to its partner, and gets the partner's
//! rows of the other half, until the columns are as few as a cache line:
//!
//! ```text
//! node 0 of 4 has:    a a a a          a a . .          a . . .
//!                     . . . .    ->    b b . .    ->    b . . .
//!                     . . . .          . . . .          c . . .
//!                     . . . .          . . . .          d . . .
//! ```
//!
//! Each node then folds its columns, and the rounds run backwards with the results. Those are one row, or for a scan a row
//! for each rank.

use std::ops::Range;

use allcomm_reduce::{AddressList, Stores, copy, fold, scan};
use allcomm_types::plan::{Plan, Span};
use allcomm_types::units::CACHE_LINE;
use allcomm_types::{HostScratch, Reduction, Result};

use super::butterfly::{self, Butterfly, PAIRS, Round, RoundKind, Swap};
use super::transfers::Transfers;
use crate::backend::pairwise::{ReceiveBuffer, SendBuffer};
use crate::model::topology::Topology;

/// Rows of `len` bytes each, which start `stride` bytes apart.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub first: *mut u8,
    pub stride: usize,
    pub len: usize,
}

impl Rows {
    /// Makes room in `scratch` for `count` rows with no gaps.
    fn packed_in(scratch: &mut HostScratch, count: usize, len: usize) -> Result<Self> {
        Ok(Self { first: scratch.reserve(count * len)?, stride: len, len })
    }

    fn row(self, index: usize) -> *mut u8 {
        self.first.wrapping_add(index * self.stride)
    }

    /// The rows from that `index` on.
    fn skip(self, index: usize) -> Self {
        Self { first: self.row(index), ..self }
    }

    /// The same rows, cut down to those `columns`.
    fn columns(self, columns: Span) -> Self {
        Self { first: self.first.wrapping_add(columns.at), len: columns.len, ..self }
    }

    /// The first `count` rows, which have no gaps, as a message.
    fn to_send(self, count: usize) -> SendBuffer {
        SendBuffer { address: self.first, len: count * self.len }
    }

    /// The first `count` rows, which have no gaps, as the room for a message.
    fn to_receive(self, count: usize) -> ReceiveBuffer {
        ReceiveBuffer { address: self.first, len: count * self.len }
    }

    /// Copies the first `count` rows to those of `other`.
    ///
    /// # Safety
    /// Both have that many rows of this length, and they are either the same rows or disjoint.
    unsafe fn copy_to(self, other: Self, count: usize) {
        for index in 0..count {
            // SAFETY: the caller promises that both rows exist, and are equal or disjoint.
            unsafe { copy(self.row(index), other.row(index), self.len, Stores::Cached) };
        }
    }
}

/// The part of the matrix that a node holds.
struct Submatrix {
    rows: Rows,
    /// The positions of the ranks that the rows stand for.
    positions: Range<usize>,
}

impl Submatrix {
    /// The rows from that of the rank at `position` on.
    fn rows_from(&self, position: usize) -> Rows {
        self.rows.skip(position - self.positions.start)
    }
}

/// How two partners divide their columns in one round.
struct Columns {
    kept: Span,
    given: Span,
}

impl Columns {
    /// Divides columns of `len` bytes. A single cache line stays whole on both nodes, and a client hands over all.
    fn of(swap: &Swap, len: usize) -> Self {
        let all = Span { at: 0, len };
        if len <= CACHE_LINE || swap.sent.is_empty() || swap.received.is_empty() {
            return Self { kept: all, given: all };
        }
        let own_half = usize::from(swap.received.start < swap.sent.start);
        Self { kept: all.share(own_half, 2), given: all.share(1 - own_half, 2) }
    }

    fn are_divided(&self) -> bool {
        self.kept != self.given
    }
}

/// What a fold leaves in the matrix.
#[derive(Clone, Copy)]
enum Results {
    /// The first row has the one result.
    InFirstRow,
    /// Each row has its rank's result of a scan.
    InEachRow,
}

impl Results {
    /// How many rows hold the results for the ranks at `positions`.
    fn count(self, positions: &Range<usize>) -> usize {
        match self {
            Self::InFirstRow => positions.len().min(1),
            Self::InEachRow => positions.len(),
        }
    }

    /// The rows of `matrix` that start with the results for the ranks at `positions`.
    fn rows(self, matrix: &Submatrix, positions: &Range<usize>) -> Rows {
        match self {
            Self::InEachRow if !positions.is_empty() => matrix.rows_from(positions.start),
            _ => matrix.rows,
        }
    }
}

/// The memory for transposed folds, which is kept between calls.
#[derive(Debug, Default)]
pub(super) struct Transposed {
    /// The submatrix that the last round made.
    current: HostScratch,
    /// The submatrix that this round makes.
    next: HostScratch,
    /// The columns that a partner works on, with no gaps.
    message: HostScratch,
    /// The length of the rows before each round.
    widths: Vec<usize>,
    sources: AddressList,
}

impl Transposed {
    /// Folds all ranks' rows, given the `own` rows of this node's. In a scan each of those is replaced by its result, and in
    /// any other fold the first one is.
    ///
    /// # Safety
    /// Those rows can be read and written, and hold the reduction's elements. One rank of each node makes the same call, and
    /// the `wire` is among those ranks, in the order of their nodes.
    pub unsafe fn fold(
        &mut self,
        wire: &mut Transfers,
        topology: &Topology,
        plan: &Plan,
        reduction: Reduction,
        own: Rows,
    ) -> Result<()> {
        let node = topology.node();
        let by_positions = |round: Round| {
            let Swap { peer, sent, received } = round.as_swap();
            Swap { peer, sent: topology.positions(sent), received: topology.positions(received) }
        };
        // A client gets its results when its first round is run backwards.
        let rounds = Butterfly::new(node, topology.nodes(), PAIRS).rounds();
        let swaps = rounds.filter(|round| round.kind != RoundKind::HandBack).map(by_positions);

        let mut matrix = Submatrix { rows: own, positions: topology.positions(node..node + 1) };
        self.widths.clear();
        for swap in swaps.clone() {
            self.widths.push(matrix.rows.len);
            // SAFETY: the submatrix is the caller's rows or the last round's, and the partner is in the same round.
            matrix = unsafe { self.trade_columns_for_rows(wire, &swap, &matrix) }?;
        }

        let is_scan = plan.pattern.scan.is_some();
        let is_client = matrix.positions.len() < plan.size;
        if !is_client {
            let Rows { first, len, .. } = matrix.rows;
            let row_of = |rank| matrix.rows.row(topology.position(rank));
            let operands = self.sources.of((0..plan.size).map(|rank| row_of(rank).cast_const()));
            // SAFETY: the submatrix has a row of the caller's elements for each rank, and each result replaces a whole row.
            unsafe {
                if is_scan {
                    scan(plan, reduction, operands, row_of, len);
                } else {
                    fold(reduction, plan.size, operands, first, len, Stores::Cached);
                }
            }
        }

        let results = if is_scan { Results::InEachRow } else { Results::InFirstRow };
        for swap in swaps.rev() {
            let width = self.widths.pop().expect("each round has one");
            // SAFETY: the submatrix is the last round's, and the partner is running the same round backwards.
            matrix = unsafe { self.trade_results(wire, &swap, &matrix, width, results) }?;
        }
        // SAFETY: the submatrix is back to the shape of the caller's rows, which can be written.
        unsafe { matrix.rows.copy_to(own, results.count(&matrix.positions)) };
        Ok(())
    }

    /// Runs one round forwards, and returns the new submatrix.
    ///
    /// # Safety
    /// `matrix` can be read, and lies in the caller's rows or in `self.current`. The peer makes the mirrored call.
    unsafe fn trade_columns_for_rows(
        &mut self,
        wire: &mut Transfers,
        swap: &Swap,
        matrix: &Submatrix,
    ) -> Result<Submatrix> {
        let Columns { kept, given } = Columns::of(swap, matrix.rows.len);
        let ours = &matrix.positions;
        let theirs = &swap.received;
        let positions =
            if theirs.is_empty() { ours.clone() } else { butterfly::joined(ours, theirs) };
        let rows = Rows::packed_in(&mut self.next, positions.len(), kept.len)?;
        let grown = Submatrix { rows, positions };
        let outgoing = Rows::packed_in(&mut self.message, swap.sent.len(), given.len)?;
        let incoming = if theirs.is_empty() {
            ReceiveBuffer::EMPTY
        } else {
            grown.rows_from(theirs.start).to_receive(theirs.len())
        };
        // SAFETY: the caller vouches for `matrix`, the other two buffers were just made to fit, and the peer cuts alike.
        unsafe {
            matrix.rows.columns(given).copy_to(outgoing, swap.sent.len());
            matrix.rows.columns(kept).copy_to(grown.rows_from(ours.start), ours.len());
            wire.swap(swap.peer, outgoing.to_send(swap.sent.len()), incoming)?;
        }
        std::mem::swap(&mut self.current, &mut self.next);
        Ok(grown)
    }

    /// Runs one round backwards. It returns the results for the rows that this node had before that round, which are `width`
    /// bytes long.
    ///
    /// # Safety
    /// `matrix` lies in `self.current`, and has the shape that the round left. The peer makes the mirrored call.
    unsafe fn trade_results(
        &mut self,
        wire: &mut Transfers,
        swap: &Swap,
        matrix: &Submatrix,
        width: usize,
        results: Results,
    ) -> Result<Submatrix> {
        let columns = Columns::of(swap, width);
        let is_proxy = swap.sent.is_empty();
        let is_client = swap.received.is_empty();
        let theirs = &swap.received;
        let ours = if is_proxy { matrix.positions.start..theirs.start } else { swap.sent.clone() };
        // Partners that both kept all columns have the same results already.
        let rows_kept = results.count(&ours);
        let rows_sent = if is_proxy || columns.are_divided() { results.count(theirs) } else { 0 };
        let rows_received = if is_client || columns.are_divided() { rows_kept } else { 0 };

        let whole = Rows::packed_in(&mut self.next, rows_kept, width)?;
        let incoming = Rows::packed_in(&mut self.message, rows_received, columns.given.len)?;
        let outgoing = results.rows(matrix, theirs).to_send(rows_sent);
        // SAFETY: the caller vouches for `matrix`, the other two buffers were just made to fit, and the peer cuts alike.
        unsafe {
            wire.swap(swap.peer, outgoing, incoming.to_receive(rows_received))?;
            results.rows(matrix, &ours).copy_to(whole.columns(columns.kept), rows_kept);
            incoming.copy_to(whole.columns(columns.given), rows_received);
        }
        std::mem::swap(&mut self.current, &mut self.next);
        Ok(Submatrix { rows: whole, positions: ours })
    }
}
