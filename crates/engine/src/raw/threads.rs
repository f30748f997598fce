//! Ranks as the threads of one process, with no launcher and no MPI.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use allcomm_types::{Error, ErrorKind, Result, lock};

use super::communicator::Communicator;
use super::join::{join, resolve};
use crate::model::config::Config;
use crate::model::placement::Placement;
use crate::model::settings::Settings;
use crate::model::topology::Topology;
use crate::progress::alarm::Alarm;
use crate::progress::job::Job;
use crate::progress::member::Member;
use crate::progress::watchdog;
use crate::transport::comm::{Carrier, Comm};
use crate::transport::threads::Fabric;

const MAX_RANKS: usize = 1024;

/// What a process's main thread usually gets, so that a program needs no change.
const STACK: usize = 8 << 20;

/// Runs `body` on so many `ranks`, and returns their values, or else the first cause of failure.
///
/// # Panics
/// With the panic of a rank, if that is the first cause.
pub fn run_threads<T: Send>(
    ranks: usize,
    config: Config,
    body: impl Fn(Communicator) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let during = |error: Error| error.during("run_threads");
    if !(1..=MAX_RANKS).contains(&ranks) {
        return Err(during(Error::invalid(format!(
            "there can be 1 to {MAX_RANKS} ranks, not {ranks}"
        ))));
    }
    let (settings, resolved) = resolve(config);
    resolved.map_err(during)?;
    let settings = Arc::new(settings);
    let fabric = Fabric::new(ranks);
    let alarm = Arc::<Alarm>::default();
    let jobs = Vec::from_iter(
        (0..ranks).map(|rank| Job::new((rank, ranks), Arc::default(), alarm.clone())),
    );
    let world_ranks = Arc::from_iter(0..ranks as u32);
    let all_started = OnceLock::<bool>::new();
    let is_over = AtomicBool::new(false);
    let ended = AtomicUsize::new(0);
    let run_rank = |job: &Arc<Job>| {
        all_started.wait().then(|| {
            job.recorder.enter();
            let comm = Comm::new(
                Carrier::Threads(fabric.clone()),
                job.rank,
                Arc::clone(&world_ranks),
                settings.limits,
            );
            let outcome =
                panic::catch_unwind(AssertUnwindSafe(|| body(world(job, comm, &settings)?)));
            if let (0, Ok(Err(error))) = (job.let_down.load(SeqCst), &outcome) {
                // It has made other calls since the one that failed.
                job.note(error, false);
            }
            let turn = (job.let_down.load(SeqCst), ended.fetch_add(1, SeqCst));
            let failed = |how: String| {
                Error::new(ErrorKind::PeerFailed, format!("rank {} {how}", job.rank))
                    .blaming([job.rank])
            };
            match &outcome {
                Ok(Ok(_)) => {}
                Ok(Err(error)) => {
                    let cause = failed(format!("failed: {error}"));
                    job.give_up_open(&cause);
                    lock(&fabric.failures).push((job.rank as u32, cause));
                }
                Err(_) => _ = job.give_up_open(&failed("panicked".into())),
            }
            poll_until(|| job.close_open());
            // The others may need what this rank has left under way.
            alarm.ring();
            (turn, outcome)
        })
    };
    let outcomes = thread::scope(|scope| {
        let watch = || watchdog::run(&jobs, || is_over.load(SeqCst));
        let watchdog =
            thread::Builder::new().name("allcomm-watch".into()).spawn_scoped(scope, watch)?;
        let builder = |job: &Job| {
            thread::Builder::new().name(format!("allcomm-rank-{}", job.rank)).stack_size(STACK)
        };
        let threads: std::io::Result<Vec<_>> =
            jobs.iter().map(|job| builder(job).spawn_scoped(scope, || run_rank(job))).collect();
        all_started.get_or_init(|| threads.is_ok());
        let joined =
            threads.map(|threads| Vec::from_iter(threads.into_iter().map(|thread| thread.join())));
        is_over.store(true, SeqCst);
        watchdog.thread().unpark();
        joined
    });
    let outcomes = outcomes.map_err(|error| during(Error::io("starting a thread", error)))?;
    wind_down(&jobs);
    let mut values = Vec::new();
    let mut failures = Vec::new();
    for outcome in outcomes {
        match outcome.unwrap_or_else(|panic| panic::resume_unwind(panic)).expect("all have started")
        {
            (_, Ok(Ok(value))) => values.push(value),
            (turn, failure) => failures.push((turn, failure)),
        }
    }
    // A rank that was let down by another is a consequence, however early it ended.
    match failures.into_iter().min_by_key(|failure| failure.0) {
        Some((_, Err(panic))) => panic::resume_unwind(panic),
        Some((_, Ok(error))) => error.map(|_| values),
        None => {
            let failure = jobs.iter().find_map(|job| job.failure.get());
            let loss = jobs.iter().find_map(|job| job.losses.settle());
            failure.or(loss).cloned().map_or(Ok(values), Err)
        }
    }
}

fn world(job: &Arc<Job>, comm: Comm, settings: &Arc<Settings>) -> Result<Communicator> {
    let per_node = settings.ranks_per_node.unwrap_or(job.ranks).max(1);
    let topology = Topology::new(job.rank, (0..job.ranks).map(|rank| (rank / per_node) as u32));
    let placement = Placement::new(topology.local_rank(), job.ranks, settings, false);
    let member =
        Member::new(job.clone(), comm, settings.clone(), Arc::new(topology), Arc::new(placement));
    join(member, Ok(()), true, |_| Ok(()))
}

/// Every rank has left every communicator, so this thread can finish for all of them.
fn wind_down(jobs: &[Arc<Job>]) {
    let settle = || poll_until(|| jobs.iter().all(|job| job.cleanup.is_done()));
    settle();
    while jobs.iter().filter(|job| job.collect(usize::MAX)).count() > 0 {}
    jobs.iter().for_each(|job| job.forsake());
    settle();
    for job in jobs {
        job.cleanup.free_orphans();
        job.write_timeline();
        job.print_report();
    }
}

fn poll_until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        thread::sleep((start.elapsed() / 16).min(Duration::from_millis(5)));
    }
}
