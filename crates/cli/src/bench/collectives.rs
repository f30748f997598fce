//! `bench COLLECTIVE...`: each collective at each size, beside its peers.

use std::collections::HashSet;

use allcomm::{Result, Route};

use super::arguments::Arguments;
use super::arrays::Arrays;
use super::case::{Case, Timed};
use super::contenders::{Contenders, OUR_INDEX};
use super::in_stream::Bursts;
use super::machine::Machine;
use super::measure::Measurement;
use super::peer::{ArrayKind, Peer};
use super::place::Place;
use super::report::{Report, Row, Title};
use super::resources;
use super::turns::Session;
use crate::job::{Job, Kind};

pub fn benchmark(session: Session, arguments: &Arguments) -> Result<Report> {
    let Session { job, world, .. } = session;
    let cases = cases(arguments, Place::of(job))?;
    let (peers, lacking_mpi): (Vec<_>, Vec<_>) =
        arguments.peers().into_iter().partition(|peer| job.has_mpi() || !peer.needs_mpi());
    for case in &cases {
        let needed = host_bytes(case, arguments.memory, &peers);
        resources::require_memory(job, &case.timed.to_string(), case.bytes, needed)?;
    }
    resources::warn_if_oversubscribed(job);
    let contenders = Contenders::new(job, world, arguments.memory, &peers)?;
    let stays_on_gpu = !processes_share_a_gpu(job, &contenders);

    let mut rows = Vec::new();
    for case in &cases {
        let mut arrays = job.together(match contenders.stream() {
            Some(stream) => Arrays::device(case.lens, stream),
            None => Arrays::host(case.lens),
        })?;
        if stays_on_gpu {
            job.together(arrays.stay_on_gpu())?;
        }
        rows.push(measure(session, arguments, &contenders, case, &mut arrays)?);
    }

    let machine = Machine::describe(job, world, contenders.stream());
    let mut report = Report::new(machine, arguments.memory, session.seconds, rows);
    if let Some(why) = contenders.why_no_nccl() {
        report.note_not_run(Peer::Nccl, why);
    }
    for peer in lacking_mpi {
        report.note_lack_of_mpi(peer);
    }
    Ok(report)
}

fn cases(arguments: &Arguments, place: Place) -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for &timed in &arguments.collectives {
        for &bytes in &arguments.sizes {
            cases.push(Case::new(timed, bytes, place)?);
        }
    }
    Ok(cases)
}

/// Returns the host memory that this rank's arrays take in `case`.
fn host_bytes(case: &Case, memory: ArrayKind, peers: &[Peer]) -> usize {
    let lens = case.lens;
    let both = (lens.src + lens.dst) * size_of::<f64>();
    let larger = lens.larger() * size_of::<f64>();
    let mut bytes = if memory == ArrayKind::Device { larger } else { both };
    for peer in peers {
        bytes += match peer {
            Peer::Mpi if memory == ArrayKind::Shared => both,
            Peer::Copy => larger,
            Peer::CopyMpi | Peer::CopyMpiPinned | Peer::PcieFloor => both,
            Peer::Mpi | Peer::Nccl | Peer::DeviceCopy => 0,
        };
    }
    bytes
}

/// Tells whether two processes have the same GPU. A kernel between calls would then cost the next
/// call a turn on that GPU. It is collective.
fn processes_share_a_gpu(job: &Job, contenders: &Contenders) -> bool {
    let uuid = contenders.stream().map(|stream| stream.device().uuid());
    let uuids = job.all_gather(uuid.unwrap_or_default());
    job.kind == Kind::Processes && HashSet::<_>::from_iter(&uuids).len() < uuids.len()
}

fn measure(
    session: Session,
    arguments: &Arguments,
    contenders: &Contenders,
    case: &Case,
    arrays: &mut Arrays,
) -> Result<Row> {
    let Session { job, world, .. } = session;
    let mut entries = job.together(contenders.entries(*case))?;
    if arguments.after_kernel
        && let Some(stream) = contenders.stream()
    {
        entries = entries.into_iter().map(|entry| entry.after_kernel(stream)).collect();
    }
    if arguments.memory == ArrayKind::Shared {
        entries[OUR_INDEX].own_arrays = Some(job.together(Arrays::shared(case.lens, world))?);
    }

    let mut host_seconds = None;
    let timings = if let Some(submission) = arguments.submission()
        && let Some(stream) = contenders.stream()
    {
        let figures = Bursts::new(session, stream, case, arrays)?.run(&mut entries, submission)?;
        host_seconds = Some(figures.host_seconds);
        figures.timings
    } else {
        Measurement::new(session, case, arrays).run(&mut entries)?
    };

    // The statistics have the routes of collectives only.
    let route = match case.timed {
        Timed::SendRecv if arguments.memory == ArrayKind::Device => Route::Staged,
        Timed::SendRecv => session.host_route()?,
        _ => world.stats().last_route().expect("a call has just completed"),
    };
    let name = case.timed.to_string();
    let title = Title { name: &name, bytes: case.bytes, bus_factor: case.bus_factor() };
    let row = Row::new(title, route, world.stats().scratch_bytes(), &timings);
    Ok(row.with_host_time(host_seconds))
}
