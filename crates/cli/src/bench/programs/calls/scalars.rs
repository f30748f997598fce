//! The collectives that have no array: the reductions of one value, and the barrier.

use allcomm::table::Collective;
use allcomm::{Communicator, Op, Result};
use mpi::ffi;

use super::blocks::Blocks;
use super::bursts::{Form, Side, Workload};
use super::collectives::add;
use super::plain_collectives::{PlainCollective, call_mpi};
use crate::bench::arrays::SrcDst;
use crate::bench::place::ROOT;
use crate::bench::values::Verdict;

/// The collectives that have a `_scalar` form, with its name.
pub const SCALARS: [(Collective, &str); 5] = [
    (Collective::AllReduce, "all_reduce_scalar"),
    (Collective::Reduce, "reduce_scalar"),
    (Collective::Scan, "scan_scalar"),
    (Collective::ExclusiveScan, "exclusive_scan_scalar"),
    (Collective::AllReduceWith, "all_reduce_scalar_with"),
];

pub struct Scalar<'a> {
    world: &'a Communicator,
    blocks: Blocks,
    form: Form,
    plain: PlainCollective,
}

impl<'a> Scalar<'a> {
    /// Each of the `blocks` must have one element. Only an all-reduce has a started `form`.
    pub fn new(world: &'a Communicator, blocks: Blocks, form: Form) -> Self {
        Self { world, form, plain: PlainCollective::new(&blocks), blocks }
    }

    fn ours(&self, value: f64) -> Result<f64> {
        let world = self.world;
        match self.blocks.collective {
            Collective::AllReduce if self.form == Form::Started => {
                world.start_all_reduce_scalar(value, Op::Sum).wait()
            }
            Collective::AllReduce => world.all_reduce_scalar(value, Op::Sum),
            Collective::Reduce => Ok(world.reduce_scalar(value, Op::Sum, ROOT)?.unwrap_or(value)),
            Collective::Scan => world.scan_scalar(value, Op::Sum),
            Collective::ExclusiveScan => world.exclusive_scan_scalar(value, Op::Sum),
            Collective::AllReduceWith => world.all_reduce_scalar_with(value, add),
            other => unreachable!("{other} has no scalar form"),
        }
    }
}

impl Workload for Scalar<'_> {
    type Buffers = SrcDst<[f64; 1]>;

    fn allocate(&self) -> Result<Self::Buffers> {
        Ok(SrcDst { src: [0.0], dst: [0.0] })
    }

    fn fill(&mut self, _: Side, values: &mut Self::Buffers, number: usize) -> Result<()> {
        self.blocks.fill(&mut values.src, number);
        Ok(())
    }

    fn call(&mut self, side: Side, values: &mut Self::Buffers) -> Result<()> {
        let SrcDst { src, dst } = values;
        match side {
            Side::Ours => dst[0] = self.ours(src[0])?,
            Side::Peer(_) => self.plain.call(self.form, src, &mut dst[..self.blocks.lens.dst]),
        }
        Ok(())
    }

    fn check(&mut self, _: Side, values: &mut Self::Buffers, number: usize) -> Verdict {
        self.blocks.check(&values.dst[..self.blocks.lens.dst], number)
    }
}

/// A barrier, which has no input and no result.
pub struct Barrier<'a> {
    pub world: &'a Communicator,
    pub form: Form,
}

impl Workload for Barrier<'_> {
    type Buffers = ();

    fn allocate(&self) -> Result<()> {
        Ok(())
    }

    fn fill(&mut self, _: Side, _: &mut (), _: usize) -> Result<()> {
        Ok(())
    }

    fn call(&mut self, side: Side, _: &mut ()) -> Result<()> {
        match (side, self.form) {
            (Side::Ours, Form::Blocking) => self.world.barrier(),
            (Side::Ours, Form::Started) => self.world.start_barrier().wait(),
            (Side::Peer(_), form) => {
                // SAFETY: the peer is chosen only while MPI is running.
                unsafe { call_mpi!(form, MPI_Barrier or MPI_Ibarrier()) };
                Ok(())
            }
        }
    }

    fn check(&mut self, _: Side, _: &mut (), _: usize) -> Verdict {
        Ok(())
    }
}
