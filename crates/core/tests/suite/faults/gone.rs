//! No rank waits for one that is known to be gone.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use allcomm::ErrorKind::{PeerFailed, PeerLeft, Timeout};
use allcomm::{Communicator, Config, Error, Grid, Result, Source, Stencil};
use allcomm_launch::{Job, Starter};

use super::fatal::{outliving_script, say};
use crate::common::fails;

/// The fewest ranks among which a rank that leaves does not tell all the others.
const MANY: usize = 257;

/// A rank that is no power of two away from rank 0, either way round.
const STRANGER: usize = 100;

/// A tag that no wait takes.
const CHATTER: u32 = 9;

type Wait = fn(&Communicator, &mut allcomm::Halo<u8>) -> Result<()>;

const HALO_EXCHANGE: Wait = |_, halo| halo.exchange(&mut [0; 3]);

const WAITS_FOR_A_MESSAGE: [Wait; 4] = [
    |world, _| world.receive(&mut [0], 1, 0).map(drop),
    |world, _| world.receive_any(&mut [0], Source::Any, Some(0)).map(drop),
    |world, _| {
        let mut request = world.start_receive_any(vec![0], Source::Any, Some(0));
        request.wait_timeout(Duration::MAX).map(drop)
    },
    wait_while_busy,
];

/// Waits for rank 1 in waits that all end at once, for a message from this rank itself.
fn wait_while_busy(world: &Communicator, _: &mut allcomm::Halo<u8>) -> Result<()> {
    let mut requests = [1, 0].map(|from| world.start_receive(vec![0], from, 0));
    loop {
        world.send(&[1], 0, 0)?;
        let index = allcomm::wait_any(&mut requests).unwrap();
        requests[index].finish()?;
        requests[index] = world.start_receive(vec![0], 0, 0);
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Has rank 1 of three die where the launcher doesn't see it, and rank 0 `wait` for it with no timeout. Rank 2 chatters.
fn notices_a_death(job: Job, starter: Starter, wait: Wait) {
    let body = || {
        let world = allcomm::init_with(Config::new().timeout(None)).unwrap();
        let mut halo = Grid::new(&world, [3], [true]).unwrap().halo(1, Stencil::Star).unwrap();
        world.barrier().unwrap();
        match world.rank() {
            0 => {
                let error = wait(&world, &mut halo).unwrap_err();
                say(&format!("blames {:?}: {error:?}", error.ranks()));
            }
            // SAFETY: `raise` touches no memory.
            1 => drop(unsafe { libc::raise(libc::SIGKILL) }),
            // Packets that keep coming must not hide the death.
            _ => loop {
                std::thread::sleep(Duration::from_millis(5));
                let _ = world.send(&[0u8], 0, CHATTER);
            },
        }
    };
    let job = job.started_by(starter).wrap(outliving_script(starter));
    job.deadline(Duration::from_secs(40)).mostly_idle().test_outcome(body, |outcome| {
        outcome.assert_failure();
        outcome.assert_mentions("blames [1]: PeerLeft");
        outcome.assert_mentions("the process of rank 1 has died");
    });
}

#[test]
fn mpi_idle_a_halo_exchange_notices_a_killed_neighbour() {
    notices_a_death(Job::new(3), Starter::Mpirun, HALO_EXCHANGE);
}

#[test]
fn mpi_idle_a_wait_for_a_message_notices_a_killed_rank() {
    for wait in WAITS_FOR_A_MESSAGE {
        notices_a_death(Job::new(3), Starter::Mpirun, wait);
    }
}

#[test]
#[ignore = "needs network namespaces"]
fn idle_hosts_every_wait_notices_a_rank_that_is_killed_on_another() {
    for wait in WAITS_FOR_A_MESSAGE.into_iter().chain([HALO_EXCHANGE]) {
        notices_a_death(Job::new(3).hosts(&[0, 1, 2]), Starter::AllcommRun, wait);
    }
}

#[test]
fn idle_the_timeout_of_a_wait_for_anybody_names_the_ranks_that_are_not_waiting() {
    let has_timed_out = Barrier::new(2);
    let config = Config::new().timeout(Duration::from_secs(2));
    let outcome = allcomm::run_threads_with(4, config, |world| match world.rank() {
        0 => {
            let outcome = world.probe(None, None);
            has_timed_out.wait();
            outcome.map(drop)
        }
        1 => {
            fails(world.probe_timeout(Some(0), None, Duration::MAX), Timeout, &[]);
            Ok(())
        }
        2 => {
            has_timed_out.wait();
            Ok(())
        }
        _ => Ok(()),
    });
    assert_eq!(fails(outcome, Timeout, &["nothing has come from rank 2"]).ranks(), [2]);
}

/// What rank 0's `wait` gives among many threads, while the stranger does the `fault` and the others stay out of allcomm.
fn among_many(
    fault: fn(Communicator) -> Result<()>,
    wait: fn(&Communicator) -> Result<()>,
) -> Error {
    let timeout = Duration::from_secs(60);
    let has_waited = Barrier::new(MANY - 1);
    let seen = std::sync::OnceLock::new();
    let body = |world: Communicator| {
        if world.rank() == STRANGER {
            return fault(world);
        }
        if world.rank() == 0 {
            let start = Instant::now();
            seen.set((wait(&world), start.elapsed())).unwrap();
        }
        has_waited.wait();
        Ok(())
    };
    let run = || allcomm::run_threads_with(MANY, Config::new().timeout(timeout), body);
    // The job's own outcome is the fault.
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
    let (outcome, waited) = seen.into_inner().unwrap();
    assert!(waited < timeout, "{outcome:?}");
    outcome.unwrap_err()
}

#[test]
fn among_hundreds_of_ranks_any_hears_of_the_one_that_it_needs() {
    let returns = |_| Ok(());
    let errs = |_| Err(Error::new(allcomm::ErrorKind::Io, "out of luck"));
    let panics = |_world| panic!("out of luck");
    let receive = |world: &Communicator| world.receive(&mut [0], STRANGER, 0).map(drop);
    let send = |world: &Communicator| world.send_synchronous(&[0], STRANGER, 0);
    let probe = |world: &Communicator| world.probe(None, None).map(drop);
    let errors = [
        (among_many(returns, receive), PeerLeft),
        (among_many(returns, send), PeerLeft),
        (among_many(errs, probe), PeerFailed),
        (among_many(panics, probe), PeerFailed),
    ];
    for (error, kind) in errors {
        assert_eq!((error.kind(), error.ranks()), (kind, &[STRANGER][..]), "{error}");
    }
}

#[test]
fn among_hundreds_of_ranks_a_late_message_is_missed_and_all_are_heard_to_leave() {
    let outcome = allcomm::run_threads(MANY, |world| {
        if world.rank() == 0 {
            fails(world.probe(None, None), PeerLeft, &[]);
        }
        Ok(())
    });
    outcome.unwrap();
    let has_left = Barrier::new(MANY);
    let outcome = allcomm::run_threads(MANY, |world| {
        if world.rank() != 0 {
            drop(world);
            has_left.wait();
            return Ok(());
        }
        has_left.wait();
        world.send(&[1], STRANGER, 0)
    });
    assert_eq!(outcome.unwrap_err().ranks(), [STRANGER]);
}
