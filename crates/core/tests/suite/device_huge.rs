//! Device arrays of more than 2^31 elements. To be quick, only windows are written and checked: at
//! both ends, across the limit, and in between.

use std::ops::Range;

use allcomm::{Communicator, Config, DeviceArray, Op, Route};

use crate::common::gpu_job;
use crate::common::gpus::new_stream;

const LIMIT: usize = 1 << 31;

/// This length is past the limit by several chunks, and is no multiple of a vector.
const LEN: usize = LIMIT + 20_000_003;

const WINDOW: usize = 4096;

fn windows() -> impl Iterator<Item = Range<usize>> {
    let between = (0..8).map(|index| index * (LIMIT / 8 + 1001));
    between.chain([LIMIT - WINDOW / 2, LEN - WINDOW]).map(|start| start..start + WINDOW)
}

fn operand(rank: usize, window: &Range<usize>) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed((window.start + rank) as u64);
    window.clone().map(|_| random.u8(..)).collect()
}

fn reduces_and_gathers(world: &Communicator, route: Route) {
    let stream = new_stream(world);
    let size = world.size();
    let zeros = |len: usize| DeviceArray::<u8>::zeros(&stream, len).unwrap();
    let mut src = zeros(LEN);
    let mut total = zeros(LEN);
    let mut whole = zeros(size * LEN);
    for window in windows() {
        let values = operand(world.rank(), &window);
        src.view_mut(window).unwrap().copy_from_slice(&values).unwrap();
    }

    world.all_reduce(&src, &mut total, Op::Sum).unwrap();
    world.all_gather(&src, &mut whole).unwrap();
    assert_eq!(world.stats().usage(route).calls(), 2);

    for window in windows() {
        let read = |array: &DeviceArray<u8>, block: usize| {
            array.view(block * LEN..).unwrap().view(window.clone()).unwrap().to_vec().unwrap()
        };
        let mut sum = vec![0u8; WINDOW];
        for rank in 0..size {
            let values = operand(rank, &window);
            assert!(read(&whole, rank) == values, "all_gather, at {window:?} of rank {rank}");
            for (sum, value) in sum.iter_mut().zip(values) {
                *sum = sum.wrapping_add(value);
            }
        }
        assert!(read(&total, 0) == sum, "all_reduce, at {window:?}");
    }
}

#[test]
#[ignore = "needs a GPU with 18 GB"]
fn mpi_gpu_huge_arrays_are_staged() {
    gpu_job(2, "staged").test(|| reduces_and_gathers(&allcomm::init().unwrap(), Route::Staged));
}

#[test]
#[ignore = "needs a GPU with 7 GB"]
fn mpi_gpu_huge_arrays_go_through_nccl() {
    gpu_job(1, "nccl").test(|| {
        for reproducible in [false, true] {
            let world = allcomm::init_with(Config::new().reproducible(reproducible)).unwrap();
            reduces_and_gathers(&world, Route::Nccl);
        }
    });
}
