//! What the tests share.

pub mod gpus;

use std::time::Duration;

use allcomm::{Communicator, Config, DeviceRoute, Error, ErrorKind, HostRoute, Result, Stream};
use allcomm_launch::{Job, in_rank};
use allcomm_sim::Sim;
pub use gpus::gpu_job;

/// Runs `body` on ranks that are threads. A hang becomes a failure after a minute.
#[track_caller]
pub fn on_threads(ranks: usize, config: Config, body: impl Fn(Communicator) + Sync) {
    let config = config.timeout(Duration::from_secs(60));
    let run = |world| {
        body(world);
        Ok(())
    };
    allcomm::run_threads_with(ranks, config, run).unwrap();
}

/// The settings that put threads on `shm`, on `mpi`, and on `shm+mpi` with two ranks a node.
pub fn host_routes() -> [Config; 3] {
    let route = |route| Config::new().host_route(route);
    [route(HostRoute::Shm), route(HostRoute::Mpi), Config::new().ranks_per_node(2)]
}

/// [`on_threads`], on each host route.
#[track_caller]
pub fn on_host_routes(ranks: usize, body: impl Fn(Communicator) + Sync) {
    host_routes().into_iter().for_each(|config| on_threads(ranks, config, &body));
}

/// [`on_host_routes`], and then as processes on each host route of one node.
#[track_caller]
pub fn on_threads_and_processes(ranks: usize, body: impl Fn(Communicator) + Sync) {
    if !in_rank() {
        on_host_routes(ranks, &body);
    }
    Job::new(ranks).test(|| host_worlds().into_iter().for_each(&body));
}

/// A world of processes on each host route of one node.
pub fn host_worlds() -> [Communicator; 2] {
    [HostRoute::Shm, HostRoute::Mpi]
        .map(|route| allcomm::init_with(Config::new().host_route(route)).unwrap())
}

/// A world on the `staged` route of a simulated GPU, and a stream on it.
pub fn simulated(config: Config) -> (Communicator, Sim, Stream) {
    let sim = Sim::new(allcomm::init().unwrap().rank() as u64);
    let config = config.open_device(sim.device()).device_route(DeviceRoute::Staged);
    let stream = sim.device().new_stream().unwrap();
    (allcomm::init_with(config).unwrap(), sim, stream)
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

/// The resident size in KiB, and the number of open descriptors.
pub fn footprint() -> (u64, usize) {
    // Unlike the counters in `status`, this one is exact.
    let rollup = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let resident = rollup.split_whitespace().skip_while(|&word| word != "Rss:").nth(1).unwrap();
    (resident.parse().unwrap(), std::fs::read_dir("/proc/self/fd").unwrap().count())
}
