//! The command line, and the loop over routes and passes.

use std::fmt::Display;
use std::process::ExitCode;

use allcomm::{Config, Result};

use super::pass::Pass;
use super::report::{Report, Verdict};
use super::scope::Scope;
use super::survey::Survey;
use super::target::Target;
use crate::memory::Memory;
use crate::ranks::Ranks;
use crate::{error, output};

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
    #[command(flatten)]
    ranks: Ranks,
}

impl Arguments {
    /// Refuses flags that contradict each other.
    pub fn validate(&self) -> Result<()> {
        if self.require_gpu && self.memory == Some(Memory::Host) {
            return Err(error::invalid(
                "--require-gpu contradicts --memory host; drop one of them",
            ));
        }
        self.ranks.validate()
    }
}

/// Runs the subcommand.
pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let &Arguments { memory, require_gpu, quick, ranks } = arguments;
    let host = memory != Some(Memory::Device);
    let device = memory != Some(Memory::Host);
    let scope =
        Scope { host, staged: device, ipc: device, nccl: device, require_gpu, quick, ranks };
    let report = check(&Config::new(), scope)?;
    Ok(if report.succeeded() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs the passes in `scope`, each on `base` with its own route, chunk size and mode.
///
/// All processes call it together, and get the same verdicts. The process of rank 0 prints each as
/// it is reached, and a rank that finds a fault describes it on standard error.
pub fn check(base: &Config, scope: Scope) -> Result<Report> {
    let survey = Survey::new(base, scope)?;
    let mut printer = Printer { is_first: survey.has_first_rank, outcome: Ok(()) };
    let kind = if scope.ranks.are_threads() { ", as threads" } else { "" };
    printer.print(format_args!(
        "allcomm check: {} rank(s) on {} node(s){kind}",
        survey.ranks, survey.nodes
    ));
    let mut report = Report::default();
    for target in survey.targets(scope) {
        if let Some(why) = survey.obstacle(target) {
            printer.print(report.add(&target, unavailable(&survey, scope, target, why)));
            continue;
        }
        for pass in Pass::all(&survey, target, scope) {
            match pass.run(base, scope.ranks) {
                Verdict::Skipped(why) => {
                    printer.print(report.add(&target, unavailable(&survey, scope, target, why)));
                    // No other pass on this route could run either.
                    break;
                }
                verdict => printer.print(report.add(&pass, verdict)),
            }
        }
    }
    printer.print(report.summary());
    if report.verdicts().all(|(_, verdict)| matches!(verdict, Verdict::Skipped(_))) {
        printer.print(
            "Nothing was checked, because no device route can run here. To make that a failure, \
             add --require-gpu.",
        );
    }
    // A launcher ends the job at the first failing exit, which must not cut off rank 0's lines.
    scope.ranks.wait_for_processes()?;
    printer.outcome?;
    Ok(report)
}

/// Returns the verdict on a `target` that can't run, given the reason `why`.
fn unavailable(survey: &Survey, scope: Scope, target: Target, why: String) -> Verdict {
    if scope.require_gpu && survey.is_essential(target) {
        Verdict::Failed(format!("--require-gpu was given, but {why}"))
    } else {
        Verdict::Skipped(why)
    }
}

/// Prints the report's lines on the process of rank 0. An error is kept for the end, so that rank 0
/// stays in step with the others.
struct Printer {
    is_first: bool,
    outcome: Result<()>,
}

impl Printer {
    fn print(&mut self, line: impl Display) {
        if self.is_first && self.outcome.is_ok() {
            self.outcome = output::print(line);
        }
    }
}
