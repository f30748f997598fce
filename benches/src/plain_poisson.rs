//! The `poisson` example on plain MPI: the same source files, over a stand-in for the `allcomm` crate.

#![allow(dead_code, missing_docs)]

extern crate self as allcomm;

mod plain_mpi;

/// A link to the example's folder.
mod poisson {
    pub mod backend;
    pub mod cpu;
    pub mod halo;
    pub mod problem;
    pub mod slab;
    pub mod solver;
}

pub use plain_mpi::{Buffer, BufferMut, Communicator, Op, Result};
use poisson::{backend, cpu, halo, problem, slab, solver};

fn main() -> Result {
    let n = std::env::args().nth(2).ok_or("usage: plain-poisson --grid N")?.parse()?;
    let universe = mpi::initialize().ok_or("MPI can't be started")?;
    let world = Communicator(universe.world());
    let slab = slab::Slab::new(n, world.rank(), world.size())?;
    let rhs = problem::right_hand_side(slab);
    let solution = solver::solve(&world, slab, &mut cpu::Cpu::new(slab), &rhs, false)?;
    assert!(
        problem::max_error(slab, &solution.field) <= problem::error_bound(slab),
        "wrong answer"
    );
    if world.rank() == 0 {
        println!("seconds in all: {:.6}", solution.time.as_secs_f64());
    }
    Ok(())
}
