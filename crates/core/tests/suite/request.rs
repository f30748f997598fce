//! Requests that are tested, dropped, forgotten or left to run.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use allcomm::ErrorKind::{InvalidArgument, Mismatch};
use allcomm::{Op, wait_all};

use crate::common::{
    LONG, fails, on_host_routes, on_processes, on_threads_and_processes, still_works,
};

#[test]
fn mpi_a_collective_advances_while_its_caller_makes_no_call() {
    on_threads_and_processes(2, |world| {
        let src = Arc::new(vec![1; LONG]);
        let dst = vec![0; LONG];
        let request = world.start_all_reduce(src.clone(), dst, Op::Sum);
        // The request lets go of its source only when the call is over.
        drop(request);
        while Arc::strong_count(&src) > 1 {
            thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(world.stats().usage(world.stats().last_route().unwrap()).calls(), 1);
    });
}

#[test]
fn started_and_blocking_calls_meet_in_order() {
    on_host_routes(3, |world| {
        if world.rank() == 0 {
            let mut first = world.start_all_reduce_in_place(vec![1], Op::Sum);
            let mut second = world.start_broadcast(vec![1; 2], 0);
            assert!(!first.test().unwrap() && world.stats().last_route().is_none());
            for rank in 1..3 {
                world.send(&[0], rank, 0).unwrap();
            }
            still_works(&world);
            fails(wait_all((&mut first, &mut second)), Mismatch, &["broadcast (call 2)"]);
            assert_eq!((first.recover(), second.recover()), (vec![3], vec![1; 2]));
        } else {
            world.receive(&mut [0], 0, 0).unwrap();
            assert_eq!(world.all_reduce_scalar(1, Op::Sum).unwrap(), 3);
            fails(world.broadcast(&mut [0; 3], 0), Mismatch, &["rank 0 passed 2 x i32"]);
            still_works(&world);
        }
    });
}

#[test]
fn mpi_dropped_and_forgotten_requests_go_on_and_outlive_the_communicator() {
    on_processes(2, |world| {
        if world.rank() == 0 {
            world.barrier().unwrap();
            drop(world.start_send(vec![1; LONG], 1, 0));
            std::mem::forget(world.duplicate().unwrap().start_send(vec![0u8; 1], None, 0));
            std::mem::forget(world.start_broadcast(vec![2; LONG], 0));
            let last = world.start_send(vec![4; LONG], 1, 0);
            drop(world);
            last.wait().unwrap();
        } else {
            // This receive is withdrawn before anything is sent, so it swallows nothing.
            drop(world.start_receive(vec![0; LONG], 0, 0));
            world.barrier().unwrap();
            let _duplicate = world.duplicate().unwrap();
            assert_eq!(world.start_broadcast(vec![0; LONG], 0).wait().unwrap(), vec![2; LONG]);
            let receives = [(); 2].map(|()| world.start_receive(vec![0; LONG], 0, 0));
            assert_eq!(wait_all(receives).unwrap(), [vec![1; LONG], vec![4; LONG]]);
        }
    });
}

#[test]
fn a_send_that_cannot_start_is_not_hidden_behind_its_receive() {
    on_host_routes(1, |world| {
        let both = (world.start_receive(vec![0], 0, 0), world.start_send(vec![1], 5, 0));
        fails(wait_all(both), InvalidArgument, &["send to rank 5"]);
    });
}

/// The tests that can also run on [lent ranks](crate::common::lend_ranks).
pub const PORTABLE: &[fn()] = &[
    mpi_a_collective_advances_while_its_caller_makes_no_call,
    started_and_blocking_calls_meet_in_order,
    mpi_dropped_and_forgotten_requests_go_on_and_outlive_the_communicator,
];
