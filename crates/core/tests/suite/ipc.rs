//! The `ipc` route's mappings and failures, on a simulated GPU. `allcomm check` has its results.

use allcomm::ErrorKind::{Device, InvalidArgument, PeerFailed, Unavailable};
use allcomm::{
    Communicator, Config, DeviceArray, DeviceRoute, HostRoute, Op, Parts, Pool, PoolSize, Region,
    Route,
};
use allcomm_launch::Job;
use allcomm_sim::Sim;

use crate::common::fails;
use crate::common::gpus::new_stream;

#[test]
fn mpi_memory_that_is_given_up_is_unmapped_and_then_freed() {
    Job::new(3).test(|| {
        let sim = Sim::sharing(1);
        let world = allcomm::init_with(Config::new().open_device(sim.device())).unwrap();
        let stream = sim.device().new_stream().unwrap();
        let mut most = None;
        for round in 0..50u32 {
            let pool = Pool::new(stream.device(), PoolSize::new()).unwrap();
            let mut array = DeviceArray::zeros_in(&stream, 100, &pool).unwrap();
            array.copy_from_slice(&[round; 100]).unwrap();
            world.all_reduce_in_place(&mut array, Op::Sum).unwrap();
            assert_eq!(array.to_vec().unwrap(), [3 * round; 100]);
            // It counts mappings too.
            assert_eq!(sim.bytes_in_use(), *most.get_or_insert(sim.bytes_in_use()));
        }
        assert_eq!(world.stats().last_route(), Some(Route::Ipc));

        let region = Region::create("both", stream.device(), 16).unwrap();
        let src = region.view::<u32>(&stream, 0, 2).unwrap();
        let mut dst = region.view::<u32>(&stream, 4, 2).unwrap();
        fails(world.all_reduce(&src, &mut dst, Op::Sum), InvalidArgument, &["overlap"]);
    });
}

#[test]
fn mpi_it_is_taken_only_where_it_works() {
    Job::new(3).test(|| {
        let me = allcomm::init().unwrap().rank();
        let table = [
            (if me == 2 { Sim::new(0) } else { Sim::sharing(0) }, "has no IPC"),
            (Sim::numbered(0, me as u8 / 2), "use 2 GPU"),
        ];
        for (sim, why) in table {
            let config = Config::new().open_device(sim.device());
            let info = allcomm::init_with(config.clone()).unwrap().info().unwrap();
            assert_eq!(info.device_route().unwrap(), Route::Staged);
            assert!(info.to_string().contains(why), "{info}");
            fails(allcomm::init_with(config.device_route(DeviceRoute::Ipc)), Unavailable, &[why]);
        }
    });
}

#[test]
fn mpi_a_driver_that_fails_at_any_point_gives_an_error_or_the_right_result() {
    Job::new(2).test(|| {
        let mut failures = 0;
        for (culprit, calls) in (0..2).flat_map(|rank| (0..16).map(move |calls| (rank, calls))) {
            let sim = Sim::sharing(calls);
            let config = Config::new().open_device(sim.device()).device_route(DeviceRoute::Ipc);
            let world = allcomm::init_with(config.chunk_size(256)).unwrap();
            let stream = sim.device().new_stream().unwrap();
            let src = DeviceArray::from_slice(&stream, &[1u8; 1000]).unwrap();
            let mut dst = DeviceArray::unpooled(&stream, 1000).unwrap();
            if world.rank() == culprit {
                sim.fail_after(calls);
            }
            let outcome = world.all_reduce(&src, &mut dst, Op::Sum);
            sim.defuse();
            assert!(sim.is_idle());
            match outcome {
                Ok(()) => assert_eq!(dst.to_vec().unwrap(), [2; 1000]),
                error => {
                    fails(
                        error,
                        if world.rank() == culprit { Device } else { PeerFailed },
                        &["simulated"],
                    );
                    failures += 1;
                }
            }
        }
        assert!(failures > 16, "{failures}");
    });
}

#[test]
fn mpi_a_context_on_another_gpu_draws_a_warning() {
    let body = || {
        let sim = Sim::numbered(0, 1);
        sim.pretend_context_on(0);
        allcomm::init_with(Config::new().open_device(sim.device())).unwrap().device().unwrap();
    };
    Job::new(1).test_outcome(body, |outcome| {
        outcome.assert_success();
        outcome.assert_mentions("uses GPU 1, but this process already has a context on GPU 0");
    });
}

#[test]
fn mpi_arrays_that_cannot_be_mapped_go_through_the_host_or_a_scratch_by_length() {
    Job::new(3).test(|| {
        let sim = Sim::sharing(1);
        let world = allcomm::init_with(Config::new().open_device(sim.device())).unwrap();
        let stream = sim.device().new_stream().unwrap();
        let me = world.rank() as u64;
        let unpinned = world.duplicate().unwrap();
        let mut pooled = DeviceArray::<u64>::zeros(&stream, 1).unwrap();
        unpinned.all_reduce_in_place(&mut pooled, Op::Sum).unwrap();
        let sum = |world: &Communicator, len: u64, route: Route| {
            let values = Vec::from_iter((0..len).map(|at| at + me));
            let mut array = match me {
                1 => DeviceArray::unpooled(&stream, values.len()).unwrap(),
                _ => DeviceArray::zeros(&stream, values.len()).unwrap(),
            };
            array.copy_from_slice(&values).unwrap();
            world.all_reduce_in_place(&mut array, Op::Sum).unwrap();
            assert!(array.to_vec().unwrap().into_iter().eq((0..len).map(|at| 3 * at + 3)));
            assert_eq!(world.stats().last_route(), Some(route));
        };
        sum(&world, 9, Route::Staged);
        sum(&world, 1 << 18, Route::Ipc);
        sum(&world, 3 << 20, Route::Ipc);
        sum(&world, 9, Route::Staged);
        // A rank that can't pin memory leaves all with the scratch.
        sim.refuse_to_pin(me == 2);
        sum(&unpinned, 9, Route::Ipc);
        sum(&unpinned, 9, Route::Ipc);
    });
}

/// The parts of a reduce-scatter among three ranks.
const PARTS: [usize; 3] = [70, 0, 3];

/// Makes a varying reduce-scatter, and compares it with the host's.
fn scatters_sums_as_the_host(world: &Communicator) {
    let stream = new_stream(world);
    let parts = Parts::packed(&PARTS);
    let len = PARTS.iter().sum();
    let values =
        Vec::from_iter((0..len).map(|at: usize| ((world.rank() * len + at) as f64).sqrt()));
    let mut expected = vec![0.0; PARTS[world.rank()]];
    world.reduce_scatter_varying(&values, parts, &mut expected, Op::Sum).unwrap();
    let src = DeviceArray::from_slice(&stream, &values).unwrap();
    let mut dst = DeviceArray::zeros(&stream, expected.len()).unwrap();
    world.reduce_scatter_varying(&src, parts, &mut dst, Op::Sum).unwrap();
    assert_eq!(dst.to_vec().unwrap(), expected);
}

#[test]
fn mpi_short_calls_launch_few_kernels_and_only_on_the_leader() {
    Job::new(3).test(|| {
        let sim = Sim::sharing(1);
        let config = Config::new().open_device(sim.device());
        let world = allcomm::init_with(config.clone().device_route(DeviceRoute::Ipc)).unwrap();
        let me = world.rank();
        let expect_launches = |on_leader: u64, call: &mut dyn FnMut()| {
            let before = sim.compute_work();
            call();
            assert_eq!(sim.compute_work() - before, if me == 0 { on_leader } else { 0 });
        };
        let stream = new_stream(&world);
        let src = DeviceArray::from_slice(&stream, &[0, 1, 2].map(|to| 10 * me + to)).unwrap();
        let mut dst = DeviceArray::zeros(&stream, 3).unwrap();
        expect_launches(1, &mut || world.all_to_all(&src, &mut dst).unwrap());
        assert_eq!(dst.to_vec().unwrap(), [me, 10 + me, 20 + me]);
        expect_launches(2, &mut || scatters_sums_as_the_host(&world));

        for route in [HostRoute::Shm, HostRoute::Mpi] {
            let config = config.clone().device_route(DeviceRoute::Staged).host_route(route);
            let world = allcomm::init_with(config.chunk_size(512)).unwrap();
            expect_launches(0, &mut || scatters_sums_as_the_host(&world));
        }
    });
}
