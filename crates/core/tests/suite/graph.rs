//! Graphs: replays, what they keep alive, and ranks that replay differently.

use std::thread;
use std::time::{Duration, Instant};

use allcomm::ErrorKind::{InvalidArgument, Mismatch, Timeout, Unavailable};
use allcomm::{
    Communicator, Config, DeviceArray, DeviceRoute, Graph, Halo, Op, Pool, PoolSize, Result, Stream,
};
use allcomm_device::{Executable, Recording};

use crate::common::gpus::{REAL, SIMULATED, Setting, new_stream, ring};
use crate::common::{fails, still_works};

/// Makes two tests of a function: for the simulated settings that pass a filter, and for the real ones.
macro_rules! on_both {
    ($($name:ident, $on_gpu:ident: $test:ident where $filter:ident;)*) => {$(
        #[test]
        fn $name() {
            for setting in SIMULATED.iter().copied().filter($filter) {
                $test(setting);
            }
        }

        #[test]
        #[ignore = "needs a GPU"]
        fn $on_gpu() {
            for setting in REAL.iter().copied().filter($filter) {
                $test(setting);
            }
        }
    )*};
}

on_both! {
    replays_mix_with_plain_calls, mpi_gpu_replays_mix_with_plain_calls: replays where captures;
    scans_replay, mpi_gpu_scans_replay: scans where captures;
    halos_of_other_types_replay, mpi_gpu_halos_of_other_types_replay: other_types where captures;
    mpi_other_routes_refuse, mpi_gpu_other_routes_refuse: refusals where cannot_capture_on_one_gpu;
    drops_come_in_any_order, mpi_gpu_drops_come_in_any_order: drops where on_peer_threads_or_nccl;
    different_replays_are_named, gpu_different_replays_are_named: different_replays where on_peer_threads;
    a_rank_that_never_replays_is_named, gpu_a_rank_that_never_replays_is_named: absent_replay where on_peer_threads;
    replays_that_overlap_are_caught, gpu_replays_that_overlap_are_caught: overlap where on_peer_threads;
}

fn captures(setting: &Setting) -> bool {
    setting.captures()
}

fn cannot_capture_on_one_gpu(setting: &Setting) -> bool {
    !setting.captures() && setting.per_gpu == setting.ranks
}

fn on_peer_threads(setting: &Setting) -> bool {
    setting.route == DeviceRoute::Peer && setting.has_threads()
}

fn on_peer_threads_or_nccl(setting: &Setting) -> bool {
    on_peer_threads(setting) || setting.route == DeviceRoute::Nccl
}

fn scans(setting: Setting) {
    setting.run(Config::new(), |world| {
        let stream = new_stream(&world);
        let rank = world.rank() as u64;
        for len in LENGTHS {
            let new_ones = || DeviceArray::from_slice(&stream, &vec![1u64; len]).unwrap();
            let ones = new_ones();
            let mut counts = new_ones();
            let mut before = new_ones();
            let graph = world.capture(&stream, || {
                world.enqueue_scan(&ones, &mut counts, Op::Sum)?;
                world.enqueue_exclusive_scan(&counts, &mut before, Op::Prod)
            });
            let graph = graph.unwrap();
            graph.launch().unwrap();
            world.synchronize().unwrap();
            drop(graph);
            assert!(before.to_vec().unwrap() == vec![(1..=rank).product::<u64>(); len]);
        }
    });
}

/// Each call needs other packed memory than the last, and the graph must keep all of it.
fn other_types(setting: Setting) {
    setting.run(Config::new(), |world| {
        let stream = new_stream(&world);
        let rank = world.rank() as u32;
        let next = (world.rank() + 1) % world.size();
        let mut halo = Halo::indexed(&world, 1, &[next]).unwrap();
        let mut pairs = DeviceArray::from_slice(&stream, &[[rank, 1], [0, 0]]).unwrap();
        let mut bytes = DeviceArray::from_slice(&stream, &[rank as u8, 0]).unwrap();
        let graph = world.capture(&stream, || {
            halo.enqueue_exchange(&mut pairs)?;
            halo.enqueue_accumulate(&mut pairs, Op::Sum)?;
            halo.enqueue_exchange_mixed((&mut bytes, &mut pairs))
        });
        let graph = graph.unwrap();
        for _ in 0..2 {
            graph.launch().unwrap();
        }
        world.synchronize().unwrap();
        assert_eq!(pairs.to_vec().unwrap(), [[4 * rank, 4], [4 * next as u32, 4]]);
        assert_eq!(bytes.to_vec().unwrap(), [rank as u8, next as u8]);
    });
}

/// A graph whose launches the communicator knows nothing of, as with one that the program captures itself.
fn own_graph(stream: &Stream, body: impl FnOnce() -> Result<()>) -> Executable {
    let recording = Recording::begin(stream, None).unwrap();
    body().and_then(|()| recording.finish()).unwrap()
}

/// One length is short enough for a single kernel, and the other is not.
const LENGTHS: [usize; 2] = [5, 70_000];

/// A captured graph, and what its calls work on.
struct Captured {
    graph: Graph,
    halo: Halo<u64>,
    field: DeviceArray<u64>,
}

fn replays(setting: Setting) {
    setting.run(Config::new(), |world| {
        let stream = new_stream(&world);
        let other = new_stream(&world);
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
            Captured { graph: graph.unwrap(), halo, field }
        });
        let mut plain = DeviceArray::from_slice(&other, &[1u64; 3]).unwrap();
        for round in 1..=3 {
            for Captured { graph, halo, field } in &mut graphs {
                let len = halo.layout().len();
                let mut started = DeviceArray::from_slice(&stream, &vec![5; len]).unwrap();
                let exchange = halo.start_accumulate(&started, Op::Sum).unwrap();
                graph.launch().unwrap();
                exchange.finish(&mut started).unwrap();
                assert_eq!(started.to_vec().unwrap()[0], 10);
                world.enqueue_all_reduce_in_place(&mut plain, Op::Sum).unwrap();
                halo.exchange(field).unwrap();
                assert!(field.to_vec().unwrap() == vec![(2 * size).pow(round); len]);
            }
        }
        assert_eq!(plain.to_vec().unwrap(), [size.pow(6); 3]);
        let error = fails(
            graphs[usize::from(world.rank() == 1)].graph.launch(),
            Mismatch,
            &["the same graph"],
        );
        assert_eq!(error.ranks(), [1]);
        still_works(&world);
    });
}

#[test]
fn more_threads_than_any_gpu_has_queues_are_refused() {
    Setting::threads(DeviceRoute::Peer, 33).run(Config::new(), |world| {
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
            zeros = Some(DeviceArray::<u8>::zeros(&stream, 1)?);
            Ok(())
        });
        let mut zeros = zeros.unwrap();
        zeros.copy_from_slice(&[7]).unwrap();
        graph.launch().unwrap();
        world.all_reduce_in_place(&mut array, Op::Sum).unwrap();
        halo.exchange(&mut array).unwrap();
        assert_eq!(zeros.to_vec().unwrap(), [0]);
        assert_eq!(array.to_vec().unwrap(), [world.size() as u64; 2]);
    });
}

/// What a program may drop before or after the others.
#[derive(Clone, Copy, Debug)]
enum Dropped {
    Source,
    Graph,
    Group,
}

fn drops(setting: Setting) {
    use Dropped::{Graph, Group, Source};
    let orders = [
        [Source, Graph, Group],
        [Group, Graph, Source],
        [Graph, Source, Group],
        [Source, Group, Graph],
        [Graph, Group, Source],
        [Group, Source, Graph],
    ];
    let orders = if setting.has_threads() { &orders[..] } else { &orders[..2] };
    setting.run(Config::new(), |world| {
        let stream = new_stream(&world);
        let pool = Pool::new(stream.device(), PoolSize::new()).unwrap();
        for (index, order) in orders.iter().enumerate() {
            let group = world.duplicate().unwrap();
            let len = LENGTHS[index % 2];
            let mut src = DeviceArray::zeros_in(&stream, 2 * len, &pool).unwrap();
            let mut dst = DeviceArray::zeros_in(&stream, 2 * len, &pool).unwrap();
            src.copy_from_slice(&vec![1u64; 2 * len]).unwrap();
            let mut halo = ring(&group, len);
            let graph = own_graph(&stream, || {
                halo.enqueue_exchange(&mut src)?;
                group.enqueue_all_reduce(&src, &mut dst, Op::Sum)
            });
            let mut graph = Some(graph);
            let mut src = Some(src);
            let mut group = Some((group, halo));
            let mut others = Vec::new();
            for victim in order {
                // Freeing memory would stall a rank's launch while another's graph waits for it.
                thread::sleep(Duration::from_millis(30));
                world.barrier().unwrap();
                if let Some(graph) = &graph {
                    graph.launch().unwrap();
                }
                world.barrier().unwrap();
                match victim {
                    Source => drop(src.take()),
                    Graph => drop(graph.take()),
                    Group => drop(group.take()),
                }
                // This array would get the source's memory, if the graph didn't keep that.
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
    fails(outcome, Timeout, &["rank 2"]);
}

/// The first graph can't end, since no other rank launches it.
fn overlap(setting: Setting) {
    let gone = std::sync::Barrier::new(setting.ranks);
    setting.run(Config::new().will_synchronize(true), |world| {
        let streams = [(); 2].map(|()| new_stream(&world));
        let (graphs, _array) = twins(&world, streams.each_ref(), LENGTHS[0]);
        if world.rank() == 0 {
            for graph in &graphs {
                graph.launch().unwrap();
            }
            for stream in &streams {
                fails(stream.synchronize(), InvalidArgument, &["two calls at once"]);
            }
        }
        let outcome = world.synchronize();
        gone.wait();
        if world.rank() == 0 {
            fails(outcome, InvalidArgument, &["two calls at once"]);
        }
    });
}

#[test]
fn a_copy_during_a_capture_is_refused_to_the_program_and_held_for_our_threads() {
    let stream = allcomm_sim::Sim::new(1).device().new_stream().unwrap();
    let array = DeviceArray::from_slice(&stream, &[5u8]).unwrap();
    let recording = Recording::begin(&stream, None).unwrap();
    assert!(array.to_vec().unwrap_err().to_string().contains("being captured"));
    thread::scope(|scope| {
        let copy = scope.spawn(|| {
            allcomm_device::mark_background_thread();
            array.to_vec()
        });
        thread::sleep(Duration::from_millis(100));
        assert!(!copy.is_finished());
        recording.finish().unwrap();
        assert_eq!(copy.join().unwrap().unwrap(), [5]);
    });
}
