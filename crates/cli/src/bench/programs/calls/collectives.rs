//! The collectives that write to an array of the caller's, in each of their forms.

use allcomm::table::Collective;
use allcomm::{Communicator, Op, Parts, Result};

use super::blocks::{Blocks, Input};
use super::bursts::Form;
use super::memories::{Array, ArrayCall};
use super::plain_collectives::PlainCollective;
use crate::bench::arrays::SrcDst;
use crate::bench::place::ROOT;
use crate::bench::values::Verdict;

/// The operator of the calls that take a closure.
pub fn add(left: f64, right: f64) -> f64 {
    left + right
}

pub struct CollectiveCall<'a> {
    world: &'a Communicator,
    form: Form,
    blocks: Blocks,
    plain: PlainCollective,
}

impl<'a> CollectiveCall<'a> {
    pub fn new(world: &'a Communicator, form: Form, blocks: Blocks) -> Self {
        Self { world, form, plain: PlainCollective::new(&blocks), blocks }
    }

    fn blocking<A: Array>(&self, src: &mut A, dst: &mut A) -> Result<()> {
        let Self { world, blocks, .. } = self;
        let sent = Parts::packed(&blocks.sent);
        let received = Parts::packed(&blocks.received);
        match blocks.collective {
            Collective::AllReduce => world.all_reduce(src, dst, Op::Sum),
            Collective::Reduce => world.reduce(src, dst, Op::Sum, ROOT),
            Collective::ReduceScatter => world.reduce_scatter(src, dst, Op::Sum),
            Collective::Scan => world.scan(src, dst, Op::Sum),
            Collective::ExclusiveScan => world.exclusive_scan(src, dst, Op::Sum),
            Collective::Broadcast if blocks.place.is_root() => world.broadcast(src, ROOT),
            Collective::Broadcast => world.broadcast(dst, ROOT),
            Collective::AllGather => world.all_gather(src, dst),
            Collective::Gather => world.gather(src, dst, ROOT),
            Collective::Scatter => world.scatter(src, dst, ROOT),
            Collective::AllToAll => world.all_to_all(src, dst),
            Collective::ReduceScatterVarying => {
                world.reduce_scatter_varying(src, sent, dst, Op::Sum)
            }
            Collective::AllGatherVarying => world.all_gather_varying(src, dst, received),
            Collective::GatherVarying => world.gather_varying(src, dst, received, ROOT),
            Collective::ScatterVarying => world.scatter_varying(src, sent, dst, ROOT),
            Collective::AllToAllVarying => world.all_to_all_varying(src, sent, dst, received),
            Collective::AllReduceWith => world.all_reduce_with(src, dst, add),
            other => unreachable!("the benchmark lacks {other}"),
        }
    }

    fn started<A: Array>(&self, src: A, dst: A) -> Result<(A, A)> {
        let Self { world, blocks, .. } = self;
        let sent = Parts::packed(&blocks.sent);
        let received = Parts::packed(&blocks.received);
        let request = match blocks.collective {
            Collective::AllReduce => world.start_all_reduce(src, dst, Op::Sum),
            Collective::Reduce => world.start_reduce(src, dst, Op::Sum, ROOT),
            Collective::ReduceScatter => world.start_reduce_scatter(src, dst, Op::Sum),
            Collective::Scan => world.start_scan(src, dst, Op::Sum),
            Collective::ExclusiveScan => world.start_exclusive_scan(src, dst, Op::Sum),
            Collective::Broadcast if blocks.place.is_root() => {
                return Ok((world.start_broadcast(src, ROOT).wait()?, dst));
            }
            Collective::Broadcast => return Ok((src, world.start_broadcast(dst, ROOT).wait()?)),
            Collective::AllGather => world.start_all_gather(src, dst),
            Collective::Gather => world.start_gather(src, dst, ROOT),
            Collective::Scatter => world.start_scatter(src, dst, ROOT),
            Collective::AllToAll => world.start_all_to_all(src, dst),
            Collective::ReduceScatterVarying => {
                world.start_reduce_scatter_varying(src, sent, dst, Op::Sum)
            }
            Collective::AllGatherVarying => world.start_all_gather_varying(src, dst, received),
            Collective::GatherVarying => world.start_gather_varying(src, dst, received, ROOT),
            Collective::ScatterVarying => world.start_scatter_varying(src, sent, dst, ROOT),
            Collective::AllToAllVarying => world.start_all_to_all_varying(src, sent, dst, received),
            Collective::AllReduceWith => world.start_all_reduce_with(src, dst, add),
            other => unreachable!("the benchmark lacks the started form of {other}"),
        };
        request.wait()
    }

    fn blocking_in_place(&self, buffer: &mut impl Array) -> Result<()> {
        let world = self.world;
        match self.blocks.collective {
            Collective::AllReduce => world.all_reduce_in_place(buffer, Op::Sum),
            Collective::Reduce => world.reduce_in_place(buffer, Op::Sum, ROOT),
            Collective::Scan => world.scan_in_place(buffer, Op::Sum),
            Collective::ExclusiveScan => world.exclusive_scan_in_place(buffer, Op::Sum),
            Collective::AllGather => world.all_gather_in_place(buffer),
            Collective::AllReduceWith => world.all_reduce_in_place_with(buffer, add),
            other => unreachable!("the benchmark lacks {other} in place"),
        }
    }

    fn started_in_place<A: Array>(&self, buffer: A) -> Result<A> {
        let world = self.world;
        let request = match self.blocks.collective {
            Collective::AllReduce => world.start_all_reduce_in_place(buffer, Op::Sum),
            Collective::Reduce => world.start_reduce_in_place(buffer, Op::Sum, ROOT),
            Collective::Scan => world.start_scan_in_place(buffer, Op::Sum),
            Collective::ExclusiveScan => world.start_exclusive_scan_in_place(buffer, Op::Sum),
            Collective::AllGather => world.start_all_gather_in_place(buffer),
            Collective::AllReduceWith => world.start_all_reduce_in_place_with(buffer, add),
            other => unreachable!("the benchmark lacks the started form of {other} in place"),
        };
        request.wait()
    }
}

impl ArrayCall for CollectiveCall<'_> {
    fn lens(&self) -> SrcDst<usize> {
        self.blocks.lens
    }

    fn is_in_place(&self) -> bool {
        self.blocks.input == Input::InPlace
    }

    fn fill(&self, input: &mut [f64], number: usize) {
        self.blocks.fill(input, number);
    }

    fn ours<A: Array>(&mut self, arrays: SrcDst<A>) -> Result<SrcDst<A>> {
        let SrcDst { mut src, mut dst } = arrays;
        match (self.form, self.blocks.input) {
            (Form::Blocking, Input::Apart) => self.blocking(&mut src, &mut dst)?,
            (Form::Blocking, Input::InPlace) => self.blocking_in_place(&mut dst)?,
            (Form::Started, Input::Apart) => (src, dst) = self.started(src, dst)?,
            (Form::Started, Input::InPlace) => dst = self.started_in_place(dst)?,
        }
        Ok(SrcDst { src, dst })
    }

    fn peer(&mut self, _: usize, src: &mut [f64], dst: &mut [f64]) -> Result<()> {
        self.plain.call(self.form, src, dst);
        Ok(())
    }

    fn check(&self, dst: &[f64], number: usize) -> Verdict {
        self.blocks.check(dst, number)
    }
}

/// A started all-reduce, whose peer is our own blocking one.
pub struct BesideBlocking<'a>(pub CollectiveCall<'a>);

impl ArrayCall for BesideBlocking<'_> {
    fn lens(&self) -> SrcDst<usize> {
        self.0.lens()
    }

    fn ways(&self) -> Vec<String> {
        vec!["blocking".into()]
    }

    fn fill(&self, input: &mut [f64], number: usize) {
        self.0.fill(input, number);
    }

    fn ours<A: Array>(&mut self, arrays: SrcDst<A>) -> Result<SrcDst<A>> {
        self.0.ours(arrays)
    }

    fn peer(&mut self, _: usize, src: &mut [f64], dst: &mut [f64]) -> Result<()> {
        self.0.world.all_reduce(src, dst, Op::Sum)
    }

    fn check(&self, dst: &[f64], number: usize) -> Verdict {
        self.0.check(dst, number)
    }
}
