//! The largest or the smallest value with the rank that has it, beside `MPI_MAXLOC` and `MPI_MINLOC`. MPI gets its input
//! as pairs for nothing.

use std::ffi::c_int;
use std::mem;

use allcomm::{Communicator, Result};
use mpi::ffi;

use super::bursts::{Form, Side, Workload};
use super::plain_collectives::call_mpi;
use crate::bench::arrays::{SrcDst, zeros};
use crate::bench::programs::handles::{
    ValueAndRank, allcomm_double_int, allcomm_maxloc, allcomm_minloc,
};
use crate::bench::values::{Ramp, Verdict};
use crate::error;

#[derive(Clone, Copy)]
pub enum Extreme {
    Max,
    Min,
}

/// Which of our calls finds the extremes.
#[derive(Clone, Copy)]
pub enum Finding {
    OfOneValue,
    ByElement(Form),
}

pub struct WithRank<'a> {
    pub world: &'a Communicator,
    pub extreme: Extreme,
    pub finding: Finding,
    pub len: usize,
}

pub struct WithRankBuffers {
    src: Vec<f64>,
    dst: Vec<f64>,
    ranks: Vec<usize>,
    pairs: SrcDst<Vec<ValueAndRank>>,
}

/// Returns the input of `rank` to the call of this `number`. All ranks' ramps have one slope, so they never cross.
fn input(rank: usize, number: usize) -> Ramp {
    Ramp { step: 1.0, ..Ramp::of(rank, number) }
}

impl WithRank<'_> {
    fn ours(&self, buffers: &mut WithRankBuffers) -> Result<()> {
        let world = self.world;
        let WithRankBuffers { src, dst, ranks, .. } = buffers;
        match (self.finding, self.extreme) {
            (Finding::OfOneValue, Extreme::Max) => {
                (dst[0], ranks[0]) = world.max_with_rank(src[0])?;
            }
            (Finding::OfOneValue, Extreme::Min) => {
                (dst[0], ranks[0]) = world.min_with_rank(src[0])?;
            }
            (Finding::ByElement(Form::Blocking), Extreme::Max) => {
                world.max_with_rank_by_element(src, dst, ranks)?;
            }
            (Finding::ByElement(Form::Blocking), Extreme::Min) => {
                world.min_with_rank_by_element(src, dst, ranks)?;
            }
            (Finding::ByElement(Form::Started), extreme) => {
                let start = match extreme {
                    Extreme::Max => Communicator::start_max_with_rank_by_element,
                    Extreme::Min => Communicator::start_min_with_rank_by_element,
                };
                let request = start(world, mem::take(src), mem::take(dst), mem::take(ranks));
                (*src, *dst, *ranks) = request.wait()?;
            }
        }
        Ok(())
    }

    fn peer(&self, pairs: &mut SrcDst<Vec<ValueAndRank>>) {
        let form = match self.finding {
            Finding::OfOneValue => Form::Blocking,
            Finding::ByElement(form) => form,
        };
        let operator = match self.extreme {
            Extreme::Max => allcomm_maxloc(),
            Extreme::Min => allcomm_minloc(),
        };
        let src = pairs.src.as_ptr().cast();
        let dst = pairs.dst.as_mut_ptr().cast();
        let count = self.len as c_int;
        let datatype = allcomm_double_int();
        // SAFETY: the peer is chosen only while MPI is running, and both arrays have that many elements of the type.
        unsafe {
            call_mpi!(form, MPI_Allreduce or MPI_Iallreduce(src, dst, count, datatype, operator));
        }
    }
}

impl Workload for WithRank<'_> {
    type Buffers = WithRankBuffers;

    fn allocate(&self) -> Result<WithRankBuffers> {
        let pairs = vec![ValueAndRank::default(); self.len];
        Ok(WithRankBuffers {
            src: zeros(self.len)?,
            dst: zeros(self.len)?,
            ranks: vec![0; self.len],
            pairs: SrcDst { src: pairs.clone(), dst: pairs },
        })
    }

    fn fill(&mut self, side: Side, buffers: &mut WithRankBuffers, number: usize) -> Result<()> {
        let rank = self.world.rank();
        let ramp = input(rank, number);
        if side == Side::Ours {
            ramp.write(&mut buffers.src);
            // The same rank wins every call, so only this shows a stale result.
            buffers.ranks.fill(usize::MAX);
        } else {
            for (index, pair) in buffers.pairs.src.iter_mut().enumerate() {
                *pair = ValueAndRank { value: ramp.at(index), rank: rank as c_int };
            }
        }
        Ok(())
    }

    fn call(&mut self, side: Side, buffers: &mut WithRankBuffers) -> Result<()> {
        match side {
            Side::Ours => self.ours(buffers)?,
            Side::Peer(_) => self.peer(&mut buffers.pairs),
        }
        Ok(())
    }

    fn check(&mut self, side: Side, buffers: &mut WithRankBuffers, number: usize) -> Verdict {
        if side != Side::Ours {
            for (index, pair) in buffers.pairs.dst.iter().enumerate() {
                buffers.dst[index] = pair.value;
                buffers.ranks[index] = pair.rank as usize;
            }
        }
        let winner = match self.extreme {
            Extreme::Max => self.world.size() - 1,
            Extreme::Min => 0,
        };
        if let Some(rank) = buffers.ranks.iter().find(|&&rank| rank != winner) {
            return Err(error::wrong_result(format!("wrong result: rank {rank}, not {winner}")));
        }
        input(winner, number).check(&buffers.dst, 0)
    }
}
