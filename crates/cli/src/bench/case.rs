//! A case: one collective at one size.
//!
//! Its buffers and its right result follow from the library's table of collectives. The peers'
//! results are held to the same check, so a wrong row of that table would fail them.

use std::ffi::c_int;
use std::fmt;
use std::ops::Range;

use allcomm::Result;
use allcomm::table::{Collective, Definition};
use allcomm_types::units::Bytes;
use clap::ValueEnum;

use super::arrays::SrcDst;
use super::place::{Pairing, Place, ROOT};
use super::values::{Inputs, Ramp, Verdict};
use crate::error;
use crate::memory::write_name;

/// The calls that can be timed: the collectives that both MPI and NCCL can do, and messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Timed {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    AllToAll,
    // Each even rank sends one message to the next.
    SendRecv,
}

impl Timed {
    /// Returns the call's row of the table of collectives. Messages have none.
    fn definition(self) -> Option<Definition> {
        let collective = match self {
            Self::AllReduce => Collective::AllReduce,
            Self::AllGather => Collective::AllGather,
            Self::ReduceScatter => Collective::ReduceScatter,
            Self::Broadcast => Collective::Broadcast,
            Self::Reduce => Collective::Reduce,
            Self::Gather => Collective::Gather,
            Self::Scatter => Collective::Scatter,
            Self::AllToAll => Collective::AllToAll,
            Self::SendRecv => return None,
        };
        collective.definition()
    }

    pub fn can_be_enqueued(self) -> bool {
        self != Self::SendRecv
    }

    pub fn reduces(self) -> bool {
        self.definition().is_some_and(Definition::folds)
    }

    /// Returns the numbers of blocks in the buffers of the rank at `place`. A *block* is what one
    /// rank sends to one other.
    fn blocks(self, place: Place) -> SrcDst<usize> {
        let Some(row) = self.definition() else {
            return match place.pairing() {
                Pairing::SendsTo(_) => SrcDst { src: 1, dst: 0 },
                Pairing::ReceivesFrom(_) => SrcDst { src: 0, dst: 1 },
                Pairing::Idle => SrcDst { src: 0, dst: 0 },
            };
        };
        // A broadcast has one buffer, which on the root is the source.
        let is_broadcasting = self == Self::Broadcast && place.is_root();
        let sends = row.senders.includes(place.rank, ROOT);
        let receives = row.receivers.includes(place.rank, ROOT) && !is_broadcasting;
        SrcDst {
            src: if sends { row.source_blocks(place.ranks) } else { 0 },
            dst: if receives { row.destination_blocks(place.ranks) } else { 0 },
        }
    }
}

impl fmt::Display for Timed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_name(self, f)
    }
}

/// A call at one size, as one rank sees it. The size is that of the root's larger buffer.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub timed: Timed,
    pub place: Place,
    /// The number of elements in a block.
    pub block_len: usize,
    /// The numbers of elements in this rank's buffers.
    pub lens: SrcDst<usize>,
    /// The size after rounding, which is the same on all ranks.
    pub bytes: usize,
}

impl Case {
    pub fn new(timed: Timed, bytes: usize, place: Place) -> Result<Self> {
        let root_blocks = timed.blocks(Place { rank: ROOT, ..place }).larger();
        if root_blocks == 0 {
            return Err(error::invalid(format!("{timed} needs two ranks or more")));
        }
        let block_len = bytes.div_ceil(root_blocks * size_of::<f64>());
        let root_len = root_blocks * block_len;
        if c_int::try_from(root_len).is_err() {
            let size = Bytes(bytes);
            return Err(error::invalid(format!(
                "{size} is too large: MPI counts elements in 32 bits, so stay under 16 GiB"
            )));
        }
        let blocks = timed.blocks(place);
        let lens = SrcDst { src: blocks.src * block_len, dst: blocks.dst * block_len };
        Ok(Self { timed, place, block_len, lens, bytes: root_len * size_of::<f64>() })
    }

    /// Returns the ranks to which this one sends a block.
    pub fn sends_to(&self) -> Range<usize> {
        let Place { rank, ranks } = self.place;
        match (self.timed.definition(), self.place.pairing()) {
            (Some(row), _) if row.senders.includes(rank, ROOT) => row.receivers.ranks(ranks, ROOT),
            (None, Pairing::SendsTo(to)) => to..to + 1,
            _ => 0..0,
        }
    }

    /// Returns the ranks from which this one receives a block.
    pub fn receives_from(&self) -> Range<usize> {
        let Place { rank, ranks } = self.place;
        match (self.timed.definition(), self.place.pairing()) {
            (Some(row), _) if row.receivers.includes(rank, ROOT) => row.senders.ranks(ranks, ROOT),
            (None, Pairing::ReceivesFrom(from)) => from..from + 1,
            _ => 0..0,
        }
    }

    /// Returns what the ranks pass to the call of this number.
    pub fn inputs(&self, call: usize) -> Inputs {
        Inputs { place: self.place, block_len: self.block_len, call }
    }

    /// Returns what belongs in a `block` of this rank's destination.
    pub fn expected(&self, inputs: &Inputs, block: usize) -> Ramp {
        let is_personal = self.timed.definition().is_some_and(Definition::is_personal);
        let source_block = if is_personal { self.place.rank } else { 0 };
        if self.timed.reduces() {
            inputs.sum(source_block)
        } else {
            inputs.of(self.receives_from().start + block, source_block)
        }
    }

    /// Checks every element of this rank's destination.
    pub fn check(&self, inputs: &Inputs, dst: &[f64]) -> Verdict {
        inputs.check(dst, |block| self.expected(inputs, block))
    }

    /// Returns bus bandwidth over algorithm bandwidth, as nccl-tests defines them.
    pub fn bus_factor(&self) -> f64 {
        let ranks = self.place.ranks as f64;
        match self.timed {
            Timed::AllReduce => 2.0 * (ranks - 1.0) / ranks,
            Timed::Broadcast | Timed::Reduce | Timed::SendRecv => 1.0,
            Timed::AllGather
            | Timed::ReduceScatter
            | Timed::Gather
            | Timed::Scatter
            | Timed::AllToAll => (ranks - 1.0) / ranks,
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.timed, Bytes(self.bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RANKS: usize = 3;
    const CALL: usize = 5;

    fn case(timed: Timed, rank: usize) -> Case {
        Case::new(timed, 240, Place { rank, ranks: RANKS }).unwrap()
    }

    fn sources(timed: Timed) -> [Vec<f64>; RANKS] {
        std::array::from_fn(|rank| {
            let case = case(timed, rank);
            let mut src = vec![0.0; case.lens.src];
            case.inputs(CALL).fill(&mut src);
            src
        })
    }

    fn sum(sources: &[Vec<f64>]) -> Vec<f64> {
        (0..sources[0].len()).map(|index| sources.iter().map(|src| src[index]).sum()).collect()
    }

    #[test]
    fn only_the_right_result_of_this_call_passes() {
        let results_of_rank_1 = [
            (Timed::AllReduce, sum(&sources(Timed::AllReduce))),
            (Timed::AllGather, sources(Timed::AllGather).concat()),
            (Timed::ReduceScatter, sum(&sources(Timed::ReduceScatter))[10..20].to_vec()),
            (Timed::Broadcast, sources(Timed::Broadcast)[ROOT].clone()),
        ];
        for (timed, right) in results_of_rank_1 {
            let case = case(timed, 1);
            let inputs = case.inputs(CALL);
            assert_eq!(right.len(), case.lens.dst, "{timed}");
            case.check(&inputs, &right).unwrap();
            let next_inputs = case.inputs(CALL + 1);
            assert!(case.check(&next_inputs, &right).is_err(), "{timed}: a stale result passed");
            for index in 0..right.len() {
                for value in [right[index].next_up(), f64::NAN] {
                    let mut wrong = right.clone();
                    wrong[index] = value;
                    let error = case.check(&inputs, &wrong).unwrap_err().to_string();
                    assert!(error.contains(&format!("element {index} is")), "{timed}: {error}");
                }
            }
        }
    }
}
