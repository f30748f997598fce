//! Bad arguments: an error on every rank, buffers untouched, and a communicator that still works.

use std::thread;

use allcomm::ErrorKind::{InvalidArgument, Mismatch, PeerFailed, Unavailable};
use allcomm::{Config, Device, DeviceArray, DeviceRoute, HostArray, Layout, Op, Order};
use allcomm_launch::Job;
use allcomm_sim::Sim;
use num_complex::Complex64;

use crate::common::{StagedRank, fails, on_host_routes, on_threads_and_processes, still_works};

#[test]
fn on_all_ranks() {
    on_host_routes(3, |world| {
        let src = [1.0; 6];
        let mut dst = [7.0; 5];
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
    });
}

#[test]
fn on_one_rank() {
    on_host_routes(3, |world| {
        for len in [1, 100, 1_000_000] {
            let src = vec![1u32; len];
            let mut dst = vec![7; len + world.rank() % 2];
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
    });
}

#[test]
fn mpi_arrays_in_the_wrong_place() {
    Job::new(2).test(|| {
        let StagedRank { world, stream, .. } = StagedRank::join(Config::new());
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
fn mpi_a_missing_gpu_is_named_and_host_calls_work() {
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

#[test]
fn shapes_and_orders_are_compared_whichever_buffer_has_them() {
    on_host_routes(2, |world| {
        let array = |shape, order| HostArray::<f64>::zeros(Layout::new(shape, order)).unwrap();
        let whole = array([4, 2], [Order::C, Order::Fortran][world.rank()]);
        let result = world.reduce_scatter(&whole, &mut [0.0; 4], Op::Sum);
        fails(result, Mismatch, &["rank 1 passed 4 x f64 in Fortran order"]);
        let mut matrix = array([[2, 3], [3, 2]][world.rank()], Order::C);
        let result = world.all_reduce_in_place(&mut matrix, Op::Sum);
        fails(result, Mismatch, &["rank 1 passed shape=[3, 2], rank 0 passed shape=[2, 3]"]);
        still_works(&world);
    });
}

#[test]
fn mpi_a_call_from_a_thread_that_mpi_forbids_is_not_paired_with_a_later_one() {
    Job::new(2).test(|| {
        let _universe = mpi::initialize().unwrap();
        fails(thread::spawn(allcomm::init).join().unwrap(), InvalidArgument, &["THREAD_MULTIPLE"]);
        let world = allcomm::init().unwrap();
        if world.rank() == 0 {
            fails(world.barrier(), PeerFailed, &["rank 1 failed", "THREAD_MULTIPLE"]);
        } else {
            let (result, world) = thread::spawn(|| (world.barrier(), world)).join().unwrap();
            fails(result, InvalidArgument, &["THREAD_MULTIPLE"]);
            fails(world.barrier(), InvalidArgument, &["no longer works"]);
        }
    });
}

#[test]
fn mpi_a_long_reduce_in_place_works_at_every_root() {
    on_threads_and_processes(2, |world| {
        for root in 0..2 {
            let mut values = vec![1.5; 10_000];
            world.reduce_in_place(&mut values, Op::Sum, root).unwrap();
            let expected = if world.rank() == root { 3.0 } else { 1.5 };
            assert!(values.iter().all(|&value| value == expected));
        }
    });
}
