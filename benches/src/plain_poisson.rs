//! The `poisson` example on plain MPI: the same source files, over a stand-in for the `allcomm` crate.

#![allow(dead_code, missing_docs)]

extern crate self as allcomm;

/// A link to the peer of `allcomm bench halo`.
mod plain_halo;
mod plain_mpi;

/// A link to the example's folder.
mod poisson {
    pub mod backend;
    pub mod block;
    pub mod cpu;
    pub mod problem;
    pub mod result;
    pub mod solver;
}

pub use plain_mpi::{BufferMut, Communicator, Grid, Op, Stencil};
use poisson::{backend, block, cpu, problem, result, solver};

fn main() -> result::Result {
    let n = std::env::args().nth(2).ok_or("usage: plain-poisson --grid N")?.parse()?;
    let world = Communicator(mpi::initialize().ok_or("MPI can't be started")?);
    let grid = Grid::new(&world, [n; 3])?;
    let block = block::Block::new(n, grid.owned());
    let rhs = problem::right_hand_side(block);
    let solution = solver::solve(&world, &grid, &mut cpu::Cpu::new(block), &rhs, false)?;
    assert!(
        problem::max_error(block, &solution.field) <= problem::error_bound(block),
        "wrong answer"
    );
    if world.rank() == 0 {
        solution.print();
    }
    Ok(())
}
