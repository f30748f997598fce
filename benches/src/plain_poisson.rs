//! The `poisson` example on plain MPI: the same source files, over a stand-in for the `allcomm` crate.

// The example's `use allcomm::...` lines then find the names that are imported below.
extern crate self as allcomm;

mod plain_gpu;
/// This file is a link to the peer of `allcomm bench halo`.
mod plain_halo;
mod plain_mpi;
mod plain_world;

/// This folder is a link to the example's.
#[expect(dead_code, reason = "plain MPI has no exact sums and no solver in the stream")]
mod poisson {
    pub mod backend;
    pub mod block;
    pub mod cpu;
    pub mod gpu;
    pub mod pipelined_fields;
    pub mod pipelined_solver;
    pub mod problem;
    pub mod result;
    pub mod solver;
}

use allcomm_device::{Device, DeviceArray, DeviceView, DeviceViewMut, Stream};
use clap::Parser;
use plain_mpi::{BufferMut, Grid, Stencil};
use plain_world::{Communicator, Op};
use poisson::solver::DotProducts;
use poisson::{
    backend, block, cpu, gpu, pipelined_fields, pipelined_solver, problem, result, solver,
};

/// Solves the problem of the `poisson` example on plain MPI.
#[derive(Parser)]
struct Options {
    /// Interior points along each axis
    #[arg(long, value_name = "N")]
    grid: usize,
    /// Keep the fields on each rank's GPU
    #[arg(long)]
    device: bool,
    /// Overlap the halo and the sums with the stencil
    #[arg(long, conflicts_with = "device")]
    pipelined: bool,
    /// Solve again and again for this long, and report the mean time
    #[arg(long, default_value_t = 0.0)]
    seconds: f64,
}

fn main() -> result::Result {
    let options = Options::parse();
    let world = Communicator::init()?;
    let grid = Grid::new(&world, [options.grid; 3])?;
    let block = block::Block::new(options.grid, grid.owned());
    let rhs = problem::right_hand_side(block);
    let solution = solver::repeat(&world, options.seconds, || {
        if options.pipelined {
            pipelined_solver::solve(&world, &grid, block, &rhs)
        } else if options.device {
            let device = Device::open(world.rank() % Device::count()?)?;
            let mut backend = gpu::WaitingGpu::new(gpu::Gpu::new(block, &device)?)?;
            solver::solve(&world, &grid, &mut backend, &rhs, DotProducts::Plain)
        } else {
            solver::solve(&world, &grid, &mut cpu::Cpu::new(block), &rhs, DotProducts::Plain)
        }
    })?;
    let error = problem::max_error(block, &solution.field);
    assert!(error <= problem::error_bound(block), "wrong answer");
    if world.rank() == 0 {
        solution.print();
    }
    Ok(())
}
