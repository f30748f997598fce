//! Solves a 3-D Poisson problem by conjugate gradients over all ranks, and checks the answer.
//!
//! ```text
//! cargo build --release --example poisson --features cudarc-019
//! mpirun -n 2 target/release/examples/poisson [--grid 128] [--device] [--exact] [--pipelined]
//! target/release/examples/poisson --threads 4 --device
//! ```
//!
//! Start at `solver.rs`, whose communication is the same code for host and device arrays.
//! `stream_solver.rs` is the same method, arranged for a GPU: the host waits for nothing inside an
//! iteration. `pipelined_solver.rs` rearranges it for the CPU, so that all communication overlaps
//! the stencil. For a smaller first example, see `docs/tutorial.md`.

mod backend;
mod block;
mod cpu;
mod gpu;
mod pipelined_fields;
mod pipelined_solver;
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
use crate::solver::{DotProducts, Solution};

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
    /// Overlap the halo and the sums with the stencil
    #[arg(long, conflicts_with_all = ["device", "exact"])]
    pipelined: bool,
    /// Solve again and again for this long, and report the mean time
    #[arg(long, default_value_t = 0.0)]
    seconds: f64,
    /// Run so many ranks as threads, with no launcher
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

fn main() -> allcomm::Result<ExitCode> {
    let options = Options::parse();
    let statuses = match options.threads {
        Some(threads) => allcomm::run_threads(threads, |world| Ok(run_rank(&world, &options)))?,
        None => vec![run_rank(&allcomm::init()?, &options)],
    };
    Ok(if statuses.contains(&ExitCode::FAILURE) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Runs one rank, and prints its error if it has one.
fn run_rank(world: &Communicator, options: &Options) -> ExitCode {
    match solve_and_check(world, options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // The line goes out in one write, so that the ranks' lines don't interleave.
            let line = format!("poisson: rank {}: {error}\n", world.rank());
            eprint!("{line}");
            ExitCode::FAILURE
        }
    }
}

fn solve_and_check(world: &Communicator, options: &Options) -> Result {
    let size = usize::from(options.grid);
    let grid = Grid::builder([size; 3]).build(world)?;
    let block = Block::new(size, grid.owned());
    if world.rank() == 0 {
        let [along_x, along_y, along_z] = grid.ranks();
        let place = if options.device { "GPU" } else { "CPU" };
        println!("grid: {size} x {size} x {size}");
        println!("ranks: {}, on the {place}, as {along_x} x {along_y} x {along_z}", world.size());
    }

    let rhs = problem::right_hand_side(block);
    let solution =
        solver::repeat(world, options.seconds, || solve(world, &grid, block, &rhs, options))?;

    let error = world.all_reduce_scalar(problem::max_error(block, &solution.field), Op::Max)?;
    let bound = problem::error_bound(block);
    if world.rank() == 0 {
        solution.print();
        println!("error: {error:.6e} (the discretisation allows {bound:.2e})");
        println!("routes: {}", routes_used(world));
    }
    if error <= bound {
        Ok(())
    } else {
        Err(format!("wrong answer: the error {error:.2e} is over its bound {bound:.2e}").into())
    }
}

/// Runs the solver and the back end that the `options` ask for.
fn solve(
    world: &Communicator,
    grid: &Grid<3>,
    block: Block,
    rhs: &[f64],
    options: &Options,
) -> Result<Solution> {
    if options.pipelined {
        return pipelined_solver::solve(world, grid, block, rhs);
    }
    let dot_products = if options.exact { DotProducts::Exact } else { DotProducts::Plain };
    if !options.device {
        return solver::solve(world, grid, &mut Cpu::new(block), rhs, dot_products);
    }
    let gpu = Gpu::new(block, &world.device()?)?;
    if options.exact {
        // An exact sum is made on the host, so the host has to wait for each one.
        solver::solve(world, grid, &mut WaitingGpu::new(gpu)?, rhs, dot_products)
    } else {
        stream_solver::solve(world, grid, gpu, rhs)
    }
}

/// Lists the routes that this rank's calls have taken, such as "shm (12 calls)".
fn routes_used(world: &Communicator) -> String {
    let stats = world.stats();
    let mut used = Vec::new();
    for &route in Route::ALL {
        let calls = stats.usage(route).calls();
        if calls > 0 {
            used.push(format!("{route} ({calls} calls)"));
        }
    }
    used.join(", ")
}
