//! What is particular to ranks that are threads: how they start, fail and end.

use std::panic::catch_unwind;
use std::sync::Barrier;
use std::time::Duration;

use allcomm::ErrorKind::{InvalidArgument, PeerFailed, PeerLeft, Timeout, Unavailable};
use allcomm::{Config, DeviceArray, DeviceRoute, Op, Route, run_threads, run_threads_with};
use allcomm_launch::{Job, TempFolder};
use allcomm_sim::Sim;

use crate::common::gpus::new_stream;
use crate::common::{LONG, fails, host_routes, on_host_routes, on_threads, still_works};

#[test]
fn values_come_in_rank_order_and_mpi_is_never_started() {
    for ranks in [1, 5, 300] {
        let values = run_threads(ranks, |world| {
            fails(world.raw_handle(), Unavailable, &["threads"]);
            fails(world.fortran_handle(), Unavailable, &["threads"]);
            Ok(world.rank() + world.all_reduce_scalar(1, Op::Sum)?)
        });
        assert_eq!(values.unwrap(), Vec::from_iter(ranks..2 * ranks));
    }
    assert!(!mpi::is_initialized());
    for ranks in [0, 1025, usize::MAX] {
        fails(run_threads(ranks, |_| Ok(())), InvalidArgument, &["1 to 1024 ranks"]);
    }
    fails(
        run_threads_with(2, Config::new().chunk_size(1), |_| Ok(())),
        InvalidArgument,
        &["CHUNK"],
    );
}

#[test]
fn mpi_among_hundreds_a_warning_names_the_late_rank() {
    let body = || {
        let config = Config::new().ranks_per_node(8).warn_after(Some(Duration::from_secs(3)));
        on_threads(264, config, |world| {
            std::thread::sleep(Duration::from_secs(if world.rank() == 137 { 8 } else { 0 }));
            world.barrier().unwrap();
        });
    };
    Job::new(1).test_outcome(body, |outcome| {
        outcome.assert_success();
        outcome.assert_mentions("rank 138 has waited 3s for rank 137,");
        assert!(outcome.stderr.matches("has waited").count() <= 2, "{}", outcome.stderr);
    });
}

#[test]
fn worlds_run_side_by_side_and_inside_each_other() {
    on_threads(3, Config::new(), |outer| {
        on_threads(2 + outer.rank(), Config::new(), |inner| {
            let mut values = vec![inner.size(); LONG];
            inner.all_reduce_in_place(&mut values, Op::Sum).unwrap();
            assert_eq!(values, vec![inner.size().pow(2); LONG]);
        });
        still_works(&outer);
    });
}

#[test]
fn the_caller_gets_the_cause_and_not_its_consequences() {
    for config in host_routes() {
        for culprit in [0, 3] {
            let run = |fault: fn(&allcomm::Communicator) -> allcomm::Result<()>| {
                run_threads_with(4, config.clone(), |world| {
                    if world.rank() == culprit {
                        return fault(&world);
                    }
                    world.all_reduce_in_place(&mut vec![1; LONG], Op::Sum)
                })
            };
            fails(run(|world| world.send(&[1], 9, 0)), InvalidArgument, &["send to rank 9"]);
            assert_eq!(
                fails(run(|_| Ok(())), PeerLeft, &["all_reduce (call 1)"]).ranks(),
                [culprit]
            );
            let panic =
                catch_unwind(std::panic::AssertUnwindSafe(|| run(|_| panic!("out of luck"))));
            assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"out of luck"));
        }
    }
}

#[test]
fn idle_a_timeout_names_the_rank_and_is_an_error_even_if_it_is_ignored() {
    for config in host_routes() {
        let others_gave_up = Barrier::new(3);
        let outcome = run_threads_with(3, config.timeout(Duration::from_secs(2)), |world| {
            if world.rank() != 2 {
                let _ignored = world.barrier();
            }
            Ok(others_gave_up.wait())
        });
        assert_eq!(fails(outcome, Timeout, &["waiting for rank 2"]).ranks(), [2]);
    }
}

#[test]
fn a_communicator_that_is_returned_no_longer_works() {
    let worlds = run_threads(2, |world| world.duplicate()).unwrap();
    fails(worlds[0].barrier(), Unavailable, &["has returned"]);
    fails(worlds[1].send(&[1], 0, 0), Unavailable, &["has returned"]);
}

#[test]
fn a_send_that_was_left_running_is_still_received() {
    on_host_routes(2, |world| match world.rank() {
        0 => {
            world.send_synchronous(&[0], 1, 1).unwrap();
            drop(world.start_send(vec![7; LONG], 1, 0));
        }
        _ => {
            let receive = world.start_receive(vec![0; LONG], 0, 0);
            world.receive(&mut [0], 0, 1).unwrap();
            assert_eq!(receive.wait().unwrap(), vec![7; LONG]);
        }
    });
}

#[test]
fn each_rank_has_its_own_statistics_and_line_in_the_timeline() {
    let folder = TempFolder::new().unwrap();
    let path = folder.path().join("trace.json");
    on_threads(3, Config::new().trace(&path), |world| {
        for _ in 0..world.rank() {
            world.send(&[1u8; 5], 0, 0).unwrap();
        }
        if world.rank() == 0 {
            for from in [1, 2, 2] {
                world.receive(&mut [0u8; 5], from, 0).unwrap();
            }
        }
        still_works(&world);
        let stats = world.stats();
        assert_eq!(
            (stats.sent().calls(), stats.usage(Route::Shm).calls()),
            (world.rank() as u64, 1)
        );
    });
    let events: Vec<serde_json::Value> =
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let sums = events.iter().filter(|event| event["name"] == "all_reduce");
    assert_eq!(Vec::from_iter(sums.map(|event| event["pid"].as_u64().unwrap())), [1, 2, 3]);
}

#[test]
fn threads_share_a_gpu() {
    for (wanted, route) in [
        (DeviceRoute::Auto, Route::Peer),
        (DeviceRoute::Ipc, Route::Ipc),
        (DeviceRoute::Staged, Route::Staged),
    ] {
        let config = Config::new().open_device(Sim::sharing(3).device()).device_route(wanted);
        on_threads(3, config, |world| {
            let stream = new_stream(&world);
            let me = world.rank();
            let mut ghost = DeviceArray::<usize>::zeros(&stream, LONG).unwrap();
            let mut array = DeviceArray::from_slice(&stream, &vec![me; LONG]).unwrap();
            world.send_receive(&array, (me + 1) % 3, &mut ghost, (me + 2) % 3, 0).unwrap();
            world.all_reduce_in_place(&mut array, Op::Sum).unwrap();
            assert!(
                array.to_vec().unwrap() == vec![3; LONG]
                    && ghost.to_vec().unwrap() == vec![(me + 2) % 3; LONG]
            );
            assert_eq!(world.stats().last_route(), Some(route));
        });
    }
}

fn mistake<T>(world: &allcomm::Communicator) -> allcomm::Result<T> {
    Err(world.send(&[0], world.size(), 0).unwrap_err())
}

#[test]
fn a_rank_that_fails_with_a_collective_under_way_tells_the_others() {
    let outcome =
        allcomm::run_threads_with(2, Config::new().timeout(Duration::from_secs(60)), |world| {
            if world.rank() == 0 {
                let _request = world.start_all_reduce_in_place(vec![1], Op::Sum);
                return mistake(&world);
            }
            fails(world.receive(&mut [0], 0, 0), PeerFailed, &["rank 0 failed", "send to rank 2"]);
            Ok(())
        });
    fails(outcome, InvalidArgument, &["send to rank 2"]);
}

#[test]
fn a_manager_hears_of_a_worker_that_returns_an_error() {
    let outcome =
        allcomm::run_threads_with(3, Config::new().timeout(Duration::from_secs(60)), |world| {
            match world.rank() {
                0 => {
                    fails(world.probe(None, None), PeerFailed, &["rank 2 failed"]);
                    world.send(&[0], 1, 0)
                }
                1 => world.receive(&mut [0], 0, 0).map(drop),
                _ => mistake(&world),
            }
        });
    fails(outcome, InvalidArgument, &["send to rank 3"]);
}

/// A value that is slow to drop, which lets the other ranks end first.
struct Slow;

impl Drop for Slow {
    fn drop(&mut self) {
        std::thread::sleep(Duration::from_millis(100));
    }
}

#[test]
fn later_calls_do_not_make_a_consequence_the_first_cause() {
    for unwraps in [false, true] {
        let outcome = allcomm::run_threads(2, |world| {
            let _slow = if world.rank() == 1 { Some(Slow) } else { None };
            // The communicator is moved here so that it is dropped first.
            let world = world;
            if world.rank() == 1 {
                return Err(allcomm::Error::invalid("the cause"));
            }
            let first = world.barrier();
            let second = world.barrier();
            assert!(!unwraps || second.is_ok(), "a consequence");
            fails(world.send(&[0], 2, 0), InvalidArgument, &["2 ranks"]);
            first
        });
        fails(outcome, InvalidArgument, &["the cause"]);
    }
}

#[test]
fn an_earlier_refusal_does_not_hide_the_first_cause() {
    let outcome = allcomm::run_threads(3, |world| {
        let _slow = if world.rank() == 1 { Some(Slow) } else { None };
        // The communicator is moved here so that it is dropped first.
        let world = world;
        world.broadcast(&mut [0], if world.rank() == 0 { 9 } else { 0 }).unwrap_err();
        if world.rank() == 1 { Err(allcomm::Error::invalid("the cause")) } else { world.barrier() }
    });
    fails(outcome, InvalidArgument, &["the cause"]);
}
