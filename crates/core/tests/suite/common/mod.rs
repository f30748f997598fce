//! What the tests share.

pub mod gpus;
pub mod limits;

use std::cell::OnceCell;
use std::fs;
use std::time::Duration;

use allcomm::{Communicator, Config, DeviceRoute, Error, ErrorKind, HostRoute, Result, Stream};
use allcomm_launch::{Job, Starter, TempFolder, in_rank};
use allcomm_sim::Sim;
pub use gpus::gpu_job;

/// A length in elements that is too long for a message to be sent before its receive is posted.
pub const LONG: usize = 300_000;

/// Runs `body` on ranks that are threads. A hang becomes a failure after a minute.
#[track_caller]
pub fn on_threads(ranks: usize, config: Config, body: impl Fn(Communicator) + Sync) {
    try_on_threads(ranks, config.timeout(Duration::from_secs(60)), &body).unwrap();
}

/// Runs `body` on ranks that are threads, and returns the outcome of their job.
pub fn try_on_threads(
    ranks: usize,
    config: Config,
    body: &(dyn Fn(Communicator) + Sync),
) -> Result<()> {
    let run = |world| {
        body(world);
        Ok(())
    };
    allcomm::run_threads_with(ranks, config, run).map(drop)
}

/// The settings that put threads on `shm`, on `mpi`, and on `shm+mpi` with two ranks a node.
pub fn host_routes() -> [Config; 3] {
    let route = |route| Config::new().host_route(route);
    [route(HostRoute::Shm), route(HostRoute::Mpi), Config::new().ranks_per_node(2)]
}

/// Runs `body` on threads, once on each host route.
#[track_caller]
pub fn on_host_routes(ranks: usize, body: impl Fn(Communicator) + Sync) {
    if on_lent_ranks(ranks, &body) {
        return;
    }
    for config in host_routes() {
        on_threads(ranks, config, &body);
    }
}

/// Runs `body` on threads on each host route, and then on processes on each host route of one node.
#[track_caller]
pub fn on_threads_and_processes(ranks: usize, body: impl Fn(Communicator) + Sync) {
    if on_lent_ranks(ranks, &body) {
        return;
    }
    if !in_rank() {
        on_host_routes(ranks, &body);
    }
    Job::new(ranks).test(|| {
        for world in host_worlds() {
            body(world);
        }
    });
}

/// Runs `body` on processes of one node.
#[track_caller]
pub fn on_processes(ranks: usize, body: impl Fn(Communicator)) {
    if !on_lent_ranks(ranks, &body) {
        Job::new(ranks).test(|| body(allcomm::init().unwrap()));
    }
}

thread_local! {
    static LENT: OnceCell<Communicator> = const { OnceCell::new() };
}

/// Runs other modules' `tests` on the ranks of `world`, which so try them on another transport.
///
/// [`on_host_routes`], [`on_threads_and_processes`] and [`on_processes`] then take the first ranks of `world`. So the ranks
/// of those tests must share nothing but their communicator.
pub fn lend_ranks(world: Communicator, tests: &[fn()]) {
    LENT.with(|lent| assert!(lent.set(world).is_ok(), "a process lends its rank once"));
    for test in tests {
        test();
    }
}

/// Runs `body` on so many of the ranks that have been lent, and returns whether any have been.
fn on_lent_ranks(ranks: usize, body: &dyn Fn(Communicator)) -> bool {
    LENT.with(|lent| {
        let Some(world) = lent.get() else { return false };
        if let Some(group) = world.subset(&Vec::from_iter(0..ranks)).unwrap() {
            body(group);
        }
        true
    })
}

/// A job of `allcomm run` with rank `i` on the host `placement[i]`. Its hosts talk over UCX.
pub fn ucx_job(placement: &[usize]) -> Job {
    Job::new(placement.len()).started_by(Starter::AllcommRun).hosts(placement)
}

/// A world of processes on each host route of one node.
pub fn host_worlds() -> [Communicator; 2] {
    [HostRoute::Shm, HostRoute::Mpi]
        .map(|route| allcomm::init_with(Config::new().host_route(route)).unwrap())
}

/// A rank on the `staged` route of a simulated GPU of its own.
pub struct StagedRank {
    pub world: Communicator,
    pub sim: Sim,
    pub stream: Stream,
}

impl StagedRank {
    pub fn join(config: Config) -> Self {
        let sim = Sim::new(allcomm::init().unwrap().rank() as u64);
        let config = config.open_device(sim.device()).device_route(DeviceRoute::Staged);
        let stream = sim.device().new_stream().unwrap();
        Self { world: allcomm::init_with(config).unwrap(), sim, stream }
    }
}

/// Asserts that `result` is an error of this `kind` that says all the `words`.
#[track_caller]
pub fn fails<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let Err(error) = result else { panic!("expected {kind:?}, saying {words:?}") };
    let says = |word: &&str| error.to_string().contains(word);
    assert!(error.kind() == kind && words.iter().all(says), "not {kind:?} {words:?}: {error:?}");
    error
}

/// Asserts that the communicator gives a right answer.
#[track_caller]
pub fn still_works(world: &Communicator) {
    let total = world.all_reduce_scalar(world.rank() + 1, allcomm::Op::Sum).unwrap();
    assert_eq!(total, world.size() * (world.size() + 1) / 2);
}

/// Asserts that `result` is `expected` to the last bit.
#[track_caller]
pub fn assert_bits(result: Result<f64>, expected: f64) {
    let result = result.unwrap();
    assert!(result.to_bits() == expected.to_bits(), "{result:e}, not {expected:e}");
}

/// What this process holds.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub resident_kib: u64,
    pub descriptors: usize,
}

impl Footprint {
    pub fn now() -> Self {
        // Unlike the counters in `status`, this one is exact.
        let resident_kib = kib_in("/proc/self/smaps_rollup", "Rss:");
        Self { resident_kib, descriptors: fs::read_dir("/proc/self/fd").unwrap().count() }
    }

    /// Whether this has no more descriptors than `before`, and at most `slack_kib` more memory.
    pub fn is_within(self, slack_kib: u64, before: Self) -> bool {
        self.resident_kib <= before.resident_kib + slack_kib
            && self.descriptors <= before.descriptors
    }
}

/// The bytes of this process's address space that are in use.
fn mapped_bytes() -> u64 {
    kib_in("/proc/self/status", "VmSize:") << 10
}

/// The number after `label` in a file of `/proc`.
fn kib_in(file: &str, label: &str) -> u64 {
    let text = fs::read_to_string(file).unwrap();
    text.split_whitespace().skip_while(|&word| word != label).nth(1).unwrap().parse().unwrap()
}

/// A folder for a job's files. Its ranks get `None`, since they run this code too.
pub fn parents_folder() -> Option<TempFolder> {
    if in_rank() { None } else { Some(TempFolder::new().unwrap()) }
}
