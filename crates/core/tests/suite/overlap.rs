//! Started collectives beside the program's other work, at the highest thread level and at the lowest.

use std::time::Duration;
use std::{fs, thread};

use allcomm::ErrorKind::{Mismatch, PeerLeft};
use allcomm::{Communicator, Config, Grid, HostRoute, Op, Request, Stencil};
use allcomm_launch::{Job, in_rank};

use crate::common::{LONG, fails, host_routes, on_host_routes, on_threads, still_works};

/// Lengths of a call that is one cache line, one step or agreement, and many.
const LENGTHS: [usize; 3] = [1, 100, LONG];

/// Runs `body` on each host route: on threads, and on processes whose MPI allows only one thread.
#[track_caller]
fn at_both_levels(ranks: usize, body: impl Fn(Communicator) + Sync) {
    if !in_rank() {
        on_host_routes(ranks, &body);
    }
    Job::new(ranks).env("ALLCOMM_THREAD_LEVEL", "single").test(|| {
        for config in host_routes() {
            body(allcomm::init_with(config).unwrap());
        }
    });
}

fn start_sum(world: &Communicator, len: usize) -> Request<Vec<usize>> {
    world.start_all_reduce_in_place(vec![world.rank() + 1; len], Op::Sum)
}

fn block_in_sum(world: &Communicator, len: usize) {
    let mut values = vec![world.rank() + 1; len];
    world.all_reduce_in_place(&mut values, Op::Sum).unwrap();
    expect_sums(world, values, len);
}

#[track_caller]
fn expect_sums(world: &Communicator, values: Vec<usize>, len: usize) {
    assert!(values == vec![world.size() * (world.size() + 1) / 2; len]);
}

fn has_queue_thread() -> bool {
    let mut threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    threads.any(|thread| {
        fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name == "allcomm-queue\n")
    })
}

#[test]
fn mpi_the_last_rank_to_start_a_short_call_has_its_result_at_once() {
    Job::new(2).test(|| {
        let world = allcomm::init().unwrap();
        still_works(&world);
        for len in [1, 100] {
            if world.rank() == 0 {
                let sum = start_sum(&world, len);
                world.send(&[0], 1, 0).unwrap();
                expect_sums(&world, sum.wait().unwrap(), len);
            } else {
                world.receive(&mut [0], 0, 0).unwrap();
                let mut sum = start_sum(&world, len);
                assert!(sum.test().unwrap() && !has_queue_thread());
                expect_sums(&world, sum.recover(), len);
            }
        }
    });
}

/// Rank 0 starts a call, and then waits for something that the others do only once their blocking form is over.
#[test]
fn mpi_any_wait_advances_a_started_call() {
    at_both_levels(3, |world| {
        let other = world.duplicate().unwrap();
        let grid = Grid::new(&other, [30], [true]).unwrap();
        let mut halo = grid.halo::<u8>(1, Stencil::Star).unwrap();
        let mut field = vec![0; halo.layout().len()];
        let mut pass_message = || match world.rank() {
            0 => drop(world.receive(&mut [0], 1, 0).unwrap()),
            1 => world.send(&[0], 0, 0).unwrap(),
            _ => {}
        };
        let waits: [&mut dyn FnMut(); 4] = [
            &mut pass_message,
            &mut || other.barrier().unwrap(),
            &mut || block_in_sum(&other, LONG),
            &mut || halo.exchange(&mut field).unwrap(),
        ];
        for wait in waits {
            for len in LENGTHS {
                if world.rank() == 0 {
                    let sum = start_sum(&world, len);
                    wait();
                    expect_sums(&world, sum.wait().unwrap(), len);
                } else {
                    block_in_sum(&world, len);
                    wait();
                }
            }
        }
    });
}

/// A long broadcast is one of MPI's own blocking collectives, which a rank must not enter while another is on its worker.
#[test]
fn mpi_ranks_may_wait_for_two_communicators_in_either_order() {
    at_both_levels(2, |world| {
        let other = world.duplicate().unwrap();
        for len in LENGTHS.repeat(2) {
            let start = |world: &Communicator| world.start_broadcast(vec![world.rank(); len], 1);
            let mut requests = [start(&world), start(&other)];
            requests.rotate_left(world.rank());
            for request in requests {
                assert!(request.wait().unwrap() == vec![1; len]);
            }
        }
    });
}

#[test]
fn mpi_calls_that_are_only_tested_or_are_dropped_end_in_their_order() {
    at_both_levels(3, |world| {
        let mut sums = Vec::new();
        for len in LENGTHS.repeat(2) {
            sums.push((len, start_sum(&world, len)));
            drop(world.start_barrier());
        }
        let part = vec![world.rank(); world.rank()];
        let counted = world.start_all_gather_counted(part);
        let mut scalar = world.start_all_reduce_scalar(world.rank(), Op::Max);
        while !scalar.test().unwrap() {}
        assert_eq!(scalar.wait().unwrap(), 2);
        for (len, mut sum) in sums {
            assert!(sum.test().unwrap());
            expect_sums(&world, sum.recover(), len);
        }
        let (_part, (all, _counts)) = counted.wait().unwrap();
        assert_eq!(all[..], [1, 2, 2]);
    });
}

#[test]
fn mpi_a_short_call_that_is_only_tested_reports_a_mismatch_and_a_rank_that_has_left() {
    let outcome_of_tests = |mut sum: Request<Vec<usize>>| loop {
        match sum.test() {
            Ok(false) => {}
            outcome => return outcome,
        }
    };
    at_both_levels(3, |world| {
        still_works(&world);
        let len = if world.rank() == 2 { 2 } else { 1 };
        fails(outcome_of_tests(start_sum(&world, len)), Mismatch, &["rank 2 passed 2 x"]);
        still_works(&world);
        if world.rank() != 2 {
            fails(outcome_of_tests(start_sum(&world, 1)), PeerLeft, &["rank 2 dropped"]);
        }
    });
}

/// The nodes meet in fours, with and without a proxy, and through their leaders.
#[test]
fn short_calls_resume_in_every_round_between_nodes() {
    for (ranks, per_node) in [(16, 4), (20, 4), (10, 2)] {
        on_threads(ranks, Config::new().ranks_per_node(per_node), |world| {
            for turn in 0..20 {
                if (world.rank() + turn) % 3 == 0 {
                    block_in_sum(&world, 5);
                    continue;
                }
                let mut sum = start_sum(&world, 5);
                while !sum.test().unwrap() {}
                expect_sums(&world, sum.recover(), 5);
            }
        });
    }
}

/// The test summons the worker, whose transfers then stand still for longer than the timeout.
#[test]
fn mpi_idle_the_time_that_all_ranks_compute_is_not_held_against_a_started_call() {
    Job::new(2).mostly_idle().env("ALLCOMM_THREAD_LEVEL", "single").test(|| {
        let config = Config::new().host_route(HostRoute::Mpi).timeout(Duration::from_secs(2));
        let world = allcomm::init_with(config).unwrap();
        still_works(&world);
        let mut sum = start_sum(&world, 10 * LONG);
        assert!(!sum.test().unwrap());
        thread::sleep(Duration::from_secs(3));
        expect_sums(&world, sum.wait().unwrap(), 10 * LONG);
    });
}
