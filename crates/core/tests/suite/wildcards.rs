//! What a manager of workers needs: receives from anybody, and waits with deadlines of their own.

use std::sync::Barrier;
use std::thread::sleep;
use std::time::Duration;

use allcomm::ErrorKind::{PeerLeft, Timeout};
use allcomm::{Source, run_threads_with, wait_any, wait_any_timeout};
use allcomm_launch::Job;

use crate::common::{
    fails, host_routes, on_host_routes, on_threads, on_threads_and_processes, still_works,
};

const MOMENT: Duration = Duration::from_millis(5);

#[test]
fn mpi_each_senders_messages_come_in_order_whatever_their_tags_and_lengths() {
    let message = |rank: usize, index: usize| vec![100 * rank + index; [0, 3, 20_000][index % 3]];
    on_threads_and_processes(3, |world| {
        if world.rank() == 0 {
            let mut next = [0; 3];
            for _ in 0..40 {
                let (values, found) = world.receive_vec::<usize>(Source::Any, None).unwrap();
                let index = next[found.source()];
                assert_eq!(
                    (found.tag(), values),
                    (9 - index as u32 % 4, message(found.source(), index))
                );
                next[found.source()] += 1;
            }
            assert_eq!(world.try_probe(None, None).unwrap(), None);
        } else {
            for index in 0..20 {
                world.send(&message(world.rank(), index), 0, 9 - index as u32 % 4).unwrap();
            }
        }
        still_works(&world);
    });
}

#[test]
fn a_message_goes_to_the_oldest_receive_that_matches() {
    on_host_routes(2, |world| {
        let peer = 1 - world.rank();
        let patterns = [
            (None, Some(2)),
            (Some(peer), Some(1)),
            (None, None),
            (Some(peer), Some(1)),
            (Some(peer), None),
        ];
        let requests = patterns.map(|(from, tag)| {
            world.start_receive_any(vec![9usize], from.map_or(Source::Any, Source::Rank), tag)
        });
        world.barrier().unwrap();
        for (value, tag) in [1, 1, 1, 2, 2].into_iter().enumerate() {
            world.send(&[value], peer, tag).unwrap();
        }
        assert_eq!(allcomm::wait_all(requests).unwrap().concat(), [3, 0, 1, 2, 4]);
    });
}

#[test]
fn no_request_is_passed_over_for_long() {
    on_host_routes(1, |world| {
        let answered = || {
            let request = world.start_receive(vec![0], 0, 0);
            world.send(&[1], 0, 0).unwrap();
            request
        };
        let mut requests = [(); 3].map(|()| answered());
        let mut served = [0; 3];
        for _ in 0..30 {
            let index = wait_any(&mut requests).unwrap();
            std::mem::replace(&mut requests[index], answered()).wait().unwrap();
            served[index] += 1;
        }
        assert_eq!(served, [10; 3]);
        for request in &mut requests {
            assert_eq!(request.finish().unwrap(), 1);
        }
        assert_eq!(wait_any(&mut requests), None);
    });
}

#[test]
fn no_request_of_a_long_list_is_passed_over_for_long() {
    const REQUESTS: usize = 100;
    on_host_routes(1, |world| {
        let mut requests =
            Vec::from_iter((0..REQUESTS).map(|_| world.start_send(vec![0], None, 0)));
        let mut served = [0; REQUESTS];
        for _ in 0..5 * REQUESTS {
            let index = wait_any(&mut requests).unwrap();
            requests[index] = world.start_send(vec![0], None, 0);
            served[index] += 1;
        }
        assert!(!served.contains(&0), "{served:?}");
    });
}

/// Were a wildcard or a withdrawal a search, this would take minutes.
#[test]
fn wildcards_find_their_way_through_a_backlog_and_many_receives_are_cancelled() {
    const COUNT: u32 = 40_000;
    on_threads(1, allcomm::Config::new(), |world| {
        let start = |tag| world.start_receive_any(vec![0u32], Source::Any, Some(tag));
        let mut unwanted = Vec::from_iter((0..COUNT).map(|_| start(COUNT)));
        for tag in 0..COUNT {
            world.send(&[tag], 0, tag).unwrap();
        }
        for tag in (0..COUNT).rev() {
            assert_eq!(start(tag).wait().unwrap(), [tag]);
        }
        assert!(unwanted.iter_mut().rev().all(|request| request.cancel()));
    });
}

#[test]
fn idle_a_wait_may_give_up_sooner_or_last_longer_than_the_timeout() {
    const TIMEOUT: Duration = Duration::from_secs(1);
    let has_given_up = [(); 3].map(|()| Barrier::new(2));
    let run = |config: allcomm::Config, has_given_up: &Barrier| {
        run_threads_with(2, config.timeout(TIMEOUT), |world| {
            if world.rank() == 1 {
                has_given_up.wait();
                for tag in [0, 1] {
                    sleep(TIMEOUT * 3 / 2);
                    world.send(&[7], 0, tag)?;
                }
                sleep(TIMEOUT * 3 / 2);
                return world.start_barrier().wait();
            }
            let mut request = [world.start_receive_any(vec![0], Source::Any, Some(1))];
            assert_eq!(world.probe_timeout(None, None, MOMENT)?, None);
            assert_eq!(wait_any_timeout(&mut request, MOMENT), None);
            has_given_up.wait();
            assert!(world.probe_timeout(None, None, Duration::MAX)?.is_some());
            world.receive(&mut [0], 1, 0)?;
            assert_eq!(wait_any_timeout(&mut request, Duration::MAX), Some(0));
            assert_eq!(request[0].finish()?, 1);
            assert!(world.start_barrier().wait_timeout(Duration::MAX)?);
            Ok(())
        })
    };
    std::thread::scope(|scope| {
        for (config, barrier) in host_routes().into_iter().zip(&has_given_up) {
            scope.spawn(move || run(config, barrier).unwrap());
        }
    });
}

#[test]
fn a_wait_for_anybody_ends_when_all_have_left_or_at_the_timeout() {
    on_host_routes(3, |world| match world.rank() {
        0 => {
            assert_eq!(world.receive_any(&mut [0], Source::Any, None).unwrap().source(), 2);
            fails(world.probe_timeout(None, None, Duration::MAX), PeerLeft, &[]);
            fails(world.start_receive_any(vec![0], Source::Any, None).wait(), PeerLeft, &[]);
        }
        1 => {}
        _ => {
            sleep(10 * MOMENT);
            world.send(&[1], 0, 0).unwrap();
        }
    });
    let has_timed_out = Barrier::new(2);
    let outcome = run_threads_with(2, allcomm::Config::new().timeout(40 * MOMENT), |world| {
        if world.rank() == 0 {
            let mut requests = [world.start_receive_any(vec![0], Source::Any, None)];
            let index = wait_any(&mut requests);
            has_timed_out.wait();
            return requests[index.unwrap()].finish().map(drop);
        }
        has_timed_out.wait();
        Ok(())
    });
    fails(outcome, Timeout, &["any rank"]);
}

#[test]
fn mpi_waits_that_all_end_at_once_still_advance_a_started_collective() {
    // At this level only the program's thread can start the collective's transfers.
    let job = Job::new(2).env("ALLCOMM_THREAD_LEVEL", "funneled");
    job.test(|| {
        let world = allcomm::init().unwrap();
        let config = allcomm::Config::new().host_route(allcomm::HostRoute::Mpi);
        let other = allcomm::init_with(config).unwrap();
        still_works(&other);
        let mut sum = other.start_all_reduce_in_place(vec![1; 100_000], allcomm::Op::Sum);
        if world.rank() == 1 {
            sum.finish().unwrap();
            world.send(&[1], 0, 0).unwrap();
        } else {
            let mut requests = [1, 0].map(|from| world.start_receive(vec![0], from, 0));
            loop {
                world.send(&[1], 0, 0).unwrap();
                let index = wait_any(&mut requests).unwrap();
                requests[index].finish().unwrap();
                if index == 0 {
                    break;
                }
                requests[1] = world.start_receive(vec![0], 0, 0);
            }
            requests[1].finish().unwrap();
        }
        assert_eq!(sum.wait().unwrap(), vec![2; 100_000]);
    });
}

#[test]
fn a_cancelled_receive_loses_no_message() {
    on_host_routes(1, |world| {
        let mut early = world.start_receive_any(vec![0], Source::Any, None);
        assert!(early.cancel() && early.recover() == [0]);
        let mut late = world.start_receive_any(vec![0], Source::Any, None);
        world.send(&[7], 0, 0).unwrap();
        world.send(&[8], 0, 1).unwrap();
        assert_eq!(world.receive_vec::<i32>(Source::Any, Some(1)).unwrap().0, [8]);
        assert!(!late.cancel() && late.wait().unwrap() == [7]);
    });
}

/// The tests that can also run on [lent ranks](crate::common::lend_ranks).
pub const PORTABLE: &[fn()] = &[
    mpi_each_senders_messages_come_in_order_whatever_their_tags_and_lengths,
    a_message_goes_to_the_oldest_receive_that_matches,
    a_cancelled_receive_loses_no_message,
];
