//! Enqueued calls on every route: they never wait for a stream, and never leave one waiting for good.

mod failures;
mod nccl;

use std::time::Duration;

use allcomm::{Communicator, Config, DeviceArray, DeviceRoute, Halo, Op, Stream};
use allcomm_sim::Sim;

use crate::common::gpus::{Gate, REAL, SIMULATED, Setting, ring};
use crate::common::still_works;

/// Every form, each reading the result of one before, on two streams. `meanwhile` comes before any wait.
fn chain(
    world: &Communicator,
    streams: &[Stream; 2],
    halo: &mut Halo<u64>,
    before: impl Fn(),
    meanwhile: impl Fn(),
) {
    let me = world.rank() as u64;
    let size = world.size();
    let len = halo.layout().len() / 2;
    let array = |stream: usize, blocks| {
        DeviceArray::from_slice(&streams[stream], &vec![me + 1; blocks * len]).unwrap()
    };
    let [mut a, mut b, mut c] = [0, 1, 1].map(|stream| array(stream, 1));
    let [mut all, mut other] = [0, 1].map(|stream| array(stream, size));
    let mut field = array(0, 2);
    // Nobody copies or allocates from here on, which the driver could queue behind a stream that is held.
    still_works(world);
    before();
    halo.enqueue_exchange(&mut field).unwrap();
    halo.enqueue_accumulate(&mut field, Op::Sum).unwrap();
    world.enqueue_all_gather(&field.view(..len).unwrap(), &mut all).unwrap();
    world.enqueue_all_to_all(&all, &mut other).unwrap();
    world.enqueue_reduce_scatter(&other, &mut a, Op::Sum).unwrap();
    world.enqueue_reduce(&a, &mut b, Op::Max, 1).unwrap();
    world.enqueue_broadcast(&mut b, 1).unwrap();
    world.enqueue_reduce_in_place(&mut c, Op::Sum, 0).unwrap();
    world.enqueue_gather(&c, &mut all, 0).unwrap();
    world.enqueue_scatter(&all, &mut a, 0).unwrap();
    world.enqueue_all_reduce_in_place(&mut a, Op::Sum).unwrap();
    world.enqueue_all_reduce(&b, &mut c, Op::Sum).unwrap();
    world.enqueue_all_gather_in_place(&mut other).unwrap();
    still_works(world);
    meanwhile();
    world.synchronize().unwrap();
    let total = (1..=size as u64).sum::<u64>();
    assert!(a.to_vec().unwrap() == vec![2 * total - 1; len]);
    assert!(c.to_vec().unwrap() == vec![2 * total * size as u64; len]);
    let owned = (1..=size as u64).flat_map(|value| vec![2 * value; len]);
    assert!(other.to_vec().unwrap().into_iter().eq(owned));
}

fn never_wait(settings: &[Setting]) {
    for setting in settings {
        setting.run(Config::new(), |world| {
            let streams = [(); 2].map(|()| world.device().unwrap().new_stream().unwrap());
            let gates = [(); 2].map(|()| Gate::new(&streams[0]));
            let mut halos = [3, 70_000].map(|len| ring(&world, len));
            for (halo, gate) in halos.iter_mut().zip(&gates) {
                chain(&world, &streams, halo, || (), || ());
                let open = || {
                    assert!(!streams[0].is_idle().unwrap());
                    gate.open();
                };
                chain(&world, &streams, halo, || gate.hold(&streams[0]), open);
            }
        });
    }
}

#[test]
fn no_form_waits_for_a_stream() {
    never_wait(SIMULATED);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_no_form_waits_for_a_stream() {
    never_wait(REAL);
}

/// A kernel that waited for a peer's would come before it.
fn share_one_stream(setting: Setting) {
    let shared = std::sync::OnceLock::new();
    setting.run(Config::new(), |world| {
        let device = world.device().unwrap();
        let size = world.size() as u64;
        let [own, default] = [device.new_stream().unwrap(), device.default_stream()];
        let shared = shared.get_or_init(|| device.new_stream().unwrap());
        for ([from, to], len) in [[&own; 2], [&default; 2], [shared; 2], [shared, &own]]
            .into_iter()
            .zip([1, 70_000, 3, 9])
        {
            let src = DeviceArray::from_slice(from, &vec![1; len]).unwrap();
            let mut dst = DeviceArray::zeros(to, len).unwrap();
            world.all_reduce(&src, &mut dst, Op::Sum).unwrap();
            world
                .enqueue_all_reduce_in_place(&mut dst, Op::Sum)
                .and_then(|()| world.synchronize())
                .unwrap();
            assert!(dst.to_vec().unwrap() == vec![size * size; len]);
        }
    });
}

#[test]
fn threads_may_share_a_stream() {
    SIMULATED[..4].iter().copied().for_each(share_one_stream);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_threads_may_share_a_stream() {
    REAL[..3].iter().copied().for_each(share_one_stream);
}

#[test]
fn whichever_driver_call_fails_no_stream_hangs_and_no_wrong_result_passes() {
    let mut failures = 0;
    for (route, calls) in [DeviceRoute::Peer, DeviceRoute::Staged]
        .into_iter()
        .flat_map(|route| (0..14).map(move |calls| (route, calls)))
    {
        let sim = Sim::sharing(calls);
        let ready = std::sync::Barrier::new(3);
        let config = Config::new()
            .open_device(sim.device())
            .device_route(route)
            .timeout(Duration::from_secs(20));
        let outcomes = allcomm::run_threads_with(3, config, |world| {
            let stream = sim.device().new_stream()?;
            let mut array = DeviceArray::from_slice(&stream, &vec![1u64; 70_000])?;
            world
                .enqueue_all_reduce_in_place(&mut array, Op::Sum)
                .and_then(|()| world.synchronize())?;
            ready.wait().is_leader().then(|| sim.fail_after(calls));
            let outcome = world
                .enqueue_all_reduce_in_place(&mut array, Op::Sum)
                .and_then(|()| world.synchronize());
            ready.wait();
            sim.defuse();
            assert!(outcome.is_err() || array.to_vec()? == vec![9; 70_000]);
            Ok(outcome.is_err())
        });
        failures += usize::from(outcomes.unwrap().contains(&true));
    }
    assert!(failures > 14, "{failures}");
}

#[test]
fn work_outlives_its_communicator() {
    for setting in SIMULATED {
        setting.run(Config::new(), |world| {
            let stream = world.device().unwrap().new_stream().unwrap();
            let gate = Gate::new(&stream);
            let size = world.size() as u64;
            let mut halo = ring(&world, 1);
            let mut array = DeviceArray::from_slice(&stream, &[1u64, 0]).unwrap();
            for is_held in [false, true] {
                is_held.then(|| gate.hold(&stream));
                world.enqueue_all_reduce_in_place(&mut array, Op::Sum).unwrap();
                halo.enqueue_exchange(&mut array).unwrap();
            }
            drop((halo, world));
            gate.open();
            assert_eq!(array.to_vec().unwrap(), [size * size; 2]);
        });
    }
}

#[test]
fn neighbours_on_the_host_and_on_a_gpu_are_a_mismatch() {
    for (setting, is_first) in SIMULATED[..4].iter().flat_map(|it| [(it, true), (it, false)]) {
        setting.run(Config::new(), |world| {
            let stream = world.device().unwrap().new_stream().unwrap();
            let mut halo = ring(&world, 1);
            let mut field = DeviceArray::zeros(&stream, 2).unwrap();
            (!is_first).then(|| halo.exchange(&mut field).unwrap());
            world.barrier().unwrap();
            let outcome = match world.rank() {
                0 => halo.exchange(&mut [0; 2]),
                _ => halo.enqueue_exchange(&mut field),
            };
            let error = outcome.and_then(|()| world.barrier()).unwrap_err().to_string();
            assert!(
                error.contains("on the GPU") && error.contains("the same exchanges"),
                "{error}"
            );
        });
    }
}
