//! The blocks of one collective: their lengths, and what belongs in a rank's result.
//!
//! All of that follows from the library's table of collectives. MPI's results are held to the same check, so a wrong
//! row of that table would fail them.

use std::ops::Range;

use allcomm::table::{Collective, Combine, Counts, Definition, InPlace};

use super::sizes::block_len;
use crate::bench::arrays::SrcDst;
use crate::bench::place::{Place, ROOT};
use crate::bench::values::{Ramp, Verdict};
use crate::error;

/// Where blocks differ in length, they have this many different lengths.
const DIFFERENT_LENS: usize = 3;

/// In a sparse all-to-all a rank sends to the two beside it.
const SPARSE_RECEIVERS: usize = 2;

/// Where a call has its input.
#[derive(Clone, Copy, PartialEq)]
pub enum Input {
    Apart,
    InPlace,
}

/// The lengths of the blocks between all ranks.
struct Lens {
    collective: Collective,
    definition: Definition,
    ranks: usize,
    shortest: usize,
}

impl Lens {
    fn new(collective: Collective, ranks: usize, bytes: usize) -> Self {
        let definition = collective.definition().expect("the collective takes arrays");
        let blocks = match collective {
            Collective::AllToAllSparse => SPARSE_RECEIVERS,
            _ => definition.source_blocks(ranks).max(definition.destination_blocks(ranks)),
        };
        Self { collective, definition, ranks, shortest: block_len(bytes, blocks) }
    }

    fn of(&self, from: usize, to: usize) -> usize {
        if self.definition.counts == Counts::Equal {
            return self.shortest;
        }
        let are_neighbours = (from + 1) % self.ranks == to || (to + 1) % self.ranks == from;
        if self.collective == Collective::AllToAllSparse && !are_neighbours {
            return 0;
        }
        let by_sender = if self.definition.gathers() { from } else { 0 };
        let by_receiver = if self.definition.is_personal() { to } else { 0 };
        self.shortest + (by_sender + by_receiver) % DIFFERENT_LENS
    }

    /// Returns the part of a result that is the sum of the blocks that the rank `to` gets from the `senders`.
    fn part(&self, senders: Range<usize>, to: usize) -> Part {
        let from = senders.start;
        let blocks_before = if self.definition.is_personal() { to } else { 0 };
        let offset = (0..blocks_before).map(|other| self.of(from, other)).sum();
        Part { senders, offset, len: self.of(from, to) }
    }

    /// Returns the parts of the result of a `rank` that gets one.
    fn parts(&self, rank: usize) -> Vec<Part> {
        let senders = self.definition.senders.ranks(self.ranks, ROOT);
        match self.definition.combine {
            Combine::Concatenate => senders.map(|from| self.part(from..from + 1, rank)).collect(),
            Combine::Reduce | Combine::Closure => vec![self.part(senders, rank)],
            Combine::Scan => vec![self.part(0..rank + 1, rank)],
            Combine::ExclusiveScan => vec![self.part(0..rank, rank)],
        }
    }
}

/// A part of a result. It is the sum of the inputs of the `senders`, from their element at `offset` on.
struct Part {
    senders: Range<usize>,
    offset: usize,
    len: usize,
}

/// One collective at one size, as one rank sees it.
pub struct Blocks {
    pub collective: Collective,
    pub input: Input,
    pub place: Place,
    /// The length of the block that this rank would have for each rank.
    pub sent: Vec<usize>,
    /// The length of the block that each rank would have for this one.
    pub received: Vec<usize>,
    pub lens: SrcDst<usize>,
    /// This rank's input lies here, in the array that has it.
    input_range: Range<usize>,
    result: Vec<Part>,
}

impl Blocks {
    /// The root's larger buffer gets about so many `bytes`.
    pub fn new(collective: Collective, input: Input, place: Place, bytes: usize) -> Self {
        let Place { rank, ranks } = place;
        let lens = Lens::new(collective, ranks, bytes);
        let definition = lens.definition;
        let sent = Vec::from_iter((0..ranks).map(|to| lens.of(rank, to)));
        let received = Vec::from_iter((0..ranks).map(|from| lens.of(from, rank)));

        let mut input_len = 0;
        if definition.senders.includes(rank, ROOT) {
            input_len = sent[..definition.source_blocks(ranks)].iter().sum();
        }
        let mut input_start = 0;
        if input == Input::InPlace && definition.in_place == InPlace::OwnBlock {
            input_start = rank * input_len;
        }
        // A broadcast has one buffer, which on the root is the source.
        let is_broadcasting = collective == Collective::Broadcast && place.is_root();
        let mut result = Vec::new();
        if definition.receivers.includes(rank, ROOT) && !is_broadcasting {
            result = lens.parts(rank);
        } else if input == Input::InPlace {
            result.push(lens.part(rank..rank + 1, rank));
        }

        let src = if input == Input::Apart { input_len } else { 0 };
        let lens = SrcDst { src, dst: result.iter().map(|part| part.len).sum() };
        let input_range = input_start..input_start + input_len;
        Self { collective, input, place, sent, received, lens, input_range, result }
    }

    /// Writes this rank's input to the call of this `number`, in the `array` that has it.
    pub fn fill(&self, array: &mut [f64], number: usize) {
        Ramp::of(self.place.rank, number).write(&mut array[self.input_range.clone()]);
    }

    /// Checks the length of this rank's result, and every element.
    pub fn check(&self, dst: &[f64], number: usize) -> Verdict {
        if dst.len() != self.lens.dst {
            let message = format!("wrong result: {} elements, not {}", dst.len(), self.lens.dst);
            return Err(error::wrong_result(message));
        }
        let mut start = 0;
        for Part { senders, offset, len } in &self.result {
            let ramp = Ramp::sum_of(senders.clone(), number).skip(*offset);
            ramp.check(&dst[start..start + len], start)?;
            start += len;
        }
        Ok(())
    }
}

#[test]
fn only_the_right_result_of_a_varying_all_to_all_passes() {
    let number = 5;
    let blocks = [0, 1, 2].map(|rank| {
        Blocks::new(Collective::AllToAllVarying, Input::Apart, Place { rank, ranks: 3 }, 24)
    });
    let mut right = Vec::new();
    for sender in &blocks {
        let mut src = vec![0.0; sender.lens.src];
        sender.fill(&mut src, number);
        right.extend(&src[sender.sent[0]..][..sender.sent[1]]);
    }
    let receiver = &blocks[1];
    assert_eq!(receiver.received, [4, 5, 3]);
    receiver.check(&right, number).unwrap();
    assert!(receiver.check(&right, number + 1).is_err(), "a stale result passed");
    assert!(receiver.check(&right[..right.len() - 1], number).is_err(), "a short result passed");
    for index in 0..right.len() {
        let mut wrong = right.clone();
        wrong[index] += 1.0;
        let error = receiver.check(&wrong, number).unwrap_err().to_string();
        assert!(error.contains(&format!("element {index} is")), "{error}");
    }
}
