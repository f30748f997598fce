//! One rank's memory for one case: what it holds before the call, and what it must hold after.
//!
//! Both buffers and their guards lie in one run of bytes, which a device takes in one copy:
//!
//! ```text
//! | guard | source | guard | guard | destination | guard |
//! ```

use std::ops::Range;

use allcomm::Op;
use fastrand::Rng;

use super::case::{Block, Case, Fault};
use super::digest::digest;
use super::inputs;
use super::number::{Bits, Format, load, show, store};
use super::reference::{self, Slack};

/// A block repeats after this many elements, so that a long one is cheap to predict. It is a prime,
/// so no chunk or share is a multiple of it, and a misplaced one still shows.
const PERIOD: usize = 509;

/// The least bytes in a guard: the widest vector.
const GUARD: usize = 64;

/// Reused from case to case.
#[derive(Debug, Default)]
pub struct Buffers {
    pub before: Vec<u8>,
    after: Vec<u8>,
    /// In bytes. The source is empty in a call in place.
    pub src: Range<usize>,
    pub dst: Range<usize>,
    pub sent: BlockLayout,
    pub received: BlockLayout,
    /// For each element of a period of the result; empty if it must match bit for bit.
    slack: Vec<Slack>,
}

/// Where a buffer's blocks lie, in elements.
#[derive(Debug, Default)]
pub struct BlockLayout {
    pub counts: Vec<usize>,
    pub offsets: Vec<usize>,
    len: usize,
}

impl BlockLayout {
    /// Several blocks that vary lie in reverse, with gaps.
    fn new<'a>(case: &Case, rank: usize, blocks: impl Iterator<Item = &'a Block>) -> Self {
        let counts: Vec<_> = blocks.map(|&block| case.len_of(block, rank)).collect();
        let mut offsets = vec![0; counts.len()];
        let mut len = 0;
        let scatters = case.collective.varies() && counts.len() > 1;
        for turn in 0..counts.len() {
            let index = if scatters { counts.len() - 1 - turn } else { turn };
            offsets[index] = len + usize::from(scatters) * (turn % 3);
            len = offsets[index] + counts[index];
        }
        Self { counts, offsets, len }
    }
}

impl Buffers {
    /// With `any_order`, a fold may differ from the serial one by its rounding.
    pub fn set(&mut self, case: &Case, rank: usize, any_order: bool) {
        let outgoing = case.outgoing(rank);
        let incoming = case.incoming(rank);
        let size = case.element.size();
        let excess = match case.fault {
            Some(Fault::Length(culprit)) if culprit.is_none_or(|culprit| culprit == rank) => size,
            _ => 0,
        };
        // In place, a rank that receives nothing still passes its own block.
        let places = match incoming.is_empty() && case.in_place {
            true => vec![outgoing.clone()],
            false => incoming.clone(),
        };
        self.sent = BlockLayout::new(case, rank, outgoing.iter().filter(|_| !case.in_place));
        self.received = BlockLayout::new(case, rank, places.iter().map(|blocks| &blocks[0]));

        // A quarter of the cases are aligned on all ranks, which the widest kernels need.
        let mut random = Rng::with_seed(digest((case.seed, rank)));
        let mut skew = || if case.seed.is_multiple_of(4) { 0 } else { 1 + 2 * random.usize(..4) };
        self.before.clear();
        // Guards differ by buffer and rank, so that one copied over another shows.
        self.src = self.append(skew() * size, self.sent.len * size, 0x40 | (rank % 64) as u8);
        self.dst =
            self.append(skew() * size, self.received.len * size + excess, !(rank % 64) as u8);

        let values =
            |block| Values { case, period: case.len_of(block, rank).min(PERIOD), any_order };
        let place = |buffer: &Range<usize>, places: &BlockLayout, index: usize| {
            let start = buffer.start + places.offsets[index] * size;
            start..start + places.counts[index] * size
        };
        for (index, &own) in outgoing.iter().enumerate() {
            let at = match places.iter().position(|blocks| blocks.contains(&own)) {
                Some(index) if case.in_place => place(&self.dst, &self.received, index),
                _ => place(&self.src, &self.sent, index),
            };
            tile(&values(own).block(own), size, &mut self.before[at]);
        }

        self.after.clone_from(&self.before);
        self.slack.clear();
        for (index, blocks) in incoming.iter().enumerate().filter(|_| case.fault.is_none()) {
            let result = match case.op {
                Some(op) => {
                    values(blocks[0]).fold(op, (blocks[0].to, case.operands(rank)), &mut self.slack)
                }
                None => values(blocks[0]).block(blocks[0]),
            };
            tile(&result, size, &mut self.after[place(&self.dst, &self.received, index)]);
        }
    }

    fn append(&mut self, skew: usize, len: usize, filler: u8) -> Range<usize> {
        let start = self.before.len() + GUARD + skew;
        self.before.resize((start + len + GUARD).next_multiple_of(GUARD), filler);
        start..start + len
    }

    /// Compares the memory after the call with what it must hold, and describes the first difference.
    pub fn judge(&self, case: &Case, found: &[u8]) -> Result<(), String> {
        if found == self.after {
            return Ok(());
        }
        let element = case.element;
        let size = case.element.size();
        let allowed = |at: usize, expected, found| match Format::of(element) {
            Some(format) if !self.slack.is_empty() && self.dst.contains(&at) => {
                self.slack[(at - self.dst.start) / size % PERIOD].allows(format, expected, found)
            }
            _ => false,
        };
        let elements = self.after.chunks_exact(size).zip(found.chunks_exact(size)).enumerate();
        let mut wrong = elements
            .filter(|(_, (expected, found))| expected != found)
            .map(|(index, (expected, found))| (index * size, load(expected), load(found)))
            .filter(|&(at, expected, found)| !allowed(at, expected, found));
        let Some((at, expected, found)) = wrong.next() else { return Ok(()) };
        let (name, buffer) = match at < (self.src.end + GUARD).next_multiple_of(GUARD) {
            true => ("source", &self.src),
            false => ("destination", &self.dst),
        };
        Err(format!(
            "{name}[{}]{}: expected {}, found {}; {} wrong in all",
            (at as isize - buffer.start as isize) / size as isize,
            if buffer.contains(&at) { "" } else { ", a guard" },
            show(element, expected),
            show(element, found),
            1 + wrong.count(),
        ))
    }
}

/// One period of any block of a case.
struct Values<'a> {
    case: &'a Case,
    period: usize,
    any_order: bool,
}

impl Values<'_> {
    fn block(&self, block: Block) -> Vec<Bits> {
        match self.case.op.filter(|_| self.case.fault.is_none()) {
            Some(op) => self.columns(op, block.to, |column| column[block.from]),
            // Data that is only moved keeps every bit, a NaN's too.
            None => {
                let seed = digest((self.case.seed, block.from, block.to));
                let mut random = Rng::with_seed(seed);
                (0..self.period).map(|_| random.u128(..)).collect()
            }
        }
    }

    /// The fold of all ranks' blocks for `to`.
    fn fold(
        &self,
        op: Op,
        (to, operands): (Option<usize>, usize),
        slack: &mut Vec<Slack>,
    ) -> Vec<Bits> {
        let element = self.case.element;
        let format = Format::of(element).filter(|_| self.any_order);
        self.columns(op, to, |column| {
            slack.extend(format.map(|format| Slack::of(format, element.is_complex(), op, column)));
            if operands == 0 {
                reference::identity(element, op)
            } else {
                reference::fold(element, op, &column[..operands])
            }
        })
    }

    fn columns(
        &self,
        op: Op,
        to: Option<usize>,
        mut take: impl FnMut(&[Bits]) -> Bits,
    ) -> Vec<Bits> {
        let mut random = Rng::with_seed(digest((self.case.seed, to)));
        let mut column = vec![0; self.case.ranks];
        let next = |_| {
            inputs::fill(&mut column, self.case.element, op, self.any_order, &mut random);
            take(&column)
        };
        (0..self.period).map(next).collect()
    }
}

/// Fills `block` with `period`, over and over.
fn tile(period: &[Bits], size: usize, block: &mut [u8]) {
    let (first, rest) = block.split_at_mut(period.len() * size);
    first.chunks_exact_mut(size).zip(period).for_each(|(bytes, &value)| store(value, bytes));
    for repeat in rest.chunks_mut(PERIOD * size) {
        repeat.copy_from_slice(&first[..repeat.len()]);
    }
}

#[cfg(test)]
mod tests {
    use allcomm::ElementType;

    use super::super::case::Collective;
    use super::*;

    const CASE: Case = Case {
        collective: Collective::AllReduce,
        in_place: false,
        element: ElementType::F32,
        op: Some(Op::Sum),
        count: 600,
        root: 0,
        ranks: 3,
        fault: None,
        seed: 1,
    };

    fn laid_out(case: &Case, any_order: bool) -> Buffers {
        let mut buffers = Buffers::default();
        buffers.set(case, 1, any_order);
        buffers
    }

    fn flipped(buffers: &Buffers, at: usize, bits: u8) -> Result<(), String> {
        let mut found = buffers.after.clone();
        found[at] ^= bits;
        buffers.judge(&CASE, &found)
    }

    #[test]
    fn any_wrong_bit_is_found() {
        let buffers = laid_out(&CASE, false);
        assert_eq!(buffers.judge(&CASE, &buffers.after), Ok(()));
        assert!((0..buffers.after.len()).all(|at| flipped(&buffers, at, 1).is_err()));
    }

    #[test]
    fn a_failure_says_where() {
        let buffers = laid_out(&CASE, true);
        for (at, place) in [
            (buffers.src.start + 8, "source[2]: expected "),
            (buffers.src.end, "source[600], a guard: expected "),
            (buffers.dst.start - 4, "destination[-1], a guard: expected "),
            (buffers.dst.end, "destination[600], a guard: expected "),
        ] {
            let message = flipped(&buffers, at, 1).unwrap_err();
            assert!(message.starts_with(place) && message.contains(", found "), "{message}");
        }
    }

    #[test]
    fn slack_does_not_hide_a_wrong_result() {
        let buffers = laid_out(&CASE, true);
        assert!(buffers.judge(&CASE, &buffers.before).is_err());
        let top_bytes = buffers.dst.clone().skip(3).step_by(4);
        assert!(top_bytes.into_iter().all(|at| flipped(&buffers, at, 0x40).is_err()));
        assert!(buffers.dst.clone().step_by(4).any(|at| flipped(&buffers, at, 1).is_ok()));
    }

    #[test]
    fn a_refused_call_may_write_nothing() {
        let refused = Case { fault: Some(Fault::Length(Some(0))), ..CASE };
        let valid = laid_out(&CASE, false);
        let buffers = laid_out(&refused, false);
        assert_eq!(buffers.judge(&refused, &buffers.before), Ok(()));
        let mut found = buffers.before.clone();
        found[buffers.dst.clone()].copy_from_slice(&valid.after[valid.dst.clone()]);
        assert!(buffers.judge(&refused, &found).is_err());
    }
}
