//! The `spectral` example on plain MPI: the same source files, over a stand-in for the `allcomm` crate.

// The example's `use allcomm::...` lines then find the names that are imported below.
extern crate self as allcomm;

mod plain_pencils;
/// This file is a link to the peer of `allcomm bench transposes`.
mod plain_redistribution;
mod plain_world;

/// This folder is a link to the example's.
mod spectral {
    pub mod fft;
    pub mod physics;
    pub mod problem;
    pub mod solver;
}

use std::io::Result;

use clap::Parser;
use plain_pencils::{Block, Grid, Redistribution, SharedArray};
use plain_world::{Communicator, Op};
use spectral::problem::Problem;
use spectral::solver::Solver;
use spectral::{fft, physics};

/// Solves the problem of the `spectral` example on plain MPI.
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    problem: Problem,
}

fn main() -> Result<()> {
    let Problem { grid: points, steps, seconds } = Options::parse().problem;
    let world = Communicator::init()?;
    let mut solver = Solver::new(&world, &Grid::along_z(&world, points)?)?;
    let times = solver.advance(&world, steps, seconds)?;
    let error = solver.pencil.max_error(&solver.wave, steps);
    assert!(error <= solver.pencil.error_bound(steps), "wrong answer");
    if world.rank() == 0 {
        times.print();
    }
    Ok(())
}
