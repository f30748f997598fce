//! The `poisson` example on plain MPI: the same source files, over a stand-in for the `allcomm` crate.

#![allow(dead_code, missing_docs)]

extern crate self as allcomm;

mod plain_gpu;
/// A link to the peer of `allcomm bench halo`.
mod plain_halo;
mod plain_mpi;

/// A link to the example's folder.
mod poisson {
    pub mod backend;
    pub mod block;
    pub mod cpu;
    pub mod gpu;
    pub mod problem;
    pub mod result;
    pub mod solver;
}

pub use allcomm_device::{Device, DeviceArray, DeviceView, DeviceViewMut, Stream};
pub use plain_mpi::{BufferMut, Communicator, Grid, Op, Stencil};
use poisson::{backend, block, cpu, gpu, problem, result, solver};

fn main() -> result::Result {
    let n = std::env::args().nth(2).ok_or("usage: plain-poisson --grid N [--device]")?.parse()?;
    let world = Communicator(mpi::initialize().ok_or("MPI can't be started")?);
    let grid = Grid::new(&world, [n; 3])?;
    let block = block::Block::new(n, grid.owned());
    let rhs = problem::right_hand_side(block);
    let solution = if std::env::args().nth(3).is_some_and(|flag| flag == "--device") {
        let gpu = gpu::Gpu::new(block, &Device::open(world.rank() % Device::count()?)?)?;
        solver::solve(&world, &grid, &mut gpu::WaitingGpu::new(gpu)?, &rhs, false)?
    } else {
        solver::solve(&world, &grid, &mut cpu::Cpu::new(block), &rhs, false)?
    };
    assert!(
        problem::max_error(block, &solution.field) <= problem::error_bound(block),
        "wrong answer"
    );
    if world.rank() == 0 {
        solution.print();
    }
    Ok(())
}
