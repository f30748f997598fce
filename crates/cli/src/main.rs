//! The `allcomm` program.

use std::process::ExitCode;

use allcomm_cli::{bench, check, profile};
use clap::Parser;

/// Describes, checks and times collectives. Run it under mpirun.
#[derive(Parser)]
#[command(name = "allcomm", version)]
enum Command {
    /// Show the ranks, nodes, GPUs and libraries, the route that each kind of call takes, and why
    Info,
    /// Run the table of cases on every route available, against a serial fold
    Check(check::Arguments),
    /// Time collectives beside plain MPI or NCCL, in the same run
    Bench(bench::Arguments),
    /// Time a worker's first and later calls by phase, and write a timeline
    Profile(profile::Arguments),
}

fn info() -> allcomm::Result<ExitCode> {
    let world = allcomm::init()?;
    let info = world.info()?;
    if world.rank() == 0 {
        println!("{info}");
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Info => info(),
        Command::Check(arguments) => check::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Profile(arguments) => profile::run(&arguments),
    };
    outcome.unwrap_or_else(|error| {
        // One write, so that the ranks' lines don't mix.
        eprint!("{}", format!("allcomm: {error}\n").as_str());
        ExitCode::FAILURE
    })
}
