//! Exact sums of device arrays, on a simulated GPU and on a real one.

use allcomm::ErrorKind::{self, InvalidArgument, Mismatch, PeerFailed};
use allcomm::{Communicator, Config, DeviceArray, Stream};
use allcomm_launch::Job;
use fastrand::Rng;

use crate::common::{fails, gpu_job, simulated};

#[track_caller]
fn assert_bits(result: allcomm::Result<f64>, expected: f64) {
    let result = result.unwrap();
    assert!(result.to_bits() == expected.to_bits(), "{result:e}, not {expected:e}");
}

fn device_arrays(world: &Communicator, [first, second]: [&Stream; 2]) {
    let mut random = Rng::with_seed(world.rank() as u64);
    // No piece, part of one, exactly two, and enough to use each slot again.
    for len in [0, 1000, 1 << 18, 600_001] {
        let len = if world.rank() == 1 { len / 3 } else { len };
        let [x, y] = [(); 2].map(|()| (0..len).map(|_| random.f64() - 0.5).collect::<Vec<_>>());
        let on_device = |stream, values| DeviceArray::from_slice(stream, values).unwrap();
        let device_x = on_device(first, &x);
        let device_y = on_device(second, &y);
        assert_bits(world.exact_sum(&device_x), world.exact_sum(&x).unwrap());
        assert_bits(world.exact_dot(&device_x, &device_y), world.exact_dot(&x, &y).unwrap());
        assert_bits(world.exact_dot(&device_x, &device_x), world.exact_dot(&x, &x).unwrap());
        // On the simulated GPU these are poison until their stream gets to the zeroing.
        let zeros = DeviceArray::<f64>::zeros(second, x.len()).unwrap();
        assert_bits(world.exact_dot(&device_x, &zeros), 0.0);
    }
}

#[test]
fn device_arrays_give_the_bits_of_host_arrays() {
    Job::new(3).test(|| {
        let (world, sim, stream) = simulated(Config::new());
        device_arrays(&world, [&stream, &sim.device().new_stream().unwrap()]);

        let array = DeviceArray::from_slice(&stream, &[1.0]).unwrap();
        let before = sim.allocations();
        assert_bits(world.exact_sum(&array), 3.0);
        assert_eq!(sim.allocations(), before);
        fails(world.exact_dot(&array, &[1.0]), InvalidArgument, &["GPU 0 and y on the host"]);
        let result =
            if world.rank() == 1 { world.exact_sum(&array) } else { world.exact_sum(&[1.0]) };
        fails(result, Mismatch, &["rank 1 passed arrays on the device"]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_arrays_give_the_bits_of_host_arrays() {
    gpu_job(3, "auto").test(|| {
        let world = allcomm::init().unwrap();
        let [first, second] = [(); 2].map(|()| world.device().unwrap().new_stream().unwrap());
        device_arrays(&world, [&first, &second]);
    });
}

#[test]
fn whichever_driver_call_fails_all_ranks_hear_and_go_on() {
    Job::new(2).test(|| {
        let (world, sim, stream) = simulated(Config::new());
        let [x, y] =
            [2.0, 3.0].map(|v| DeviceArray::from_slice(&stream, &vec![v; 300_000]).unwrap());
        for calls in 0.. {
            if world.rank() == 1 {
                sim.fail_after(calls);
            }
            let result = world.exact_dot(&x, &y);
            let blew = world.rank() == 1 && !sim.defuse();
            assert!(sim.is_idle(), "a copy outlived the call");
            if let Ok(dot) = result {
                assert!(!blew && dot == 3.6e6 && calls > 6, "{dot} after {calls} driver calls");
                break;
            }
            fails(
                result,
                if blew { ErrorKind::Device } else { PeerFailed },
                &["simulated failure"],
            );
        }
    });
}
