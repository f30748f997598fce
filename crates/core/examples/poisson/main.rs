//! Solves a 3-D Poisson problem by conjugate gradients over all ranks, and checks the answer.
//!
//! ```text
//! cargo build --release --example poisson --features cudarc-019
//! mpirun -n 2 target/release/examples/poisson [--grid 128] [--device] [--exact]
//! target/release/examples/poisson --threads 4 --device
//! ```
//!
//! Start at `solver.rs`, whose communication is the same code for host and device arrays. `stream_solver.rs` is the
//! same method as a GPU wants it, with no wait in an iteration.

mod backend;
mod block;
mod cpu;
mod gpu;
mod problem;
mod result;
mod solver;
mod stream_solver;

use std::process::ExitCode;

use allcomm::{Communicator, Grid, Op, Route};
use clap::{Parser, value_parser};

use crate::block::Block;
use crate::cpu::Cpu;
use crate::gpu::{Gpu, WaitingGpu};
use crate::result::Result;

/// Solves a Poisson problem on the unit cube by conjugate gradients, and checks the answer.
#[derive(Parser)]
#[command(name = "poisson")]
struct Options {
    /// Interior points along each axis
    #[arg(long, value_name = "N", default_value_t = 96, value_parser = value_parser!(u16).range(1..))]
    grid: u16,
    /// Keep the fields on each rank's GPU
    #[arg(long)]
    device: bool,
    /// Round each dot product once, so that any number of ranks gives the same bits
    #[arg(long)]
    exact: bool,
    /// Run so many ranks as threads, with no launcher
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

fn main() -> allcomm::Result<ExitCode> {
    let options = Options::parse();
    let rank = |world: Communicator| {
        let outcome = run(&world, &options);
        if let Err(error) = &outcome {
            // One write, so that the ranks' lines don't interleave.
            let line = format!("poisson: rank {}: {error}\n", world.rank());
            eprint!("{line}");
        }
        Ok(outcome.is_ok())
    };
    let succeeded = match options.threads {
        Some(threads) => {
            allcomm::run_threads(threads, rank)?.into_iter().all(|succeeded| succeeded)
        }
        None => rank(allcomm::init()?)?,
    };
    Ok(if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn run(world: &Communicator, options: &Options) -> Result {
    let n = options.grid.into();
    let grid = Grid::new(world, [n; 3], [false; 3])?;
    let block = Block::new(n, grid.owned());
    if world.rank() == 0 {
        let [a, b, c] = grid.ranks();
        let place = if options.device { "GPU" } else { "CPU" };
        println!("grid: {n} x {n} x {n}");
        println!("ranks: {}, on the {place}, as {a} x {b} x {c}", world.size());
    }

    let rhs = problem::right_hand_side(block);
    let exact = options.exact;
    let solution = match options.device.then(|| Gpu::new(block, &world.device()?)).transpose()? {
        None => solver::solve(world, &grid, &mut Cpu::new(block), &rhs, exact)?,
        // An exact sum is made on the host.
        Some(gpu) if exact => solver::solve(world, &grid, &mut WaitingGpu::new(gpu)?, &rhs, exact)?,
        Some(gpu) => stream_solver::solve(world, &grid, gpu, &rhs)?,
    };

    let error = world.all_reduce_scalar(problem::max_error(block, &solution.field), Op::Max)?;
    let bound = problem::error_bound(block);
    if world.rank() == 0 {
        solution.print();
        println!("error: {error:.6e} (the discretisation allows {bound:.2e})");
        println!("routes: {}", routes(world));
    }
    if error <= bound {
        Ok(())
    } else {
        Err(format!("wrong answer: the error {error:.2e} is over its bound {bound:.2e}").into())
    }
}

fn routes(world: &Communicator) -> String {
    let stats = world.stats();
    let used = Route::ALL.iter().filter_map(|&route| {
        let calls = stats.usage(route).calls();
        (calls > 0).then(|| format!("{route} ({calls} calls)"))
    });
    used.collect::<Vec<_>>().join(", ")
}
