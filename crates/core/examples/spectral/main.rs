//! Follows a quantum wave packet in a trap, with a 3-D FFT over all ranks in each step, and checks it against the exact wave.
//!
//! ```text
//! cargo build --release --example spectral
//! mpirun -n 4 target/release/examples/spectral --grid 96x80x50 --steps 100 --checkpoints .
//! mpirun -n 6 target/release/examples/spectral --grid 96x80x50 --checkpoints . --restart 100
//! target/release/examples/spectral --threads 4
//! ```
//!
//! Start at `fft.rs`, which has all the communication of a step, and serves any program as it is. `solver.rs` takes the
//! steps, and `physics.rs` has the formulas. A checkpoint is one `.npy` file, which any number of ranks can go on from.

#![forbid(unsafe_code)]

mod fft;
mod physics;
mod problem;
mod solver;

use std::path::{Path, PathBuf};

use allcomm::{Communicator, Error, ErrorKind, Grid, Op, Result, Stencil};
use clap::Parser;

use crate::problem::Problem;
use crate::solver::Solver;

/// The wave's peak is 1, so an error bound beyond this would let almost anything pass.
const USEFUL_BOUND: f64 = 0.25;

/// Solves Schrödinger's equation in a harmonic trap by the split-step Fourier method, and checks the answer.
#[derive(Parser)]
#[command(name = "spectral")]
struct Options {
    #[command(flatten)]
    problem: Problem,
    /// Save the last wave in this folder, as wave-STEP.npy
    #[arg(long, value_name = "FOLDER")]
    checkpoints: Option<PathBuf>,
    /// Go on from the wave that was saved at this step
    #[arg(long, value_name = "STEP", requires = "checkpoints")]
    restart: Option<u32>,
    /// Run so many ranks as threads, with no launcher
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    match options.threads {
        Some(threads) => allcomm::run_threads(threads, |world| run(&world, &options)).map(drop),
        None => run(&allcomm::init()?, &options),
    }
}

fn checkpoint(folder: &Path, step: usize) -> PathBuf {
    folder.join(format!("wave-{step}.npy"))
}

fn run(world: &Communicator, options: &Options) -> Result<()> {
    let Problem { grid: points, steps, seconds } = options.problem;
    // One rank along z makes the blocks pencils. The grid chooses the ranks along x and y.
    let grid = Grid::builder(points).ranks([0, 0, 1]).build(world)?;
    let mut solver = Solver::new(world, &grid)?;
    // A halo reads and writes the grid's fields. These have no ghosts.
    let halo = grid.halo(0, Stencil::Star)?;

    let mut step = 0;
    if let (Some(folder), Some(saved_step)) = (&options.checkpoints, options.restart) {
        step = saved_step as usize;
        halo.read(checkpoint(folder, step), &mut solver.wave)?;
    }
    let times = solver.advance(world, steps, seconds)?;
    step += steps;
    if let Some(folder) = &options.checkpoints {
        halo.write(checkpoint(folder, step), &solver.wave)?;
    }

    let error = world.all_reduce_scalar(solver.pencil.max_error(&solver.wave, step), Op::Max)?;
    let bound = solver.pencil.error_bound(step);
    if world.rank() == 0 {
        let [along_x, along_y, _] = grid.ranks();
        println!("grid: {points:?}, on {along_x} x {along_y} ranks");
        times.print();
        println!("error at step {step}: {error:.6e} (the method allows {bound:.2e})");
    }
    if bound > USEFUL_BOUND {
        Err(Error::new(
            ErrorKind::InvalidArgument,
            "the grid is too small, or the run too long, to check the wave",
        ))
    } else if error <= bound {
        Ok(())
    } else {
        Err(Error::new(
            ErrorKind::Mismatch,
            "the wave is further from the exact one than the method allows",
        ))
    }
}
