//! Bad arguments: an error on every rank, buffers untouched, and a communicator that still works.

mod common;

use allcomm::ErrorKind::{InvalidArgument, PeerFailed, Unavailable};
use allcomm::{Complex64, Config, Device, DeviceArray, DeviceRoute, Op};
use allcomm_launch::Job;
use allcomm_sim::Sim;
use common::{fails, host_worlds, simulated, still_works};

#[test]
fn on_all_ranks() {
    Job::new(3).test(|| {
        for world in host_worlds() {
            let (src, mut dst) = ([1.0; 6], [7.0; 5]);
            let refused = |result, words| fails(result, InvalidArgument, words);
            refused(world.all_reduce(&src, &mut dst, Op::Sum), &["6 x f64", "equally long"]);
            refused(world.all_gather(&src, &mut dst), &["3 times as long"]);
            refused(world.all_gather_in_place(&mut dst), &["3 equal parts"]);
            refused(world.reduce_scatter(&src, &mut dst, Op::Sum), &["3 times as long"]);
            refused(world.broadcast(&mut dst, 3), &["root 3 is not one of the 3 ranks"]);
            refused(world.broadcast(&mut dst, 1 << 32), &["root 4294967296"]);
            refused(world.all_reduce_in_place(&mut dst, Op::BitOr), &["not defined for f64"]);
            refused(world.all_reduce_scalar(1, Op::Avg).map(drop), &["avg is not defined for i32"]);
            refused(world.all_reduce_scalar(Complex64::ONE, Op::Min).map(drop), &["complex64"]);
            assert_eq!(dst, [7.0; 5]);
            still_works(&world);
        }
    });
}

#[test]
fn on_one_rank() {
    Job::new(3).test(|| {
        for world in host_worlds() {
            for len in [1, 100, 1_000_000] {
                let (src, mut dst) = (vec![1u32; len], vec![7; len + world.rank() % 2]);
                let result = world.all_reduce(&src, &mut dst, Op::Sum);
                if world.rank() == 1 {
                    fails(result, InvalidArgument, &["equally long"]);
                } else {
                    let error = fails(result, PeerFailed, &["rank 1 failed", "equally long"]);
                    assert_eq!(error.ranks(), [1]);
                }
                assert!(dst.iter().all(|&value| value == 7));
                still_works(&world);
            }
        }
    });
}

#[test]
fn arrays_in_the_wrong_place() {
    Job::new(2).test(|| {
        let (world, _, stream) = simulated(Config::new());
        let mut ours = DeviceArray::from_slice(&stream, &[7, 7]).unwrap();
        let result = world.all_reduce(&[1, 1], &mut ours, Op::Sum);
        fails(result, InvalidArgument, &["on the host", "on GPU 0"]);
        let other = Sim::numbered(0, 1).device().default_stream();
        let mut theirs = DeviceArray::from_slice(&other, &[7, 7]).unwrap();
        let result = world.all_reduce_in_place(&mut theirs, Op::Sum);
        fails(result, InvalidArgument, &["on GPU 1", "uses GPU 0"]);
        assert_eq!([ours, theirs].map(|array| array.to_vec().unwrap()), [[7, 7]; 2]);
        still_works(&world);
    });
}

#[test]
fn a_missing_gpu_is_named_and_host_calls_work() {
    Job::new(2).env("CUDA_VISIBLE_DEVICES", "").test(|| {
        let world = allcomm::init().unwrap();
        fails(Device::count(), Unavailable, &["libcuda.so.1"]);
        fails(world.device(), Unavailable, &["libcuda.so.1"]);
        let forced = allcomm::init_with(Config::new().device_route(DeviceRoute::Staged));
        fails(forced, Unavailable, &["libcuda.so.1"]);
        assert!(world.info().unwrap().device_route().is_err());
        still_works(&world);
    });
}
