//! The life of a short-lived group: it is made, sums one value, and is dropped.

use std::ffi::c_int;

use allcomm::{Communicator, Op, Result};
use mpi::collective::SystemOperation;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::{Communicator as _, CommunicatorCollectives, Group as _};

use super::bursts::{Side, Workload};
use crate::bench::arrays::SrcDst;
use crate::bench::turns::Session;
use crate::bench::values::{Ramp, Verdict};

/// The calls that make a group.
#[derive(Clone, Copy)]
pub enum Maker {
    Duplicate,
    /// It parts the even ranks from the odd.
    Split,
    SplitByNode,
    /// It takes the even ranks.
    Subset,
}

pub struct Group<'a> {
    world: &'a Communicator,
    maker: Maker,
    /// The ranks whose inputs add up to this one's result. A rank that is in no group keeps its input.
    members: Vec<usize>,
    even_ranks: Vec<usize>,
}

impl<'a> Group<'a> {
    /// All ranks call this together.
    pub fn new(session: Session<'a>, maker: Maker) -> Self {
        let Session { job, world, .. } = session;
        let every_other_rank = |first| Vec::from_iter((first..job.ranks).step_by(2));
        let members = match maker {
            Maker::Duplicate => Vec::from_iter(0..job.ranks),
            Maker::SplitByNode => job.all_gather_in_node(job.rank),
            Maker::Subset if !job.rank.is_multiple_of(2) => vec![job.rank],
            Maker::Split | Maker::Subset => every_other_rank(job.rank % 2),
        };
        Self { world, maker, members, even_ranks: every_other_rank(0) }
    }

    fn ours(&self, value: f64) -> Result<f64> {
        let world = self.world;
        let group = match self.maker {
            Maker::Duplicate => Some(world.duplicate()?),
            Maker::Split => Some(world.split(world.rank() % 2, 0)?),
            Maker::SplitByNode => Some(world.split_by_node()?),
            Maker::Subset => world.subset(&self.even_ranks)?,
        };
        group.map_or(Ok(value), |group| group.all_reduce_scalar(value, Op::Sum))
    }

    fn peer(&self, value: f64) -> f64 {
        let world = SimpleCommunicator::world();
        let group = match self.maker {
            Maker::Duplicate => Some(world.duplicate()),
            Maker::Split => world.split_by_color(Color::with_value(world.rank() % 2)),
            Maker::SplitByNode => Some(world.split_shared(0)),
            Maker::Subset => {
                let ranks = Vec::from_iter(self.even_ranks.iter().map(|&rank| rank as c_int));
                world.split_by_subgroup_collective(&world.group().include(&ranks))
            }
        };
        let mut sum = value;
        if let Some(group) = group {
            group.all_reduce_into(&value, &mut sum, SystemOperation::sum());
        }
        sum
    }
}

impl Workload for Group<'_> {
    type Buffers = SrcDst<f64>;

    fn allocate(&self) -> Result<Self::Buffers> {
        Ok(SrcDst { src: 0.0, dst: 0.0 })
    }

    fn fill(&mut self, _: Side, values: &mut Self::Buffers, number: usize) -> Result<()> {
        values.src = Ramp::of(self.world.rank(), number).first;
        Ok(())
    }

    fn call(&mut self, side: Side, values: &mut Self::Buffers) -> Result<()> {
        values.dst = match side {
            Side::Ours => self.ours(values.src)?,
            Side::Peer(_) => self.peer(values.src),
        };
        Ok(())
    }

    fn check(&mut self, _: Side, values: &mut Self::Buffers, number: usize) -> Verdict {
        let first = self.members.iter().map(|&rank| Ramp::of(rank, number).first).sum();
        Ramp { first, step: 0.0 }.check(&[values.dst], 0)
    }
}
