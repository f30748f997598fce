//! Runs the benchmark that the command line names, and prints its report.

use std::process::ExitCode;

use allcomm::{Config, Result};

use super::arguments::{Arguments, OtherBenchmark};
use super::barrier::Barrier;
use super::options::TimingOptions;
use super::report::Report;
use super::turns::Session;
use super::{collectives, exact, pool};
use crate::{node, output};

/// Runs the benchmark. Rank 0 prints the report.
pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    match &arguments.other {
        None => launch(&arguments.timing, |session| collectives::benchmark(session, arguments)),
        #[cfg(feature = "mpi")]
        Some(OtherBenchmark::Program(program)) => {
            launch(program.timing(), |session| program.benchmark(session))
        }
        Some(OtherBenchmark::ExactSum(arguments)) => exact::run(arguments),
        Some(OtherBenchmark::Pool) => pool::run(),
    }
}

/// Runs `benchmark` on every rank. It must fail on all ranks or on none, with the same message.
fn launch(
    options: &TimingOptions,
    benchmark: impl Fn(Session) -> Result<Report> + Sync,
) -> Result<ExitCode> {
    options.ranks.run(Config::new(), |job, world| {
        if options.ranks.are_threads() {
            node::bind_to_own_core(job.rank, job.ranks);
        }
        let barrier = Barrier::new(job, &world)?;
        let session = Session { job, barrier: &barrier, world: &world, seconds: options.seconds };
        let outcome = benchmark(session);
        let status = if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
        let printed = if job.rank == 0 { print(outcome, options) } else { Ok(()) };
        // A launcher ends the job at the first failing exit, which must not cut off rank 0's lines.
        job.barrier();
        printed?;
        Ok(status)
    })
}

fn print(outcome: Result<Report>, options: &TimingOptions) -> Result<()> {
    match outcome {
        Ok(report) if options.json => output::print(output::to_json(&report)),
        Ok(report) => output::print(report),
        Err(error) => {
            output::complain(error);
            Ok(())
        }
    }
}
