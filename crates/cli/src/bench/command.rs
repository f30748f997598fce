//! Runs the cases that the command line names, and prints the report.

use std::collections::HashSet;
use std::process::ExitCode;

use allcomm::{Communicator, Config, Result, Route};

use super::arguments::{Arguments, OtherBenchmark};
use super::arrays::Arrays;
use super::barrier::Barrier;
use super::collectives::{Case, MESSAGES};
use super::contenders::Contenders;
use super::in_stream::Bursts;
use super::machine::Machine;
use super::measure::Measurement;
use super::options::TimingOptions;
use super::peer::{ArrayKind, Peer};
use super::place::Place;
use super::report::{Report, Row};
use super::{composite, exact, halo, ping_pong, pool, resources, steps};
use crate::job::Job;
use crate::{node, output};

/// Runs the benchmark. Rank 0 prints the report.
pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    match &arguments.other {
        Some(OtherBenchmark::ExactSum(arguments)) => return exact::run(arguments),
        Some(OtherBenchmark::Pool) => return pool::run(),
        Some(OtherBenchmark::Composite(calls)) => {
            return report(&calls.timing, |job, barrier, world| {
                composite::benchmark(job, barrier, world, calls)
            });
        }
        Some(OtherBenchmark::Halo(halo)) => {
            return report(&halo.timing, |job, barrier, world| {
                halo::benchmark(job, barrier, world, halo)
            });
        }
        Some(OtherBenchmark::PingPong(pairs)) => {
            return report(&pairs.timing, |job, barrier, world| {
                ping_pong::benchmark(job, barrier, world, pairs)
            });
        }
        None => {}
    }
    report(&arguments.timing, |job, barrier, world| benchmark(job, barrier, world, arguments))
}

fn report(
    options: &TimingOptions,
    benchmark: impl Fn(&Job, &Barrier, &Communicator) -> Result<Report> + Sync,
) -> Result<ExitCode> {
    options.ranks.run(Config::new(), |job, world| {
        run_on_rank(job, options.json, |barrier| benchmark(job, barrier, &world))
    })
}

fn run_on_rank(
    job: &Job,
    json: bool,
    benchmark: impl FnOnce(&Barrier) -> Result<Report>,
) -> Result<ExitCode> {
    if job.meeting().is_some() {
        node::bind_to_own_core(job.rank, job.ranks);
    }
    let barrier = Barrier::new(job);
    let report = benchmark(&barrier);
    let status = if report.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    let mut printed = Ok(());
    if job.rank == 0 {
        match report {
            Ok(report) => printed = print(&report, json),
            Err(error) => output::complain(error),
        }
    }
    // A launcher ends the job at the first failing exit, which must not cut off rank 0's lines.
    barrier.wait();
    barrier.free();
    printed.map(|()| status)
}

/// Fails on all ranks or on none, and with the same words.
fn benchmark(
    job: &Job,
    barrier: &Barrier,
    world: &Communicator,
    arguments: &Arguments,
) -> Result<Report> {
    let cases = cases(arguments, Place::of(job))?;
    let (without_mpi, peers): (Vec<_>, Vec<_>) = (arguments.peers().into_iter())
        .partition(|peer| peer.needs_mpi() && job.meeting().is_some());
    for case in &cases {
        let bytes = host_bytes(case, arguments.memory, &peers);
        resources::require_memory(job, case.collective.name, case.bytes, bytes)?;
    }
    resources::warn_if_oversubscribed(job);
    let contenders = Contenders::new(job, world, arguments.memory, &peers)?;
    // Between processes that share a GPU, a kernel would cost the next call a turn on it.
    let gpus = job.all_gather(contenders.stream().map_or([0; 16], |stream| stream.device().uuid()));
    let has_gpu_to_itself =
        job.meeting().is_some() || HashSet::<_>::from_iter(&gpus).len() == gpus.len();
    let mut rows = Vec::new();
    for case in &cases {
        let mut arrays = job.together(Arrays::new(case.lens(), contenders.stream()))?;
        if has_gpu_to_itself {
            job.together(arrays.stay_on_gpu())?;
        }
        let mut entries = job.together(contenders.entries(case))?;
        if let Some(stream) = contenders.stream().filter(|_| arguments.after_kernel) {
            entries = entries.into_iter().map(|entry| entry.after_kernel(stream)).collect();
        }
        if arguments.memory == ArrayKind::Shared {
            entries[0].arrays = Some(job.together(Arrays::shared(case.lens(), world))?);
        }
        let arrays = &mut arrays;
        let seconds = arguments.timing.seconds;
        let (timings, held) =
            match contenders.stream().filter(|_| arguments.enqueue || arguments.graph) {
                Some(stream) => Bursts { job, barrier, world, stream, case, arrays }
                    .run(&mut entries, arguments.graph, seconds)
                    .map(|(timings, held)| (timings, Some(held)))?,
                None => {
                    (Measurement::new(job, barrier, case, arrays).run(&mut entries, seconds)?, None)
                }
            };
        let route = match (case.collective.name, arguments.memory) {
            (MESSAGES, ArrayKind::Host | ArrayKind::Shared) => steps::route(world)?,
            (MESSAGES, ArrayKind::Device) => Route::Staged,
            _ => world.stats().last_route().expect("a call has just completed"),
        };
        rows.push(
            Row::new(
                (case.collective.name, case.bytes, case.bus_factor()),
                route,
                world.stats().scratch_bytes(),
                &timings,
            )
            .with_host_time(held),
        );
    }
    let machine = Machine::describe(job, world, contenders.stream());
    let mut not_run = contenders.not_run();
    let why = "the ranks are threads, so there is no MPI";
    not_run.extend(without_mpi.iter().map(|peer| (peer.to_string(), why.into())));
    Ok(Report::new(machine, (arguments.memory, arguments.timing.seconds), rows, not_run))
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

/// The host memory that this rank's arrays take in `case`.
fn host_bytes(case: &Case, memory: ArrayKind, peers: &[Peer]) -> usize {
    let [src, dst] = case.lens().map(|len| len * size_of::<f64>());
    let both = src + dst;
    let larger = src.max(dst);
    let ours = if memory == ArrayKind::Device { larger } else { both };
    let theirs = peers.iter().map(|peer| match peer {
        Peer::Mpi if memory == ArrayKind::Shared => both,
        Peer::Copy => larger,
        Peer::CopyMpi | Peer::CopyMpiPinned | Peer::PcieFloor => both,
        Peer::Mpi | Peer::Nccl | Peer::DeviceCopy => 0,
    });
    ours + theirs.sum::<usize>()
}

fn print(report: &Report, json: bool) -> Result<()> {
    if json { output::print(output::to_json(report)) } else { output::print(report) }
}
