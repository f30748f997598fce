//! `allcomm check`: one table of cases, on every route available, against a serial fold.
//!
//! A *pass* (`pass`) is a fresh communicator with one route, chunk size and mode. It runs *cases*
//! (`case`) dealt from the `table`. For each, a rank lays out its `buffers`: what they hold before
//! the call, and what they must hold afterwards, which it works out alone from seeded `inputs` by
//! the `reference` arithmetic. The `runner` makes the call. `sequences` cover what takes several
//! calls. The ranks pool their findings over plain MPI, so that the verdict doesn't depend on the
//! code that it judges.

mod barrier;
mod buffers;
mod case;
mod inputs;
mod number;
mod pass;
mod plain;
mod reference;
mod report;
mod runner;
mod scope;
mod sequences;
mod survey;
mod table;
mod target;

use std::process::ExitCode;

use allcomm::{Config, Error, Result};

use pass::Pass;
pub use report::{Report, Verdict};
pub use scope::Scope;
use survey::Survey;

use crate::memory::Memory;
use crate::output;

/// The command line of `allcomm check`.
#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// Check only the routes for arrays in this memory
    #[arg(long, value_enum)]
    memory: Option<Memory>,
    /// Count a device route that can't run as a failure
    #[arg(long)]
    require_gpu: bool,
    /// Run a tenth of the cases
    #[arg(long)]
    quick: bool,
}

impl Arguments {
    /// Refuses flags that contradict each other.
    pub fn validate(&self) -> Result<()> {
        if self.require_gpu && self.memory == Some(Memory::Host) {
            return Err(Error::invalid(
                "--require-gpu contradicts --memory host; drop one of them",
            ));
        }
        Ok(())
    }
}

/// Runs the subcommand.
pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let &Arguments { memory, require_gpu, quick } = arguments;
    let (host, device) = (memory != Some(Memory::Device), memory != Some(Memory::Host));
    let scope = Scope { host, staged: device, ipc: device, nccl: device, require_gpu, quick };
    let report = check(&Config::new(), scope)?;
    Ok(if report.succeeded() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs the passes in `scope`, each on `base` with its own route, chunk size and mode.
///
/// All ranks call it together, and get the same verdicts. Rank 0 prints each as it is reached, and
/// a rank that finds a fault describes it on standard error.
pub fn check(base: &Config, scope: Scope) -> Result<Report> {
    let survey = Survey::new(base, scope)?;
    // Rank 0 stays in step with the others even if it can't print.
    let mut printed = Ok(());
    let mut say = |line: &dyn std::fmt::Display| {
        if survey.rank == 0 && printed.is_ok() {
            printed = output::print(line);
        }
    };
    say(&format_args!("allcomm check: {} rank(s) on {} node(s)", survey.ranks, survey.nodes));
    let mut report = Report::default();
    for target in survey.targets(scope) {
        for pass in Pass::all(&survey, target, scope.quick) {
            let verdict = match survey.obstacle(target) {
                Some(why) => Verdict::Skipped(why),
                None => pass.run(base, &survey),
            };
            let Verdict::Skipped(why) = verdict else {
                say(report.add(&pass, verdict));
                continue;
            };
            // No other pass on this route could run either.
            let verdict = match scope.require_gpu && target.device.is_some() {
                true => Verdict::Failed(format!("--require-gpu was given, but {why}")),
                false => Verdict::Skipped(why),
            };
            say(report.add(&target, verdict));
            break;
        }
    }
    say(&report.summary());
    if report.verdicts().all(|(_, verdict)| matches!(verdict, Verdict::Skipped(_))) {
        say(&"Nothing was checked, because no device route can run here. To make that a failure, \
              add --require-gpu.");
    }
    // A launcher ends the job at the first failing exit, which must not cut off rank 0's lines.
    plain::barrier();
    printed.map(|()| report)
}
