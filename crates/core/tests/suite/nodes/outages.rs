//! Hosts that die, and links that fail.
//!
//! Ranks only print what they see, and the parent judges, since these jobs are expected to fail.

use std::thread;
use std::time::Duration;

use allcomm::ErrorKind::PeerLeft;
use allcomm::{Communicator, Config, Error, Grid, Op, Result, Stencil};
use allcomm_launch::Accident::{self, Cut, Heal, Kill};
use allcomm_launch::{Job, Outcome};

use super::by_hand;
use crate::common::{fails, still_works, ucx_job};
use crate::faults::fatal::{after, compute, now, say};

const LINK_TIMEOUT: Duration = Duration::from_secs(2);

/// How soon after an outage every rank must have its error, with many jobs on two cores.
const NOTICED_WITHIN: Duration = Duration::from_secs(7);

/// So many bytes are far more than the buffers of a TCP connection hold.
const HUGE: usize = 32 << 20;

const TWO_HOSTS: &[usize] = &[0, 0, 1, 1];
const FOUR_HOSTS: &[usize] = &[0, 1, 2, 3];

/// What ranks do again and again, until it fails. It is given a buffer of [`HUGE`] bytes.
type Work = fn(&Communicator, &mut Vec<u8>) -> Result<()>;

const ALL_REDUCE: Work = |world, buffer| world.all_reduce_in_place(buffer, Op::Max);
const BROADCAST: Work = |world, buffer| world.broadcast(buffer, world.size() - 1);
const ALL_TO_ALL: Work = |world, buffer| world.all_to_all(&vec![0; HUGE], buffer);

const STARTED_ALL_REDUCE: Work = |world, buffer| {
    let mut request = world.start_all_reduce_in_place(std::mem::take(buffer), Op::Max);
    let outcome = request.finish();
    *buffer = request.recover();
    outcome.map(drop)
};

/// The ranks of the last host take shares of the others, and send to each of those in turn.
const MESSAGES: Work = |world, buffer| {
    let senders = world.size() / world.node_count();
    let receivers = world.size() - senders;
    match world.rank().checked_sub(receivers) {
        Some(first) => {
            (first..receivers).step_by(senders).try_for_each(|to| world.send(buffer, to, 0))
        }
        None => world.receive(buffer, receivers + world.rank() % senders, 0).map(drop),
    }
};

const HALOS: Work = |world, buffer| {
    let width = HUGE / 4;
    let mut halo = Grid::new(world, [width * world.size()], [true])?.halo(width, Stencil::Star)?;
    loop {
        halo.exchange(&mut buffer[..3 * width])?;
    }
};

/// The others wait for the last rank, which stays away for longer than it takes them to notice.
const WAITING: Work = |world, _| {
    if world.rank() == world.size() - 1 {
        thread::sleep(2 * LINK_TIMEOUT);
    }
    barriers(world)
};

/// No rank is in a call while the link's time runs out.
const IDLE: Work = |world, _| {
    thread::sleep(2 * LINK_TIMEOUT);
    barriers(world)
};

/// One barrier may succeed after an outage, on what has come before it.
fn barriers(world: &Communicator) -> Result<()> {
    loop {
        world.barrier()?;
    }
}

fn with_short_link_timeout(job: Job) -> Job {
    let job = job.env("ALLCOMM_LINK_TIMEOUT", format!("{LINK_TIMEOUT:?}"));
    job.launcher_env("ALLCOMM_LINK_TIMEOUT", format!("{LINK_TIMEOUT:?}"))
        .deadline(Duration::from_secs(60))
}

/// Something that befalls the last host in the middle of some work.
#[derive(Clone, Copy)]
struct Outage {
    placement: &'static [usize],
    accidents: &'static [Accident],
    work: Work,
}

impl Outage {
    fn host(self) -> usize {
        self.placement[self.placement.len() - 1]
    }

    /// Works until the outage ends that, and returns the error.
    fn suffer(self, world: &Communicator, buffer: &mut Vec<u8>) -> Error {
        still_works(world);
        if world.rank() == 0 {
            thread::spawn(move || {
                thread::sleep(Duration::from_millis(fastrand::u64(100..400)));
                for accident in self.accidents {
                    accident.befall(self.host());
                }
                say(&format!("outage at {}", now()));
            });
        }
        loop {
            if let Err(error) = (self.work)(world, buffer) {
                return error;
            }
        }
    }

    /// Checks that each rank which is left soon has an error that blames the other side, and then exits with a failure.
    fn check(self) {
        let body = || {
            let world = allcomm::init_with(Config::new().timeout(None)).unwrap();
            let error = self.suffer(&world, &mut vec![0; HUGE]);
            let me = world.rank();
            let is_lost = |rank: usize| self.placement[rank] == self.host();
            let is_across = |&rank: &usize| is_lost(rank) != is_lost(me);
            let across = !error.ranks().is_empty() && error.ranks().iter().all(is_across);
            say(&format!("rank {me} got {:?} across={across}: {error}", error.kind()));
            say(&format!("noticed at {}", now()));
        };
        with_short_link_timeout(by_hand(self.placement)).test_outcome(body, |outcome| {
            let is_killed = self.accidents.contains(&Kill);
            for (rank, &host) in self.placement.iter().enumerate() {
                if !(is_killed && host == self.host()) {
                    outcome.assert_mentions(&format!("rank {rank} got PeerLeft across=true"));
                    assert_eq!(outcome.statuses[rank].code(), Some(1), "rank {rank}");
                }
            }
            let is_silent = self.accidents.contains(&Cut);
            outcome.assert_mentions(if is_silent {
                "within ALLCOMM_LINK_TIMEOUT"
            } else {
                "has died"
            });
            for noticed in times(outcome, "noticed at ") {
                assert_soon(outcome, noticed);
            }
        });
    }
}

/// The times that follow a `label` in a job's output.
fn times(outcome: &Outcome, label: &str) -> Vec<f64> {
    after(label, &outcome.stdout).map(|time| time.parse().unwrap()).collect()
}

#[track_caller]
fn assert_soon(outcome: &Outcome, time: f64) {
    let took = time - times(outcome, "outage at ")[0];
    assert!(took < NOTICED_WITHIN.as_secs_f64(), "it took {took:.1} s");
}

#[test]
#[ignore = "needs network namespaces"]
fn idle_hosts_one_is_killed_in_long_transfers() {
    Outage { placement: TWO_HOSTS, accidents: &[Kill], work: ALL_REDUCE }.check();
    Outage { placement: FOUR_HOSTS, accidents: &[Kill], work: MESSAGES }.check();
}

#[test]
#[ignore = "needs network namespaces"]
fn idle_hosts_a_link_is_cut_in_a_long_transfer() {
    Outage { placement: FOUR_HOSTS, accidents: &[Cut], work: ALL_REDUCE }.check();
}

#[test]
#[ignore = "needs network namespaces"]
fn idle_hosts_a_link_is_cut_while_ranks_wait() {
    Outage { placement: TWO_HOSTS, accidents: &[Cut], work: WAITING }.check();
}

/// Checks every kind of work on both placements.
fn check_all_work(accidents: &'static [Accident]) {
    for work in
        [ALL_REDUCE, BROADCAST, ALL_TO_ALL, STARTED_ALL_REDUCE, MESSAGES, HALOS, WAITING, IDLE]
    {
        for placement in [TWO_HOSTS, FOUR_HOSTS] {
            Outage { placement, accidents, work }.check();
        }
    }
}

#[test]
#[ignore = "needs network namespaces and a minute"]
fn heavy_idle_hosts_one_is_killed_in_any_work() {
    check_all_work(&[Kill]);
}

#[test]
#[ignore = "needs network namespaces and a minute"]
fn heavy_idle_hosts_a_link_is_cut_in_any_work() {
    check_all_work(&[Cut]);
}

#[test]
#[ignore = "needs network namespaces and a minute"]
fn heavy_idle_hosts_one_loses_power_in_any_work() {
    check_all_work(&[Cut, Kill]);
}

/// No rank makes a call, so it is for the launchers to notice.
#[test]
#[ignore = "needs network namespaces"]
fn idle_hosts_the_launchers_on_both_sides_of_a_cut_end_their_ranks() {
    let outage = Outage {
        placement: &[0, 1],
        accidents: &[Cut],
        work: |_, _| {
            compute(());
            Ok(())
        },
    };
    let body = || drop(outage.suffer(&allcomm::init().unwrap(), &mut Vec::new()));
    with_short_link_timeout(ucx_job(outage.placement).mostly_idle()).test_outcome(
        body,
        |outcome| {
            assert!(
                outcome.statuses.iter().all(|status| !status.success()),
                "{:?}",
                outcome.statuses
            );
            assert_soon(outcome, now());
        },
    );
}

#[test]
#[ignore = "needs network namespaces"]
fn idle_hosts_a_short_cut_does_no_harm() {
    by_hand(&[0, 1]).test(|| {
        let world = allcomm::init().unwrap();
        let mut values = vec![1u8; HUGE];
        thread::scope(|scope| {
            if world.rank() == 0 {
                Cut.befall(1);
                scope.spawn(|| {
                    thread::sleep(Duration::from_secs(1));
                    Heal.befall(1);
                });
            }
            world.all_reduce_in_place(&mut values, Op::Sum).unwrap();
        });
        assert!(values == vec![2; HUGE]);
    });
}

/// Cuts a link in the middle of some `work`, and heals it once the ranks have given up and have their buffers back.
fn no_byte_comes_late(job: Job, work: Work) {
    const MARK: u8 = 0xA5;
    /// TCP has been retransmitting at doubling intervals, so its next attempt comes within this time.
    const RETRANSMISSION: Duration = LINK_TIMEOUT.saturating_mul(2);
    let body = || {
        let world = allcomm::init().unwrap();
        let alone = world.split(world.rank(), 0).unwrap();
        let mut buffer = vec![0; HUGE];
        let error =
            Outage { placement: &[0, 1], accidents: &[Cut], work }.suffer(&world, &mut buffer);
        buffer.fill(MARK);
        if world.rank() == 0 {
            // The other side gives up within a moment of this one.
            thread::sleep(LINK_TIMEOUT / 2);
            Heal.befall(1);
        }
        for _ in 0..100 {
            // A call gives UCX the chance to read what has come.
            let _ = alone.try_probe(None, None);
            thread::sleep(RETRANSMISSION / 100);
        }
        let intact = buffer == vec![MARK; HUGE];
        say(&format!("rank {} has its buffer, intact={intact}, after: {error}", world.rank()));
    };
    job.test_outcome(body, |outcome| {
        outcome.assert_mentions("rank 0 has its buffer, intact=true");
        outcome.assert_mentions("rank 1 has its buffer, intact=true");
        outcome.assert_failure();
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn idle_hosts_no_byte_comes_late_over_a_link_that_has_healed() {
    no_byte_comes_late(with_short_link_timeout(by_hand(&[0, 1])), MESSAGES);
}

#[test]
#[ignore = "needs network namespaces and a minute"]
fn heavy_idle_hosts_no_byte_comes_late_in_any_work_whichever_timeout_ends_it() {
    for work in [MESSAGES, ALL_REDUCE, BROADCAST, ALL_TO_ALL, STARTED_ALL_REDUCE, HALOS] {
        no_byte_comes_late(with_short_link_timeout(by_hand(&[0, 1])), work);
        let patient = by_hand(&[0, 1]).env("ALLCOMM_LINK_TIMEOUT", "10min");
        no_byte_comes_late(patient.env("ALLCOMM_TIMEOUT", format!("{LINK_TIMEOUT:?}")), work);
    }
}

/// Rank 0 runs the store, and leaves first.
#[test]
#[ignore = "needs network namespaces"]
fn idle_hosts_a_rank_that_exits_in_order_leaves_the_others_working() {
    for job in [by_hand(&[0, 1, 2]), ucx_job(&[0, 1, 2]).mostly_idle()] {
        with_short_link_timeout(job).test(|| {
            let world = allcomm::init().unwrap();
            let Some(rest) = world.subset(&[1, 2]).unwrap() else {
                return (0..1000).try_for_each(|number| world.send(&[number; 500], 1, 0)).unwrap();
            };
            thread::sleep(LINK_TIMEOUT / 2);
            if world.rank() == 1 {
                for number in 0..1000 {
                    assert_eq!(world.receive_vec::<i32>(0, Some(0)).unwrap().0, [number; 500]);
                }
            }
            let words = ["rank 0 dropped its communicator"];
            fails(world.receive(&mut [0], 0, 0), PeerLeft, &words);
            still_works(&rest);
        });
    }
}
