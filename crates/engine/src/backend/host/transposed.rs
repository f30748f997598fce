//! A fold in rank order with about `2 log2 N` messages for each of `N` nodes.
//!
//! Such a fold needs all ranks' values of an element in one place. So the nodes run a [butterfly](super::butterfly) on a matrix with a
//! row for each rank. In each round a node gets twice the rows and keeps half the columns, until those are as few as a cache line.
//! It folds its columns, and the rounds are run backwards with the results: one row, or for a scan the row of each rank.

use std::ops::Range;

use allcomm_reduce::{AddressList, Stores, copy, fold, scan};
use allcomm_types::plan::{Plan, Span};
use allcomm_types::{Reduction, Result};

use super::butterfly::{self, Round};
use super::network::Transfers;
use crate::model::topology::Topology;

/// Rows of `len` bytes, `stride` apart.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub first: *mut u8,
    pub stride: usize,
    pub len: usize,
}

impl Rows {
    fn from(self, row: usize, columns: Span) -> Self {
        Self {
            first: self.first.wrapping_add(row * self.stride + columns.at),
            len: columns.len,
            ..self
        }
    }

    fn all(self) -> Span {
        Span { at: 0, len: self.len }
    }

    /// # Safety
    /// Both have so many rows, and are apart.
    unsafe fn copy_to(self, other: Self, count: usize) {
        for row in 0..count {
            // SAFETY: the caller's promise.
            unsafe {
                copy(
                    self.first.add(row * self.stride),
                    other.first.add(row * other.stride),
                    self.len,
                    Stores::Cached,
                );
            };
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Transposed {
    /// Two for the matrix, in turn, and one for what is packed. Only their capacity is used.
    buffers: [Vec<u128>; 3],
    /// The columns before each round.
    widths: Vec<usize>,
    sources: AddressList,
}

fn room(buffer: &mut Vec<u128>, count: usize, len: usize) -> Rows {
    buffer.reserve_exact((count * len).div_ceil(size_of::<u128>()));
    Rows { first: buffer.as_mut_ptr().cast(), stride: len, len }
}

/// The columns that a node keeps and those that it gives away, of so many bytes. A single line stays whole on both.
fn halves(round: &Round, len: usize) -> [Span; 2] {
    let all = Span { at: 0, len };
    let keeps_second = usize::from(round.received.start < round.sent.start);
    if len <= 64 || round.sent.is_empty() || round.received.is_empty() {
        [all; 2]
    } else {
        [keeps_second, 1 - keeps_second].map(|half| all.share(half, 2))
    }
}

impl Transposed {
    /// Replaces the rows of this node's ranks: each by its result in a scan, and else the first by the result.
    ///
    /// # Safety
    /// Those rows can be read and written, and hold the reduction's elements. One rank of each node makes the same call.
    pub unsafe fn fold(
        &mut self,
        wire: &mut Transfers,
        topology: &Topology,
        (plan, reduction): (&Plan, Reduction),
        own: Rows,
    ) -> Result<()> {
        let rows = |nodes: &Range<usize>| topology.start(nodes.start)..topology.start(nodes.end);
        let node = topology.node();
        let is_scan = plan.pattern.scan.is_some();
        // The last round of a node that has a client only hands back.
        let rounds = butterfly::rounds(node, topology.nodes())
            .filter(|it| it.sent.len().max(it.received.len()) < topology.nodes());
        let mut matrix = own;
        let mut held = rows(&(node..node + 1));
        let [next, last, packed] = &mut self.buffers;
        self.widths.clear();
        // SAFETY: each buffer is made as large as what goes in it, and two partners cut alike.
        unsafe {
            for round in rounds.clone() {
                let [kept, given] = halves(&round, matrix.len);
                let theirs = rows(&round.received);
                self.widths.push(matrix.len);
                let both = if theirs.is_empty() {
                    held.clone()
                } else {
                    held.start.min(theirs.start)..held.end.max(theirs.end)
                };
                let count = rows(&round.sent).len();
                let grown = room(next, both.len(), kept.len);
                let outgoing = room(packed, count, given.len);
                matrix.from(0, given).copy_to(outgoing, count);
                matrix
                    .from(0, kept)
                    .copy_to(grown.from(held.start - both.start, grown.all()), held.len());
                let incoming = grown.from(theirs.start.saturating_sub(both.start), grown.all());
                wire.trade(
                    round.peer,
                    (outgoing.first, count * given.len),
                    (incoming.first, theirs.len() * kept.len),
                )?;
                std::mem::swap(next, last);
                matrix = grown;
                held = both;
            }
            if held.len() == plan.size {
                let row = |rank| matrix.from(topology.position(rank), matrix.all()).first;
                let sources = self.sources.of((0..plan.size).map(|rank| row(rank).cast_const()));
                match is_scan {
                    true => scan(plan, reduction, sources, row, matrix.len),
                    false => fold(
                        reduction,
                        plan.size,
                        sources,
                        matrix.first,
                        matrix.len,
                        Stores::Cached,
                    ),
                }
            }
            // The place of a run's results among those that are held, and their number.
            let results = |run: &Range<usize>, held: &Range<usize>| match is_scan {
                _ if run.is_empty() => (0, 0),
                true => (run.start - held.start, run.len()),
                false => (0, 1),
            };
            for (round, &len) in rounds.rev().zip(self.widths.iter().rev()) {
                let [kept, given] = halves(&round, len);
                let theirs = rows(&round.received);
                let ours = if round.sent.is_empty() {
                    held.start..theirs.start
                } else {
                    rows(&round.sent)
                };
                let (our_first, count) = results(&ours, &held);
                let (their_first, their_count) = results(&theirs, &held);
                let [gives, gets] =
                    [round.sent.is_empty() || kept != given, theirs.is_empty() || kept != given]
                        .map(usize::from);
                let whole = room(next, count, len);
                let incoming = room(packed, count, given.len);
                let outgoing = (
                    matrix.from(their_first, matrix.all()).first.cast_const(),
                    gives * their_count * kept.len,
                );
                wire.trade(round.peer, outgoing, (incoming.first, gets * count * given.len))?;
                matrix.from(our_first, matrix.all()).copy_to(whole.from(0, kept), count);
                incoming.copy_to(whole.from(0, given), gets * count);
                std::mem::swap(next, last);
                matrix = whole;
                held = ours;
            }
            matrix.copy_to(own, results(&held, &held).1);
        }
        Ok(())
    }
}
