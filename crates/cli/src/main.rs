//! The `allcomm` program.

use std::process::ExitCode;

use allcomm_cli::{bench, check, launcher, output, profile};
use clap::Parser;

/// Describes, checks and times collectives. Run it under mpirun, or check and bench with --threads.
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
        output::print(info)?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Command {
    /// Finds what the parser can't: arguments that are each valid, but not together.
    fn validate(&self) -> allcomm::Result<()> {
        match self {
            Self::Info => Ok(()),
            Self::Check(arguments) => arguments.validate(),
            Self::Bench(arguments) => arguments.validate(),
            Self::Profile(arguments) => arguments.validate(),
        }
    }
}

/// Prints the help, the version or a usage error, once for the whole job.
fn usage(message: &clap::Error) -> ExitCode {
    let print = || drop(message.print());
    if message.use_stderr() {
        launcher::refuse_once(&message.to_string(), print);
    } else if launcher::is_first() {
        print();
    }
    ExitCode::from(message.exit_code() as u8)
}

fn main() -> ExitCode {
    let command = match Command::try_parse() {
        Ok(command) => command,
        Err(message) => return usage(&message),
    };
    if let Err(error) = command.validate() {
        launcher::refuse_once(&error.to_string(), || output::complain(&error));
        return ExitCode::FAILURE;
    }
    let outcome = match command {
        Command::Info => info(),
        Command::Check(arguments) => check::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Profile(arguments) => profile::run(&arguments),
    };
    match outcome {
        Ok(status) => status,
        Err(error) => {
            output::complain(error);
            ExitCode::FAILURE
        }
    }
}
