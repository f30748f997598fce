//! Calls that move a global array from one set of blocks to another.

use allcomm::{Communicator, Halo, Redistribution, Result, Stencil};

use super::bursts::{Form, names_of};
use super::memories::{Array, ArrayCall};
use crate::bench::arrays::SrcDst;
use crate::bench::place::ROOT;
use crate::bench::programs::global_array::{C_ORDER, GlobalArray, our_block, share};
use crate::bench::programs::halo::grid_of_cubes;
use crate::bench::programs::plain_redistribution::{Block, PlainRedistribution, WAYS};
use crate::bench::values::Verdict;

/// Which way a grid's cells go.
#[derive(Clone, Copy)]
pub enum Rooted {
    Gather,
    Scatter,
}

enum OurCall {
    Forward(Redistribution<f64>, Form),
    OfHalo(Box<Halo<f64>>, Rooted),
}

pub struct Redistributed {
    global: GlobalArray,
    have: Block,
    want: Block,
    ours: OurCall,
    /// The first call that needs MPI's plan makes it.
    plain: Option<PlainRedistribution<f64>>,
}

impl Redistributed {
    /// The transpose of a square matrix, of which each rank has about so many `bytes`. All ranks call this together.
    pub fn transpose(world: &Communicator, form: Form, bytes: usize) -> Result<Self> {
        let ranks = world.size();
        let side = (ranks * bytes / size_of::<f64>()).isqrt().max(ranks) | 1;
        let own = share(side, world.rank(), ranks);
        let have = Block::new([0..1, own.clone(), 0..side], C_ORDER);
        let want = Block::new([0..1, 0..side, own], [0, 2, 1]);
        let plan = Redistribution::new(world, our_block(&have), our_block(&want))?;
        let global = GlobalArray([1, side, side]);
        Ok(Self { global, have, want, ours: OurCall::Forward(plan, form), plain: None })
    }

    /// The gather or scatter of a grid of cubes with ghosts, which has about so many `bytes` in all. All ranks call this together.
    pub fn rooted(world: &Communicator, call: Rooted, bytes: usize) -> Result<Self> {
        let cells_of_a_rank = bytes as f64 / (world.size() * size_of::<f64>()) as f64;
        let edge = (cells_of_a_rank.cbrt().round() as usize).max(1);
        let grid = grid_of_cubes(world, edge)?.build(world)?;
        let global = GlobalArray(grid.cells());
        let field = Block { cells: grid.owned(), order: C_ORDER, ghosts: 1 };
        let on_root = if world.rank() == ROOT { global } else { GlobalArray([0; 3]) }.whole();
        let ours = OurCall::OfHalo(Box::new(grid.halo(field.ghosts, Stencil::Star)?), call);
        let (have, want) = match call {
            Rooted::Gather => (field, on_root),
            Rooted::Scatter => (on_root, field),
        };
        Ok(Self { global, have, want, ours, plain: None })
    }
}

impl ArrayCall for Redistributed {
    fn lens(&self) -> SrcDst<usize> {
        SrcDst { src: self.have.array_len(), dst: self.want.array_len() }
    }

    fn ways(&self) -> Vec<String> {
        names_of(&WAYS)
    }

    fn fill(&self, src: &mut [f64], number: usize) {
        self.global.write(&self.have, src, number);
    }

    fn ours<A: Array>(&mut self, arrays: SrcDst<A>) -> Result<SrcDst<A>> {
        let SrcDst { mut src, mut dst } = arrays;
        match &mut self.ours {
            OurCall::Forward(plan, Form::Blocking) => plan.forward(&src, &mut dst)?,
            OurCall::Forward(plan, Form::Started) => {
                (src, dst) = plan.start_forward(src, dst).wait()?;
            }
            OurCall::OfHalo(halo, Rooted::Gather) => halo.gather(&src, &mut dst, ROOT)?,
            OurCall::OfHalo(halo, Rooted::Scatter) => halo.scatter(&src, &mut dst, ROOT)?,
        }
        Ok(SrcDst { src, dst })
    }

    fn peer(&mut self, way: usize, src: &mut [f64], dst: &mut [f64]) -> Result<()> {
        // SAFETY: MPI runs until the process exits. The blocks that the ranks have don't overlap, and are all in C order.
        let make = || unsafe { PlainRedistribution::new(&self.have, &self.want) };
        self.plain.get_or_insert_with(make).run(src, dst, WAYS[way]);
        Ok(())
    }

    fn check(&self, dst: &[f64], number: usize) -> Verdict {
        self.global.check(&self.want, dst, number)
    }
}
