//! `allcomm bench`: times collectives beside their peers, in the same run.
//!
//! A *case* is one of the `collectives` at one size. The `contenders`, which are our call and
//! its peers, take turns on the same arrays; `measure` explains how the turns are kept fair.

mod arguments;
mod arrays;
mod barrier;
mod collectives;
mod contenders;
mod cuda;
mod exact;
mod job;
mod machine;
mod measure;
mod nccl;
mod pool;
mod report;
mod values;

use std::io::{self, Write};
use std::process::ExitCode;

use allcomm::{Error, Result, Route};

pub use arguments::Arguments;
use arguments::{Memory, Other};
use arrays::Arrays;
use barrier::Barrier;
use collectives::{Case, MESSAGES, Place};
use contenders::{Lineup, Peer};
use job::Job;
use machine::Machine;
use measure::Trial;
use report::{Report, Row};

/// Runs the benchmark on this rank. Rank 0 prints the report.
pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    match &arguments.other {
        Some(Other::ExactSum(arguments)) => return exact::run(arguments),
        Some(Other::Pool) => return pool::run(),
        None => {}
    }
    let peers = arguments.peers()?;
    let job = Job::start();
    let barrier = Barrier::new(&job);
    let report = benchmark(&job, &barrier, arguments, &peers);
    let printed = report.and_then(|report| match job.place().rank {
        0 => print(&report, arguments.json),
        _ => Ok(()),
    });
    barrier.free();
    job.finish();
    printed.map(|()| ExitCode::SUCCESS)
}

/// Fails on all ranks or on none, so that MPI can be finalized either way.
fn benchmark(
    job: &Job,
    barrier: &Barrier,
    arguments: &Arguments,
    peers: &[Peer],
) -> Result<Report> {
    let cases = cases(arguments, job.place())?;
    let world = allcomm::init()?;
    let lineup = Lineup::new(job, &world, arguments.memory, peers)?;
    let mut rows = Vec::new();
    for case in &cases {
        let mut arrays = job.together(Arrays::new(case, lineup.stream()))?;
        let mut contenders = job.together(lineup.contenders(case))?;
        if let Some(stream) = lineup.stream().filter(|_| arguments.after_kernel) {
            contenders = contenders.into_iter().map(|entry| entry.after_kernel(stream)).collect();
        }
        if arguments.memory == Memory::Shared {
            contenders[0].arrays = Some(Arrays::shared(case, &world)?);
        }
        let trial = Trial::new(job, barrier, case, &mut arrays);
        let timings = trial.run(&mut contenders, arguments.seconds)?;
        let route = match (case.collective.name, arguments.memory) {
            (MESSAGES, Memory::Host | Memory::Shared) => Route::Mpi,
            (MESSAGES, Memory::Device) => Route::Staged,
            _ => world.stats().last_route().expect("a call has just completed"),
        };
        rows.push(Row::new(case, route, world.stats().scratch_bytes(), &timings));
    }
    let machine = Machine::describe(&world, lineup.stream());
    Ok(Report::new(machine, arguments, rows, lineup.not_run()))
}

fn cases(arguments: &Arguments, place: Place) -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for &collective in &arguments.collectives {
        for &bytes in &arguments.sizes {
            cases.push(Case::new(collective, bytes, place)?);
        }
    }
    Ok(cases)
}

fn print(report: &Report, json: bool) -> Result<()> {
    let text = match json {
        true => serde_json::to_string_pretty(report).expect("every key is a string"),
        false => report.to_string(),
    };
    writeln!(io::stdout(), "{text}").map_err(|error| Error::io("printing the report", error))
}
