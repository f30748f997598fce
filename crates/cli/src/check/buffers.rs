//! One rank's memory for one case: what it holds before the call, and what it must hold after.
//!
//! Both buffers and their guards lie in one run of bytes, which a device takes in one copy:
//!
//! ```text
//! | guard | source | guard | guard | destination | guard |
//! ```

use std::ops::Range;

use allcomm::ElementType;
use fastrand::Rng;

use super::case::{Block, Case};
use super::digest::digest;
use super::number::{Bits, Format, load, show};
use super::periods::{PERIOD, Periods};
use super::reference::{Evaluation, Slack};

/// A guard has at least this many bytes, which is the size of the widest vector.
const GUARD: usize = 64;

/// The memory of one case. It is reused for the next.
#[derive(Debug)]
pub struct Buffers {
    rank: usize,
    periods: Periods,
    /// What the memory holds before the call.
    pub before: Vec<u8>,
    /// What it must hold afterwards.
    after: Vec<u8>,
    pub src: Region,
    pub dst: Region,
    /// The slack of each element of a period of the result. It is empty if every bit must match.
    slack: Vec<Slack>,
}

/// The place of one buffer in the memory, and of its blocks in that buffer.
#[derive(Debug, Default)]
pub struct Region {
    /// The source of a call in place has no bytes.
    pub bytes: Range<usize>,
    /// The length of each block, in elements.
    pub counts: Vec<usize>,
    /// The start of each block in the buffer, in elements.
    pub offsets: Vec<usize>,
}

impl Region {
    /// Lays out the `blocks` of a buffer that has no place in the memory yet. If several vary in
    /// length, they lie in reverse, with gaps of up to two elements.
    fn of_blocks(case: &Case, rank: usize, blocks: &[Block]) -> Self {
        let counts = Vec::from_iter(blocks.iter().map(|&block| case.len_of(block, rank)));
        let is_scattered = case.form.varies() && counts.len() > 1;
        let mut offsets = vec![0; counts.len()];
        let mut end = 0;
        for turn in 0..counts.len() {
            let index = if is_scattered { counts.len() - 1 - turn } else { turn };
            let gap = if is_scattered { turn % 3 } else { 0 };
            offsets[index] = end + gap;
            end = offsets[index] + counts[index];
        }
        Self { bytes: 0..end * case.element.size(), counts, offsets }
    }

    /// Returns the bytes of the memory that hold the block at `index`.
    fn block(&self, index: usize, element_size: usize) -> Range<usize> {
        let start = self.bytes.start + self.offsets[index] * element_size;
        start..start + self.counts[index] * element_size
    }

    /// Adds the buffer and its guards to the end of `memory`, with `filler` in every byte. The
    /// buffer starts `skew` bytes past an aligned address.
    fn append_to(&mut self, memory: &mut Vec<u8>, skew: usize, filler: u8) {
        let start = memory.len() + GUARD + skew;
        self.bytes = start..start + self.bytes.len();
        memory.resize(self.end_of_guard(), filler);
    }

    fn end_of_guard(&self) -> usize {
        (self.bytes.end + GUARD).next_multiple_of(GUARD)
    }
}

impl Buffers {
    /// All ranks must pass the same `seed`.
    pub fn new(rank: usize, seed: u64) -> Self {
        Self {
            rank,
            periods: Periods::new(rank, seed),
            before: Vec::new(),
            after: Vec::new(),
            src: Region::default(),
            dst: Region::default(),
            slack: Vec::new(),
        }
    }

    /// Prepares the memory for `case`.
    pub fn set(&mut self, case: &Case, evaluation: Evaluation) {
        let rank = self.rank;
        let outgoing = case.outgoing(rank);
        let incoming = case.incoming(rank);
        let is_in_place = case.form.is_in_place();
        // In place, a rank that receives nothing still passes its own block.
        let places = if is_in_place && incoming.is_empty() {
            vec![outgoing.clone()]
        } else {
            incoming.clone()
        };
        let in_source = if is_in_place { &[][..] } else { &outgoing };
        let in_destination = Vec::from_iter(places.iter().map(|blocks| blocks[0]));
        self.lay_out(case, in_source, &in_destination);

        let size = case.element.size();
        let period = self.periods.of(case, evaluation);
        for (index, &own) in outgoing.iter().enumerate() {
            let bytes = if is_in_place {
                let place = places.iter().position(|blocks| blocks.contains(&own));
                self.dst.block(place.expect("in place, a rank's block has a place"), size)
            } else {
                self.src.block(index, size)
            };
            period.write_sent(case, own, &mut self.before[bytes]);
        }

        self.after.clone_from(&self.before);
        self.slack.clear();
        if case.fault.is_some() {
            return;
        }
        for (index, blocks) in incoming.iter().enumerate() {
            period.write_received(case, blocks[0], &mut self.after[self.dst.block(index, size)]);
            // Only a reduction has slack, and it has just one place.
            self.slack = period.slack(case, blocks[0]);
        }
    }

    /// Places both buffers in the memory, and fills all of that as guards.
    fn lay_out(&mut self, case: &Case, in_source: &[Block], in_destination: &[Block]) {
        let rank = self.rank;
        let size = case.element.size();
        self.src = Region::of_blocks(case, rank, in_source);
        self.dst = Region::of_blocks(case, rank, in_destination);
        self.dst.bytes.end += case.excess_on(rank) * size;

        // A quarter of the cases are aligned on all ranks, which the widest kernels need. In the
        // others, each buffer is off by an odd number of elements.
        let is_aligned = case.seed.is_multiple_of(4);
        let mut random = Rng::with_seed(digest((case.seed, rank)));
        let mut skew = || if is_aligned { 0 } else { (1 + 2 * random.usize(..4)) * size };
        // Guards differ by buffer and rank, so that one copied over another shows.
        let rank_bits = (rank % 64) as u8;
        self.before.clear();
        self.src.append_to(&mut self.before, skew(), 0b0100_0000 | rank_bits);
        self.dst.append_to(&mut self.before, skew(), !rank_bits);
    }

    /// Compares the memory after the call with what it must hold, and describes the first difference.
    pub fn judge(&self, case: &Case, memory: &[u8]) -> Result<(), String> {
        if memory == self.after {
            return Ok(());
        }
        let element = case.element;
        let size = element.size();
        let expected_at = |offset: usize| load(&self.after[offset..][..size]);
        let found_at = |offset: usize| load(&memory[offset..][..size]);
        let is_wrong = |&offset: &usize| {
            let expected = expected_at(offset);
            let found = found_at(offset);
            expected != found && !self.is_within_slack(element, offset, expected, found)
        };
        let mut wrong = (0..memory.len()).step_by(size).filter(is_wrong);
        let Some(offset) = wrong.next() else { return Ok(()) };

        let is_in_source = offset < self.src.end_of_guard();
        let name = if is_in_source { "source" } else { "destination" };
        let buffer = if is_in_source { &self.src.bytes } else { &self.dst.bytes };
        let index = (offset as isize - buffer.start as isize) / size as isize;
        let guard = if buffer.contains(&offset) { "" } else { ", a guard" };
        Err(format!(
            "{name}[{index}]{guard}: expected {}, found {}; {} wrong in all",
            show(element, expected_at(offset)),
            show(element, found_at(offset)),
            1 + wrong.count(),
        ))
    }

    fn is_within_slack(
        &self,
        element: ElementType,
        offset: usize,
        expected: Bits,
        found: Bits,
    ) -> bool {
        let Some(format) = Format::of(element) else { return false };
        if self.slack.is_empty() || !self.dst.bytes.contains(&offset) {
            return false;
        }
        let index = (offset - self.dst.bytes.start) / element.size();
        self.slack[index % PERIOD].allows(format, expected, found)
    }
}

#[cfg(test)]
mod tests {
    use allcomm::Op;
    use allcomm::table::Collective;

    use super::*;
    use crate::check::case::Fault;
    use crate::check::form::{Form, Passing};

    const CASE: Case = Case {
        form: Form { collective: Collective::AllReduce, passing: Passing::Separate },
        element: ElementType::F32,
        op: Some(Op::Sum),
        count: 600,
        root: 0,
        ranks: 3,
        fault: None,
        is_started: false,
        seed: 1,
    };

    fn laid_out(case: &Case, evaluation: Evaluation) -> Buffers {
        let mut buffers = Buffers::new(1, 0);
        buffers.set(case, evaluation);
        buffers
    }

    fn flipped(buffers: &Buffers, at: usize, bits: u8) -> Result<(), String> {
        let mut found = buffers.after.clone();
        found[at] ^= bits;
        buffers.judge(&CASE, &found)
    }

    #[test]
    fn any_wrong_bit_is_found() {
        let buffers = laid_out(&CASE, Evaluation::RankOrder);
        assert_eq!(buffers.judge(&CASE, &buffers.after), Ok(()));
        assert!((0..buffers.after.len()).all(|at| flipped(&buffers, at, 1).is_err()));
    }

    #[test]
    fn a_failure_says_where() {
        let buffers = laid_out(&CASE, Evaluation::AnyOrder);
        for (at, place) in [
            (buffers.src.bytes.start + 8, "source[2]: expected "),
            (buffers.src.bytes.end, "source[600], a guard: expected "),
            (buffers.dst.bytes.start - 4, "destination[-1], a guard: expected "),
            (buffers.dst.bytes.end, "destination[600], a guard: expected "),
        ] {
            let message = flipped(&buffers, at, 1).unwrap_err();
            assert!(message.starts_with(place) && message.contains(", found "), "{message}");
        }
    }

    #[test]
    fn slack_does_not_hide_a_wrong_result() {
        let buffers = laid_out(&CASE, Evaluation::AnyOrder);
        assert!(buffers.judge(&CASE, &buffers.before).is_err());
        let mut top_bytes = buffers.dst.bytes.clone().skip(3).step_by(4);
        assert!(top_bytes.all(|at| flipped(&buffers, at, 0x40).is_err()));
        assert!(buffers.dst.bytes.clone().step_by(4).any(|at| flipped(&buffers, at, 1).is_ok()));
    }

    #[test]
    fn a_refused_call_may_write_nothing() {
        let refused = Case { fault: Some(Fault::LongDestinationOn(0)), ..CASE };
        let valid = laid_out(&CASE, Evaluation::RankOrder);
        let buffers = laid_out(&refused, Evaluation::RankOrder);
        assert_eq!(buffers.judge(&refused, &buffers.before), Ok(()));
        let mut found = buffers.before.clone();
        found[buffers.dst.bytes.clone()].copy_from_slice(&valid.after[valid.dst.bytes.clone()]);
        assert!(buffers.judge(&refused, &found).is_err());
    }
}
