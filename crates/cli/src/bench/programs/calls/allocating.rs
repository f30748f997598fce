//! The collectives that return a new array: those that learn their counts, and the `_shaped` ones. The peer allocates its
//! result too, and on both sides a call frees the result before it.

use std::mem;

use allcomm::table::Collective;
use allcomm::{Communicator, CutAxis, HostArray, Op, Parts, Result};

use super::blocks::Blocks;
use super::bursts::{Form, Side, Workload};
use super::plain_collectives::PlainCollective;
use super::plain_counted::{self, Cuts};
use crate::bench::arrays::{SrcDst, zeros};
use crate::bench::place::ROOT;
use crate::bench::values::Verdict;
use crate::error;

/// A `_counted` or `_sparse` call. MPI needs two calls for it, so its side blocks in either form.
pub struct Counted<'a> {
    world: &'a Communicator,
    form: Form,
    blocks: Blocks,
    /// Each rank that this one has a block for, with the block's length.
    receivers: Vec<(usize, usize)>,
    plain_sent: Cuts,
}

pub struct CountedBuffers {
    src: Vec<f64>,
    dst: Vec<f64>,
    /// The lengths of the parts of `dst`. Those of empty parts may be left out.
    counts: Vec<usize>,
}

/// A counted call's result, and the lengths of its parts. A rank that is not the root may have none.
type Outcome = Option<(HostArray<f64>, Vec<usize>)>;

fn outcome_of_sparse((values, senders): (HostArray<f64>, Vec<(usize, usize)>)) -> Outcome {
    Some((values, senders.into_iter().map(|(_, count)| count).collect()))
}

impl<'a> Counted<'a> {
    pub fn new(world: &'a Communicator, form: Form, blocks: Blocks) -> Self {
        let lens = blocks.sent.iter().copied();
        let receivers = lens.enumerate().filter(|&(_, len)| len > 0).collect();
        Self { world, form, receivers, plain_sent: Cuts::of_lens(&blocks.sent), blocks }
    }

    fn blocking(&self, src: &[f64]) -> Result<Outcome> {
        let world = self.world;
        let sent = Parts::packed(&self.blocks.sent);
        match self.blocks.collective {
            Collective::AllGatherCounted => world.all_gather_counted(src).map(Some),
            Collective::GatherCounted => world.gather_counted(src, ROOT),
            Collective::AllToAllCounted => world.all_to_all_counted(src, sent).map(Some),
            Collective::AllToAllSparse => {
                world.all_to_all_sparse(src, &self.receivers).map(outcome_of_sparse)
            }
            other => unreachable!("the benchmark lacks {other}"),
        }
    }

    fn started(&self, src: Vec<f64>) -> Result<(Vec<f64>, Outcome)> {
        let world = self.world;
        let sent = Parts::packed(&self.blocks.sent);
        match self.blocks.collective {
            Collective::AllGatherCounted => {
                let (src, outcome) = world.start_all_gather_counted(src).wait()?;
                Ok((src, Some(outcome)))
            }
            Collective::GatherCounted => world.start_gather_counted(src, ROOT).wait(),
            Collective::AllToAllCounted => {
                let (src, outcome) = world.start_all_to_all_counted(src, sent).wait()?;
                Ok((src, Some(outcome)))
            }
            Collective::AllToAllSparse => {
                let (src, outcome) = world.start_all_to_all_sparse(src, &self.receivers).wait()?;
                Ok((src, outcome_of_sparse(outcome)))
            }
            other => unreachable!("the benchmark lacks the started form of {other}"),
        }
    }

    fn ours(&self, buffers: &mut CountedBuffers) -> Result<()> {
        let outcome;
        match self.form {
            Form::Blocking => outcome = self.blocking(&buffers.src)?,
            Form::Started => (buffers.src, outcome) = self.started(mem::take(&mut buffers.src))?,
        }
        if let Some((values, counts)) = outcome {
            buffers.dst = values.into_vec();
            buffers.counts = counts;
        }
        Ok(())
    }

    fn peer(&self, buffers: &mut CountedBuffers) {
        let place = self.blocks.place;
        let received = match self.blocks.collective {
            Collective::AllGatherCounted => plain_counted::all_gather(place, &buffers.src),
            Collective::GatherCounted => plain_counted::gather(place, &buffers.src),
            _ => plain_counted::all_to_all(&buffers.src, &self.plain_sent),
        };
        buffers.counts.extend(received.cuts.lens());
        buffers.dst = received.values;
    }
}

impl Workload for Counted<'_> {
    type Buffers = CountedBuffers;

    fn allocate(&self) -> Result<CountedBuffers> {
        Ok(CountedBuffers {
            src: zeros(self.blocks.lens.src)?,
            dst: Vec::new(),
            counts: Vec::new(),
        })
    }

    fn fill(&mut self, _: Side, buffers: &mut CountedBuffers, number: usize) -> Result<()> {
        self.blocks.fill(&mut buffers.src, number);
        buffers.counts.clear();
        Ok(())
    }

    fn call(&mut self, side: Side, buffers: &mut CountedBuffers) -> Result<()> {
        match side {
            Side::Ours => self.ours(buffers)?,
            Side::Peer(_) => self.peer(buffers),
        }
        Ok(())
    }

    fn check(&mut self, _: Side, buffers: &mut CountedBuffers, number: usize) -> Verdict {
        self.blocks.check(&buffers.dst, number)?;
        let counts = buffers.counts.iter().filter(|&&count| count > 0);
        let expected = self.blocks.received.iter().filter(|&&count| count > 0);
        if !buffers.dst.is_empty() && counts.ne(expected) {
            return Err(error::wrong_result(format!("wrong counts: {:?}", buffers.counts)));
        }
        Ok(())
    }
}

/// The collectives that have a `_shaped` form.
pub const SHAPED: [Collective; 3] =
    [Collective::AllReduce, Collective::ReduceScatter, Collective::AllGather];

/// A `_shaped` call.
pub struct Shaped<'a> {
    world: &'a Communicator,
    blocks: Blocks,
    plain: PlainCollective,
}

impl<'a> Shaped<'a> {
    pub fn new(world: &'a Communicator, blocks: Blocks) -> Self {
        Self { world, plain: PlainCollective::new(&blocks), blocks }
    }

    fn ours(&self, src: &[f64]) -> Result<HostArray<f64>> {
        let world = self.world;
        match self.blocks.collective {
            Collective::AllReduce => world.all_reduce_shaped(src, Op::Sum),
            Collective::ReduceScatter => world.reduce_scatter_shaped(src, Op::Sum, CutAxis::Keep),
            Collective::AllGather => world.all_gather_shaped(src, 0),
            other => unreachable!("{other} has no shaped form"),
        }
    }
}

impl Workload for Shaped<'_> {
    type Buffers = SrcDst<Vec<f64>>;

    fn allocate(&self) -> Result<Self::Buffers> {
        Ok(SrcDst { src: zeros(self.blocks.lens.src)?, dst: Vec::new() })
    }

    fn fill(&mut self, _: Side, arrays: &mut Self::Buffers, number: usize) -> Result<()> {
        self.blocks.fill(&mut arrays.src, number);
        Ok(())
    }

    fn call(&mut self, side: Side, arrays: &mut Self::Buffers) -> Result<()> {
        arrays.dst = match side {
            Side::Ours => self.ours(&arrays.src)?.into_vec(),
            Side::Peer(_) => {
                let mut dst = vec![0.0; self.blocks.lens.dst];
                self.plain.call(Form::Blocking, &mut arrays.src, &mut dst);
                dst
            }
        };
        Ok(())
    }

    fn check(&mut self, _: Side, arrays: &mut Self::Buffers, number: usize) -> Verdict {
        self.blocks.check(&arrays.dst, number)
    }
}
