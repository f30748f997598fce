//! Graphs: replays, what they keep alive, and ranks that replay differently.

use std::thread;
use std::time::{Duration, Instant};

use allcomm::ErrorKind::{InvalidArgument, Mismatch, Timeout, Unavailable};
use allcomm::{Communicator, Config, DeviceArray, DeviceRoute, Op, Pool, PoolSize, Result, Stream};
use allcomm_device::{Executable, Recording};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, LaunchConfig, PushKernelArg};

use crate::common::gpus::{REAL, SIMULATED, Setting, ring};
use crate::common::{fails, still_works};

/// Each test runs on a simulated GPU, and on a real one.
macro_rules! on_both {
    ($($name:ident, $on_gpu:ident: $test:ident where $filter:expr;)*) => {$(
        #[test]
        fn $name() {
            SIMULATED.iter().copied().filter($filter).for_each($test);
        }

        #[test]
        #[ignore = "needs a GPU"]
        fn $on_gpu() {
            REAL.iter().copied().filter($filter).for_each($test);
        }
    )*};
}

on_both! {
    replays_mix_with_plain_calls, gpu_replays_mix_with_plain_calls: replays where |it| it.captures();
    scans_replay, gpu_scans_replay: scans where |it| it.captures();
    other_routes_refuse, gpu_other_routes_refuse: refusals where |it| !it.captures() && it.per_gpu == it.ranks;
    drops_come_in_any_order, gpu_drops_come_in_any_order: drops where |it| it.captures() && (it.are_threads || it.route == DeviceRoute::Nccl);
    different_replays_are_named, gpu_different_replays_are_named: different_replays where on_peer_threads;
    a_rank_that_never_replays_is_named, gpu_a_rank_that_never_replays_is_named: absent_replay where on_peer_threads;
    replays_that_overlap_are_caught, gpu_replays_that_overlap_are_caught: overlap where on_peer_threads;
}

fn scans(setting: Setting) {
    setting.run(Config::new(), |world| {
        let stream = new_stream(&world);
        let rank = world.rank() as u64;
        for len in LENGTHS {
            let [ones, mut counts, mut before] =
                [(); 3].map(|()| DeviceArray::from_slice(&stream, &vec![1u64; len]).unwrap());
            let graph = world.capture(&stream, || {
                world.enqueue_scan(&ones, &mut counts, Op::Sum)?;
                world.enqueue_exclusive_scan(&counts, &mut before, Op::Prod)
            });
            graph.unwrap().launch().and_then(|()| world.synchronize()).unwrap();
            assert!(before.to_vec().unwrap() == vec![(1..=rank).product::<u64>(); len]);
        }
    });
}

fn on_peer_threads(setting: &Setting) -> bool {
    setting.route == DeviceRoute::Peer && setting.are_threads
}

fn new_stream(world: &Communicator) -> Stream {
    world.device().unwrap().new_stream().unwrap()
}

/// A graph whose launches the communicator knows nothing of, as with one that the program captures itself.
fn own_graph(stream: &Stream, body: impl FnOnce() -> Result<()>) -> Executable {
    let recording = Recording::begin(stream, None).unwrap();
    body().and_then(|()| recording.finish()).unwrap()
}

/// Short enough for one kernel, and too long.
const LENGTHS: [usize; 2] = [5, 70_000];

fn replays(setting: Setting) {
    setting.run(Config::new(), |world| {
        let [stream, other] = [(); 2].map(|()| new_stream(&world));
        let size = world.size() as u64;
        let group = world.duplicate().unwrap();
        let mut graphs = LENGTHS.map(|len| {
            let mut halo = ring(&world, len);
            let mut field = DeviceArray::from_slice(&stream, &vec![1u64; 2 * len]).unwrap();
            let graph = world.capture(&stream, || {
                fails(
                    world.all_reduce_in_place(&mut field, Op::Sum),
                    InvalidArgument,
                    &["enqueue_"],
                );
                fails(
                    group.enqueue_broadcast(&mut field, 0),
                    InvalidArgument,
                    &["another communicator"],
                );
                assert!(field.to_vec().is_err());
                halo.enqueue_exchange(&mut field)?;
                halo.enqueue_accumulate(&mut field, Op::Sum)?;
                world.enqueue_all_reduce_in_place(&mut field, Op::BitOr)?;
                world.enqueue_all_reduce_in_place(&mut field, Op::Sum)
            });
            (graph.unwrap(), halo, field, len)
        });
        let mut plain = DeviceArray::from_slice(&other, &[1u64; 3]).unwrap();
        for round in 1..=3 {
            for (graph, halo, field, len) in &mut graphs {
                let mut started = DeviceArray::from_slice(&stream, &vec![5; 2 * *len]).unwrap();
                let exchange = halo.start_accumulate(&started, Op::Sum).unwrap();
                graph.launch().and_then(|()| exchange.finish(&mut started)).unwrap();
                assert_eq!(started.to_vec().unwrap()[0], 10);
                world.enqueue_all_reduce_in_place(&mut plain, Op::Sum).unwrap();
                halo.exchange(field).unwrap();
                assert!(field.to_vec().unwrap() == vec![(2 * size).pow(round); 2 * *len]);
            }
        }
        assert_eq!(plain.to_vec().unwrap(), [size.pow(6); 3]);
        let error =
            fails(graphs[usize::from(world.rank() == 1)].0.launch(), Mismatch, &["the same graph"]);
        assert_eq!(error.ranks(), [1]);
        still_works(&world);
    });
}

#[test]
fn more_threads_than_any_gpu_has_queues_are_refused() {
    Setting { ranks: 33, per_gpu: 33, ..SIMULATED[0] }.run(Config::new(), |world| {
        let outcome = world.capture(&new_stream(&world), || -> Result<()> { unreachable!() });
        fails(outcome, Unavailable, &["33 ranks", "CUDA_DEVICE_MAX_CONNECTIONS"]);
    });
}

fn refusals(setting: Setting) {
    setting.run(Config::new(), |world| {
        let stream = new_stream(&world);
        let mut halo = ring(&world, 1);
        fails(
            world.capture(&stream, || -> Result<()> { unreachable!() }),
            Unavailable,
            &["peer and nccl"],
        );
        let mut array = DeviceArray::from_slice(&stream, &[1u64; 2]).unwrap();
        let mut zeros = None;
        let graph = own_graph(&stream, || {
            fails(
                world.enqueue_all_reduce_in_place(&mut array, Op::Sum),
                Unavailable,
                &["peer and nccl"],
            );
            fails(halo.enqueue_exchange(&mut array), Unavailable, &["peer and nccl"]);
            DeviceArray::<u8>::zeros(&stream, 1).map(|array| zeros = Some(array))
        });
        let mut zeros = zeros.unwrap();
        zeros.copy_from_slice(&[7]).and_then(|()| graph.launch()).unwrap();
        world
            .all_reduce_in_place(&mut array, Op::Sum)
            .and_then(|()| halo.exchange(&mut array))
            .unwrap();
        assert_eq!(
            (zeros.to_vec().unwrap(), array.to_vec().unwrap()),
            (vec![0], vec![world.size() as u64; 2])
        );
    });
}

fn drops(setting: Setting) {
    setting.run(Config::new(), |world| {
        let stream = new_stream(&world);
        let pool = Pool::new(stream.device(), PoolSize::new()).unwrap();
        let orders = [[0, 1, 2], [2, 1, 0], [1, 0, 2], [0, 2, 1], [1, 2, 0], [2, 0, 1]];
        for (index, order) in
            orders.into_iter().take(if setting.are_threads { 6 } else { 2 }).enumerate()
        {
            let group = world.duplicate().unwrap();
            let len = LENGTHS[index % 2];
            let [mut src, mut dst] =
                [(); 2].map(|()| DeviceArray::zeros_in(&stream, 2 * len, &pool).unwrap());
            src.copy_from_slice(&vec![1u64; 2 * len]).unwrap();
            let mut halo = ring(&group, len);
            let graph = own_graph(&stream, || {
                halo.enqueue_exchange(&mut src)
                    .and_then(|()| group.enqueue_all_reduce(&src, &mut dst, Op::Sum))
            });
            let mut graph = Some(graph);
            let mut src = Some(src);
            let mut group = Some((group, halo));
            let mut others = Vec::new();
            for victim in order {
                // Freeing memory would stall a rank's launch while another's graph waits for it.
                thread::sleep(Duration::from_millis(30));
                world.barrier().unwrap();
                graph.iter().for_each(|graph| graph.launch().unwrap());
                world.barrier().unwrap();
                match victim {
                    0 => drop(src.take()),
                    1 => drop(graph.take()),
                    _ => drop(group.take()),
                }
                // It would get the source's memory, if the graph didn't keep that.
                others.push(DeviceArray::<u64>::zeros_in(&stream, 2 * len, &pool).unwrap());
                assert!(dst.to_vec().unwrap() == vec![world.size() as u64; 2 * len], "{order:?}");
            }
        }
        let start = Instant::now();
        while pool.stats().bytes.current > 0 {
            assert!(
                start.elapsed() < Duration::from_secs(20),
                "the graphs never gave their arrays back"
            );
            thread::sleep(Duration::from_millis(1));
        }
    });
}

/// Two graphs of the same calls on the same array, and that array.
fn twins(
    world: &Communicator,
    streams: [&Stream; 2],
    len: usize,
) -> ([Executable; 2], DeviceArray<u64>) {
    let mut array = DeviceArray::from_slice(streams[0], &vec![1; len]).unwrap();
    let graphs = streams.map(|stream| {
        array.set_stream(stream).unwrap();
        own_graph(stream, || {
            (0..3).try_for_each(|_| world.enqueue_all_reduce_in_place(&mut array, Op::Sum))
        })
    });
    world.barrier().unwrap();
    (graphs, array)
}

fn different_replays(setting: Setting) {
    for len in LENGTHS {
        setting.run(Config::new().will_synchronize(true), |world| {
            let stream = new_stream(&world);
            let (graphs, mut array) = twins(&world, [&stream; 2], len);
            graphs[usize::from(world.rank() == 1)].launch().unwrap();
            fails(array.to_vec(), Mismatch, &["enqueued work has failed"]);
            let error = world.synchronize().unwrap_err();
            assert!(error.ranks() == [1], "{error:?}");
            fails::<()>(Err(error), Mismatch, &["must replay the same graphs"]);
            array.set_stream(&new_stream(&world)).unwrap();
            assert!(array.to_vec().unwrap() == vec![1; len]);
        });
    }
}

fn absent_replay(setting: Setting) {
    let gone = std::sync::Barrier::new(setting.ranks);
    let config = Config::new().timeout(Duration::from_secs(1)).will_synchronize(true);
    let outcome = setting.on_threads(config, |world| {
        let stream = new_stream(&world);
        let (graphs, mut array) = twins(&world, [&stream; 2], LENGTHS[1]);
        if world.rank() != 2 {
            graphs[0].launch().unwrap();
            fails(array.to_vec(), Timeout, &["enqueued work has failed"]);
        }
        let outcome = world.synchronize();
        gone.wait();
        if world.rank() != 2 {
            assert_eq!(
                fails(outcome, Timeout, &["all_reduce of 70000 x u64", "waiting for rank 2"])
                    .ranks(),
                [2]
            );
            array.set_stream(&new_stream(&world)).unwrap();
            assert!(array.to_vec().unwrap() == vec![1; LENGTHS[1]]);
        }
    });
    outcome.map(|outcome| fails(outcome, Timeout, &["rank 2"]));
}

/// The first graph can't end, since no other rank launches it.
fn overlap(setting: Setting) {
    let gone = std::sync::Barrier::new(setting.ranks);
    setting.run(Config::new().will_synchronize(true), |world| {
        let streams = [(); 2].map(|()| new_stream(&world));
        let (graphs, _array) = twins(&world, streams.each_ref(), LENGTHS[0]);
        if world.rank() == 0 {
            graphs.iter().for_each(|graph| graph.launch().unwrap());
            for stream in &streams {
                fails(stream.synchronize(), InvalidArgument, &["two calls at once"]);
            }
        }
        let outcome = world.synchronize();
        gone.wait();
        (world.rank() == 0).then(|| fails(outcome, InvalidArgument, &["two calls at once"]));
    });
}

/// The program's own capture, in a mode that forbids its thread to allocate, with its own arrays. `REPLAYS` overrides their number.
#[test]
#[ignore = "needs a GPU"]
fn gpu_a_million_replays_with_random_delays() {
    let most = std::env::var("REPLAYS").map_or(1_000_000, |text| text.parse().unwrap());
    for (setting, len, replays) in
        [(REAL[0], 8, most), (REAL[0], 20_000, most / 200), (REAL[1], 20_000, most / 200)]
    {
        let expected = stirred(setting.ranks, len, replays);
        setting.run(Config::new(), |world| {
            let context = CudaContext::new(world.device().unwrap().ordinal()).unwrap();
            // SAFETY: there is one stream.
            unsafe { context.disable_event_tracking() };
            let module = context.load_module(include_str!("stir.ptx").into()).unwrap();
            let stream = context.new_stream().unwrap();
            let stir = module.load_function("stir").unwrap();
            let [mut field, mut seed] =
                [2 * len, 1].map(|len| stream.alloc_zeros::<u64>(len).unwrap());
            let mut halo = ring(&world, len);
            let rank = world.rank();
            let enqueue_stir = |field: &mut CudaSlice<u64>, seed: &mut CudaSlice<u64>| {
                let shape = LaunchConfig {
                    grid_dim: (1, 1, 1),
                    block_dim: (512, 1, 1),
                    shared_mem_bytes: 0,
                };
                // SAFETY: the arguments are the kernel's, and the field holds twice `len`.
                unsafe {
                    stream
                        .launch_builder(&stir)
                        .arg(field)
                        .arg(&len)
                        .arg(&rank)
                        .arg(seed)
                        .launch(shape)
                }
                .unwrap();
            };
            stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
            enqueue_stir(&mut field, &mut seed);
            halo.enqueue_exchange(&mut field).unwrap();
            enqueue_stir(&mut field, &mut seed);
            world.enqueue_all_reduce_in_place(&mut field.slice_mut(..len), Op::Sum).unwrap();
            world.barrier().unwrap();
            let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
            let graph = stream.end_capture(flags).unwrap().unwrap();
            world.barrier().unwrap();
            let mut random = fastrand::Rng::with_seed(rank as u64);
            for _ in 0..replays {
                (random.usize(..20_000) == 0)
                    .then(|| thread::sleep(Duration::from_millis(random.u64(..20))));
                graph.launch().unwrap();
            }
            stream.synchronize().unwrap();
            world.synchronize().and_then(|()| world.barrier()).unwrap();
            assert!(stream.clone_dtoh(&field).unwrap()[..len] == expected, "{len} cells");

            // SAFETY: cudarc's stream is in the primary context, and outlives this.
            let ours =
                unsafe { Stream::from_raw(&world.device().unwrap(), stream.cu_stream().cast()) };
            fails(
                world.capture(&ours, || world.enqueue_broadcast(&mut field, 0)),
                InvalidArgument,
                &["another library"],
            );
        });
    }
}

/// The owned cells after so many `replays`, each of which depends on all before it.
fn stirred(ranks: usize, len: usize, replays: usize) -> Vec<u64> {
    let stir = |own: u64, ghost: u64, rank: usize, at: usize| {
        (own ^ ghost >> 7).wrapping_mul(31).wrapping_add((rank + at) as u64)
    };
    let cell = |at| {
        let mut sum = 0;
        let mut ghosts = vec![0; ranks];
        for _ in 0..replays {
            let owned = |rank| stir(sum, ghosts[rank], rank, at);
            let (owned, mut total): ([u64; 4], u64) =
                (std::array::from_fn(|rank| owned(rank % ranks)), 0);
            for rank in 0..ranks {
                ghosts[rank] = owned[(rank + 1) % ranks];
                total = total.wrapping_add(stir(owned[rank], ghosts[rank], rank, at));
            }
            sum = total;
        }
        sum
    };
    (0..len).map(cell).collect()
}

#[test]
fn a_copy_during_a_capture_is_refused_to_the_program_and_held_for_our_threads() {
    let stream = allcomm_sim::Sim::new(1).device().new_stream().unwrap();
    let array = DeviceArray::from_slice(&stream, &[5u8]).unwrap();
    let recording = Recording::begin(&stream, None).unwrap();
    assert!(array.to_vec().unwrap_err().to_string().contains("being captured"));
    thread::scope(|scope| {
        let ours = thread::Builder::new().name("allcomm-test".into());
        let copy = ours.spawn_scoped(scope, || array.to_vec()).unwrap();
        thread::sleep(Duration::from_millis(100));
        assert!(!copy.is_finished());
        recording.finish().unwrap();
        assert_eq!(copy.join().unwrap().unwrap(), [5]);
    });
}
