//! Failures of one rank that all ranks hear of, and that leave the job working.

use allcomm::ErrorKind::{InvalidArgument, Mismatch, OutOfMemory, PeerFailed, Unavailable};
use allcomm::{Config, DeviceRoute, ErrorKind, HostRoute, Result, Route};
use allcomm_launch::Starter;
use allcomm_sim::Sim;

use super::stage::{Call, Collective, Effect, LENGTHS, Rank, Stage, UNTOUCHED};
use crate::common::limits::Limit;
use crate::common::{fails, still_works};

/// Asserts that `culprit` has an error of its own `kind`, and that the others are told its cause.
#[track_caller]
pub fn one_fails<T>(result: Result<T>, me: usize, culprit: usize, kind: ErrorKind, cause: &str) {
    if me == culprit {
        assert!(fails(result, kind, &[cause]).ranks().is_empty());
    } else {
        let error = fails(result, PeerFailed, &[&format!("rank {culprit} failed"), cause]);
        assert_eq!(error.ranks(), [culprit]);
    }
}

pub fn bad_argument(rank: &Rank, culprit: usize) {
    let me = rank.world.rank();
    for len in LENGTHS {
        let collective = Collective::Broadcast(if me == culprit { 99 } else { 0 });
        let Effect { result, value } = rank.make(Call { collective, ..rank.stage.call(len) });
        one_fails(result, me, culprit, InvalidArgument, "root 99");
        assert_eq!(value, Some(UNTOUCHED));
    }
    rank.works();
}

pub fn no_gpu(stage: Stage, me: usize, culprit: usize) {
    let gpu = Sim::new(0).device();
    let config = if me == culprit { Config::new() } else { Config::new().open_device(gpu.clone()) };
    let forced = allcomm::init_with(config.clone().device_route(DeviceRoute::Staged));
    one_fails(forced, me, culprit, Unavailable, "libcuda.so.1");

    let world = allcomm::init_with(config).unwrap();
    let rank = Rank { world, stream: gpu.default_stream(), stage };
    let Effect { result, value } = rank.make(Call { on_device: true, ..stage.call(4) });
    one_fails(result, me, culprit, Unavailable, "libcuda.so.1");
    assert_eq!(value, Some(UNTOUCHED));
    still_works(&rank.world);
}

/// The first device call, or an `init` that names the route, needs pinned memory.
pub fn no_memory(stage: Stage, me: usize, culprit: usize) {
    let gpu = Sim::new(0);
    let config = Config::new().open_device(gpu.device());
    let world = allcomm::init_with(config.clone()).unwrap();
    let rank = Rank { world, stream: gpu.device().default_stream(), stage };
    let call = Call { on_device: true, ..stage.call(4) };
    gpu.refuse_to_pin(me == culprit);
    let Effect { result, value } = rank.make(call);
    let forced = allcomm::init_with(config.device_route(DeviceRoute::Staged));
    gpu.refuse_to_pin(false);
    one_fails(result, me, culprit, OutOfMemory, "memory");
    one_fails(forced, me, culprit, OutOfMemory, "memory");
    assert_eq!(value, Some(UNTOUCHED));
    assert_eq!(rank.make(call).value, Some(stage.ranks() as u8));
}

pub fn differing_settings(stage: Stage, me: usize, culprit: usize) {
    let other_route = if stage.route == Route::Mpi { HostRoute::Auto } else { HostRoute::Mpi };
    let table = [
        ("ALLCOMM_HOST_ROUTE", Config::new().host_route(other_route)),
        ("ALLCOMM_DEVICE_ROUTE", Config::new().device_route(DeviceRoute::Staged)),
        ("ALLCOMM_TIMEOUT", Config::new().timeout(None)),
        ("ALLCOMM_WARN_AFTER", Config::new().warn_after(None)),
        ("ALLCOMM_REPRODUCIBLE", Config::new().reproducible(true)),
        // SAFETY: no communicator comes of it.
        ("Config::unchecked", unsafe { Config::new().unchecked() }),
        ("ALLCOMM_STATS", Config::new().stats(true)),
        ("ALLCOMM_CHUNK_SIZE", Config::new().chunk_size(4096)),
    ];
    let join = |odd| stage.join(if me == culprit { odd } else { Config::new() });
    for (name, odd) in table {
        let words = ["init: ", &format!("rank {culprit} passed {name}=")];
        assert_eq!(fails(join(odd), Mismatch, &words).ranks(), [culprit]);
    }
    one_fails(join(Config::new().chunk_size(1)), me, culprit, InvalidArgument, "CHUNK_SIZE");
}

/// A node's first rank can't make the memory, or another can't receive it.
pub fn no_shared_memory(stage: Stage, me: usize) {
    let is_first_node_shared = stage.hosts.is_empty() || stage.hosts[1..].contains(&stage.hosts[0]);
    if !is_first_node_shared {
        return;
    }
    let mut table = vec![(0, Limit::no_files as fn() -> Limit, "File too large")];
    if !stage.hosts.is_empty() {
        table.push((1, Limit::no_large_files, "File too large"));
    } else if stage.starter == Starter::Mpirun {
        // Between hosts, and with no MPI, the transport needs descriptors too.
        table.push((2, Limit::no_descriptors, "Too many open files"));
    }
    for (culprit, limit, cause) in table {
        let limit = if me == culprit { Some(limit()) } else { None };
        // No closed communicator has left memory for this chunk size.
        let join = |route| stage.join(Config::new().host_route(route).chunk_size(12_800));
        let auto = join(HostRoute::Auto);
        let forced = join(HostRoute::Shm);
        drop(limit);
        let rank = Rank { stage: Stage { route: Route::Mpi, ..stage }, ..auto.unwrap() };
        rank.works();
        let info = rank.world.info().unwrap().to_string();
        assert!(
            info.contains("mpi: shared memory can't be set up") && info.contains(cause),
            "{info}"
        );
        let cause = if stage.hosts.is_empty() { cause } else { "nodes" };
        fails(forced, Unavailable, &["the shm route was asked for", cause]);
    }
}

/// Matching calls work without the check, and shared memory keeps it.
pub fn check_off(stage: Stage) {
    // SAFETY: the only calls that differ are in shared memory.
    let rank = stage.join(unsafe { Config::new().unchecked() }).unwrap();
    rank.works();
    rank.world.barrier().unwrap();
    if stage.route == Route::Shm {
        super::mismatch::every_kind(&rank);
    }
}
