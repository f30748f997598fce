//! A million replays of a graph that the program captures itself, with its own arrays and kernel.
//!
//! The kernel, in `stir.cu`, idles for a random time and then mixes each owned cell with its ghost.
//! So each replay depends on all before it.

use std::thread;
use std::time::Duration;

use allcomm::ErrorKind::InvalidArgument;
use allcomm::{Communicator, Config, Op, Stream};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, LaunchConfig, PushKernelArg};

use crate::common::fails;
use crate::common::gpus::{PEER_ON_ONE_GPU, PEER_ON_THREE_GPUS, ring};

/// The variable `REPLAYS` overrides their number.
#[test]
#[ignore = "needs a GPU"]
fn gpu_a_million_replays_with_random_delays() {
    let most = std::env::var("REPLAYS").map_or(1_000_000, |text| text.parse().unwrap());
    for (setting, len, replays) in [
        (PEER_ON_ONE_GPU, 8, most),
        (PEER_ON_ONE_GPU, 20_000, most / 200),
        (PEER_ON_THREE_GPUS, 20_000, most / 200),
    ] {
        let expected = Vec::from_iter((0..len).map(|at| serial_cell(at, setting.ranks, replays)));
        setting.real().run(Config::new(), |world| replay(&world, replays, &expected));
    }
}

/// Captures the graph and launches it `replays` times. The owned cells must then be as `expected`.
fn replay(world: &Communicator, replays: usize, expected: &[u64]) {
    let len = expected.len();
    let context = CudaContext::new(world.device().unwrap().ordinal()).unwrap();
    // SAFETY: the events would only order work between streams, and there is one stream.
    unsafe { context.disable_event_tracking() };
    let module = context.load_module(include_str!("stir.ptx").into()).unwrap();
    let stream = context.new_stream().unwrap();
    let kernel = module.load_function("stir").unwrap();
    let mut field = stream.alloc_zeros::<u64>(2 * len).unwrap();
    let mut seed = stream.alloc_zeros::<u64>(1).unwrap();
    let mut halo = ring(world, len);
    let rank = world.rank();
    let enqueue_kernel = |field: &mut CudaSlice<u64>, seed: &mut CudaSlice<u64>| {
        let shape =
            LaunchConfig { grid_dim: (1, 1, 1), block_dim: (512, 1, 1), shared_mem_bytes: 0 };
        let mut launch = stream.launch_builder(&kernel);
        launch.arg(field).arg(&len).arg(&rank).arg(seed);
        // SAFETY: the arguments are the kernel's, and the field holds twice `len`.
        unsafe { launch.launch(shape) }.unwrap();
    };

    // This mode forbids the thread to allocate.
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    enqueue_kernel(&mut field, &mut seed);
    halo.enqueue_exchange(&mut field).unwrap();
    enqueue_kernel(&mut field, &mut seed);
    world.enqueue_all_reduce_in_place(&mut field.slice_mut(..len), Op::Sum).unwrap();
    world.barrier().unwrap();
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).unwrap().unwrap();
    world.barrier().unwrap();

    let mut random = fastrand::Rng::with_seed(rank as u64);
    for _ in 0..replays {
        if random.usize(..20_000) == 0 {
            thread::sleep(Duration::from_millis(random.u64(..20)));
        }
        graph.launch().unwrap();
    }
    stream.synchronize().unwrap();
    world.synchronize().unwrap();
    world.barrier().unwrap();
    assert!(stream.clone_dtoh(&field).unwrap()[..len] == *expected, "{len} cells");

    // SAFETY: cudarc's stream is in the primary context, and outlives this.
    let ours = unsafe { Stream::from_raw(&world.device().unwrap(), stream.cu_stream().cast()) };
    let outcome = world.capture(&ours, || world.enqueue_broadcast(&mut field, 0));
    fails(outcome, InvalidArgument, &["another library"]);
}

/// What every rank's owned cell `at` holds after so many `replays`.
fn serial_cell(at: usize, ranks: usize, replays: usize) -> u64 {
    let mix = |own: u64, ghost: u64, rank: usize| {
        (own ^ ghost >> 7).wrapping_mul(31).wrapping_add((rank + at) as u64)
    };
    let mut sum = 0;
    let mut owned = vec![0; ranks];
    let mut ghosts = vec![0; ranks];
    for _ in 0..replays {
        for rank in 0..ranks {
            owned[rank] = mix(sum, ghosts[rank], rank);
        }
        sum = 0;
        for rank in 0..ranks {
            ghosts[rank] = owned[(rank + 1) % ranks];
            sum = sum.wrapping_add(mix(owned[rank], ghosts[rank], rank));
        }
    }
    sum
}
