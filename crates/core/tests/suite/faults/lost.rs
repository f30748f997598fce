//! Data that no call can report as lost fails the job, and data that is discarded on purpose doesn't.

use std::sync::Barrier;
use std::thread::sleep;
use std::time::Duration;

use allcomm::ErrorKind::{InvalidArgument, Mismatch, OutOfMemory, PeerLeft};
use allcomm::{Communicator, Config, DeviceArray, ErrorKind, Halo, Op, Result, Source};
use allcomm_launch::Job;

use crate::common::limits::Limit;
use crate::common::{
    LONG, StagedRank, fails, host_routes, on_threads_and_processes, still_works, ucx_job,
};

/// Asserts that two threads which each return `Ok` from `body` end in that error, on every host route.
#[track_caller]
fn loses(kind: ErrorKind, words: &[&str], body: impl Fn(&Communicator) -> Result<()> + Sync) {
    for config in host_routes() {
        let run = |world| {
            body(&world).expect("no call reports it");
            Ok(())
        };
        fails(allcomm::run_threads_with(2, config, run), kind, words);
    }
}

/// Rank 0 sends rank 1 a short message, which has arrived on return.
fn send_one(world: &Communicator) -> Result<()> {
    match world.rank() {
        0 => world.send(&[1, 2, 3], 1, 5)?,
        _ => drop(world.probe(Some(0), Some(5))?),
    }
    world.barrier()
}

#[test]
fn a_message_that_is_never_received() {
    let words = ["rank 1 left a communicator without receiving 3 x i32 from rank 0 with tag 5"];
    loses(Mismatch, &words, send_one);
}

#[test]
fn idle_a_send_to_a_rank_that_has_left_fails_or_else_the_job_does() {
    for pause in [0, 500] {
        for config in host_routes() {
            let has_left = Barrier::new(2);
            let outcome = allcomm::run_threads_with(2, config, |world| {
                if world.rank() == 1 {
                    drop(world);
                    has_left.wait();
                    return Ok(());
                }
                has_left.wait();
                sleep(Duration::from_millis(pause));
                world.send(&[1], 1, 0)
            });
            let error = outcome.unwrap_err();
            let is_late_loss = error.kind() == Mismatch && pause == 0;
            assert!(
                (error.kind() == PeerLeft || is_late_loss) && error.ranks() == [1],
                "{error:?}"
            );
        }
    }
}

#[test]
fn a_dropped_request_that_fails() {
    let words = ["a request that was dropped failed"];
    loses(InvalidArgument, &words, |world| {
        drop(world.start_send(vec![1], 9, 0));
        Ok(())
    });
    loses(InvalidArgument, &words, |world| {
        drop(world.start_receive(vec![1], 9, 0));
        Ok(())
    });
    loses(Mismatch, &words, |world| {
        drop(world.start_broadcast(vec![0; 1 + world.rank()], 0));
        world.barrier()
    });
    loses(PeerLeft, &words, |world| {
        if world.rank() == 0 {
            drop(world.start_send(vec![1; LONG], 1, 0));
        }
        world.barrier()
    });
}

#[test]
fn a_dropped_or_forgotten_receive_that_had_a_message() {
    let words = ["a receive that was dropped had taken 3 x i32 from rank 0 with tag 5"];
    let endings: [fn(allcomm::Request<Vec<i32>>); 3] = [drop, std::mem::forget, |request| {
        assert_eq!(allcomm::wait_any(&mut [request]), Some(0));
    }];
    for end in endings {
        loses(Mismatch, &words, |world| {
            send_one(world)?;
            if world.rank() == 1 {
                end(world.start_receive(vec![0; 3], 0, 5));
            }
            Ok(())
        });
    }
}

#[test]
fn mpi_a_dropped_receive_that_had_none_loses_nothing_even_if_its_sender_has_left() {
    on_threads_and_processes(2, |world| {
        let unmatched = world.start_receive(vec![0], 1 - world.rank(), 0);
        world.barrier().unwrap();
        if world.rank() == 0 {
            fails(world.probe(Some(1), None), PeerLeft, &[]);
            drop(world.start_receive(vec![0], 1, 0));
        }
        drop(unmatched);
    });
}

#[test]
fn a_dropped_accumulation() {
    for goes_on in [false, true] {
        loses(InvalidArgument, &["accumulation was started and never finished"], |world| {
            let mut halo = Halo::indexed(world, 1, &[1 - world.rank()])?;
            let mut field = [1, 2];
            let started = halo.start_accumulate(&field, Op::Sum)?;
            if world.rank() == 0 {
                started.finish(&mut field)?;
            }
            if goes_on { halo.exchange(&mut field) } else { Ok(()) }
        });
    }
}

#[test]
fn a_timeline_that_cannot_be_written() {
    let outcome = allcomm::run_threads_with(1, Config::new().trace("/dev/full"), |_| Ok(()));
    fails(outcome, ErrorKind::Io, &["writing /dev/full (ALLCOMM_TRACE)"]);
}

/// Checks that a loss fails a `job` of two, once all have done their work. Each rank holds what `start` returns.
fn a_loss_fails_at_the_end<T>(job: Job, start: fn() -> T) {
    let body = || {
        let _held = start();
        let world = allcomm::init().unwrap();
        send_one(&world).unwrap();
        if world.rank() == 0 {
            // This is longer than a failing rank waits for the others.
            sleep(Duration::from_millis(1500));
            println!("rank 0 has finished");
        }
    };
    job.mostly_idle().test_outcome(body, |outcome| {
        outcome.assert_failure();
        outcome.assert_mentions("without receiving 3 x i32 from rank 0 with tag 5");
        outcome.assert_mentions("rank 0 has finished");
    });
}

#[test]
fn mpi_idle_a_loss_fails_a_job_of_processes_once_all_have_done_their_work() {
    a_loss_fails_at_the_end(Job::new(2), || ());
    a_loss_fails_at_the_end(Job::new(2), || mpi::initialize().unwrap());
}

#[test]
#[ignore = "needs network namespaces"]
fn idle_hosts_a_loss_fails_a_job_over_ucx_once_all_have_done_their_work() {
    a_loss_fails_at_the_end(ucx_job(&[0, 1]), || ());
}

#[test]
fn mpi_a_message_of_any_length_can_be_discarded() {
    on_threads_and_processes(2, |world| {
        for len in [0, 3, 3000, LONG] {
            if world.rank() == 0 {
                world.send(&vec![1; len], 1, 5).unwrap();
                world.send(&vec![2; len], 1, 5).unwrap();
            } else {
                assert_eq!(world.discard(Source::Any, None).unwrap().len(), len);
                assert_eq!(world.receive_vec::<i32>(0, Some(5)).unwrap().0, vec![2; len]);
            }
        }
        world.discard_rest();
        send_one(&world).unwrap();
    });
}

#[test]
fn mpi_every_send_to_a_rank_that_discards_the_rest_succeeds() {
    on_threads_and_processes(2, |world| {
        if world.rank() == 1 {
            world.discard_rest();
            return world.barrier().unwrap();
        }
        let early = [3, LONG].map(|len| world.start_send_synchronous(vec![1; len], 1, 0));
        world.barrier().unwrap();
        allcomm::wait_all(early).unwrap();
        fails(world.probe(Some(1), None), PeerLeft, &[]);
        world.send(&[1], 1, 0).unwrap();
        world.send(&vec![1; LONG], 1, 0).unwrap();
    });
}

#[test]
fn what_is_still_held_at_the_end_counts_as_dropped() {
    loses(InvalidArgument, &["accumulation was started and never finished"], |world| {
        let halo = Box::leak(Box::new(Halo::indexed(world, 1, &[1 - world.rank()])?));
        halo.start_accumulate(&[1, 2], Op::Sum).map(drop)
    });
    loses(Mismatch, &["a request that was dropped failed"], |world| {
        std::mem::forget(world.start_broadcast(vec![0; 1 + world.rank()], 0));
        world.barrier()
    });
}

#[test]
fn mpi_a_sender_whose_backlog_takes_all_memory_gets_an_error() {
    Job::new(1).test(|| {
        let world = allcomm::init().unwrap();
        world.discard_rest();
        let limit = Limit::little_memory();
        let outcome = (0u64..).try_for_each(|number| world.send(&[number; 100], 0, 0));
        drop(limit);
        fails(outcome, OutOfMemory, &[]);
    });
}

#[test]
fn mpi_a_message_from_a_gpu_can_be_discarded() {
    Job::new(2).test(|| {
        let StagedRank { world, sim, stream } = StagedRank::join(Config::new());
        for len in [3, 3000, LONG] {
            if world.rank() == 0 {
                let array = DeviceArray::<i32>::zeros(&stream, len).unwrap();
                world.start_send(array, 1, 0).wait().unwrap();
                assert!(sim.is_idle(), "a copy is still reading the array");
            } else {
                assert_eq!(world.discard(0, Some(0)).unwrap().len(), len);
            }
        }
        still_works(&world);
    });
}

#[test]
fn mpi_a_flood_of_tiny_messages_that_takes_all_memory_is_an_error() {
    Job::new(2).test(|| {
        let world = allcomm::init().unwrap();
        still_works(&world);
        if world.rank() == 0 {
            let stopped = (0u64..).try_for_each(|number| world.send(&[number], 1, 0));
            fails(stopped, ErrorKind::PeerFailed, &["there is no memory for more"]);
        } else {
            let limit = Limit::little_memory();
            let outcome = world.receive(&mut [0], 0, 1);
            drop(limit);
            fails(outcome, OutOfMemory, &["1 x u64 from rank 0", "there is no memory for more"]);
        }
    });
}

/// The tests that can also run on [lent ranks](crate::common::lend_ranks).
pub const PORTABLE: &[fn()] = &[
    mpi_a_dropped_receive_that_had_none_loses_nothing_even_if_its_sender_has_left,
    mpi_a_message_of_any_length_can_be_discarded,
    mpi_every_send_to_a_rank_that_discards_the_rest_succeeds,
];
