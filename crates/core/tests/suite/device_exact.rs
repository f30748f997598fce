//! Exact sums of device arrays, on a simulated GPU and on a real one.

use allcomm::ErrorKind::{self, InvalidArgument, Mismatch, PeerFailed};
use allcomm::{Communicator, Config, DeviceArray, Stream};
use allcomm_launch::Job;
use fastrand::Rng;

use crate::common::gpus::new_stream;
use crate::common::{StagedRank, assert_bits, fails, gpu_job};

fn device_arrays(world: &Communicator, first: &Stream, second: &Stream) {
    let mut random = Rng::with_seed(world.rank() as u64);
    // The lengths make no piece, part of one, exactly two, and enough to use each slot again.
    for len in [0, 1000, 1 << 18, 600_001] {
        let len = if world.rank() == 1 { len / 3 } else { len };
        let mut draw = || Vec::from_iter((0..len).map(|_| random.f64() - 0.5));
        let x = draw();
        let y = draw();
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
fn mpi_device_arrays_give_the_bits_of_host_arrays() {
    Job::new(3).test(|| {
        let StagedRank { world, sim, stream } = StagedRank::join(Config::new());
        device_arrays(&world, &stream, &sim.device().new_stream().unwrap());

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
fn mpi_gpu_arrays_give_the_bits_of_host_arrays() {
    gpu_job(3, "auto").test(|| {
        let world = allcomm::init().unwrap();
        device_arrays(&world, &new_stream(&world), &new_stream(&world));
    });
}

#[test]
fn mpi_whichever_driver_call_fails_all_ranks_hear_and_go_on() {
    Job::new(2).test(|| {
        let StagedRank { world, sim, stream } = StagedRank::join(Config::new());
        let x = DeviceArray::from_slice(&stream, &vec![2.0; 300_000]).unwrap();
        let y = DeviceArray::from_slice(&stream, &vec![3.0; 300_000]).unwrap();
        for calls in 0.. {
            if world.rank() == 1 {
                sim.fail_after(calls);
            }
            let result = world.exact_dot(&x, &y);
            let failed_here = world.rank() == 1 && !sim.defuse();
            assert!(sim.is_idle(), "a copy outlived the call");
            if let Ok(dot) = result {
                assert!(
                    !failed_here && dot == 3.6e6 && calls > 6,
                    "{dot} after {calls} driver calls"
                );
                break;
            }
            fails(
                result,
                if failed_here { ErrorKind::Device } else { PeerFailed },
                &["simulated failure"],
            );
        }
    });
}
