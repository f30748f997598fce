//! Jobs under the real launcher. The ranks learn who they are from its variables, not from MPI.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::ExitStatusExt;
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;
use std::{env, fs, process, thread};

use allcomm_launch::{Accident, Job, Starter, host_address, own_rank};

fn panic_text(action: impl FnOnce()) -> String {
    *panic::catch_unwind(AssertUnwindSafe(action)).unwrap_err().downcast().unwrap()
}

#[test]
fn mpi_each_launch_runs_only_its_own_body() {
    for ranks in [1, 2, 5] {
        Job::new(ranks).test_outcome(
            || println!("one of {ranks}"),
            |outcome| {
                outcome.assert_success();
                assert_eq!(outcome.stdout.matches("one of").count(), ranks);
                assert_eq!(outcome.stdout.matches(&format!("one of {ranks}")).count(), ranks);
            },
        );
    }
}

#[test]
fn mpi_variables_reach_the_right_ranks() {
    Job::new(3).rank_env(1, "WORD", "its own").env("WORD", "a b='c'").test(|| {
        assert_eq!(env::var("WORD").unwrap(), ["a b='c'", "its own", "a b='c'"][own_rank()]);
    });
}

#[test]
fn mpi_a_wrapper_goes_before_the_program() {
    Job::new(1)
        .wrap(&["echo", "before"])
        .run("program", &["after"])
        .assert_mentions("before program after");
}

#[test]
fn mpi_a_panic_fails_the_job() {
    Job::new(2).test_outcome(
        || assert!(own_rank() == 0, "out of luck"),
        |outcome| {
            outcome.assert_failure();
            outcome.assert_mentions("out of luck");
        },
    );
}

#[test]
fn mpi_leaving_early_is_not_a_pass() {
    let text = panic_text(|| {
        Job::new(2).test(|| {
            if own_rank() == 1 {
                process::exit(0);
            }
        });
    });
    assert!(text.contains("only 1 of 2 ranks"), "{text}");
}

/// Runs ranks that say who they are and then stop, and checks that the deadline ends them.
fn check_deadline(job: Job, ranks: usize) {
    let job = job.deadline(Duration::from_secs(4)).mostly_idle();
    let text = panic_text(|| drop(job.run("sh", &["-c", "echo process $$; kill -STOP $$"])));
    assert!(text.contains("passed its deadline"), "{text}");
    let ids: Vec<_> = text.lines().filter_map(|line| line.strip_prefix("process ")).collect();
    assert_eq!(ids.len(), ranks, "{text}");
    for id in ids {
        let stat = fs::read_to_string(format!("/proc/{id}/stat")).unwrap_or_default();
        assert!(stat.is_empty() || stat.contains(") Z "), "a rank survived: {stat}");
    }
}

#[test]
fn mpi_idle_the_deadline_ends_stopped_ranks() {
    check_deadline(Job::new(2), 2);
}

#[test]
#[ignore = "needs network namespaces"]
fn mpi_idle_hosts_are_reached_by_the_deadline() {
    check_deadline(Job::new(2).hosts(&[0, 1]), 2);
}

#[test]
#[ignore = "needs network namespaces"]
fn mpi_hosts_follow_the_placement() {
    for placement in [&[0, 0, 1, 1][..], &[0, 1, 0, 1, 2], &[1, 0, 0]] {
        Job::new(placement.len()).hosts(placement).env("WORD", "everywhere").test(|| {
            let name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
            assert!(name.trim().ends_with(&format!("host{}", placement[own_rank()])), "{name}");
            assert_eq!(env::var("WORD").unwrap(), "everywhere");
        });
    }
}

#[test]
fn a_test_without_the_tag_may_not_start_a_job() {
    let text = panic_text(|| drop(Job::new(1).run("true", &[])));
    assert!(text.contains("must begin with `mpi_`"), "{text}");
}

#[test]
#[ignore = "needs network namespaces"]
fn idle_hosts_can_be_cut_off_in_silence_and_healed_and_killed() {
    const PORT: u16 = 7000;
    const MOMENT: Duration = Duration::from_millis(300);
    let echo = || {
        let (stream, _) = TcpListener::bind((host_address(1), PORT)).unwrap().accept().unwrap();
        let _ = std::io::copy(&mut &stream, &mut &stream);
    };
    let suffer = || {
        let mut stream = loop {
            match TcpStream::connect((host_address(1), PORT)) {
                Ok(stream) => break stream,
                Err(_) => thread::sleep(MOMENT / 10),
            }
        };
        Accident::Cut.befall(1);
        stream.write_all(b"!").unwrap();
        stream.set_read_timeout(Some(MOMENT)).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        Accident::Heal.befall(1);
        stream.set_read_timeout(None).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 1);
        Accident::Kill.befall(1);
    };
    let job = Job::new(2).started_by(Starter::Nobody).hosts(&[0, 1]).mostly_idle();
    job.test_outcome(
        || if own_rank() == 0 { suffer() } else { echo() },
        |outcome| {
            assert!(outcome.statuses[0].success());
            assert_eq!(outcome.statuses[1].signal(), Some(libc::SIGKILL));
        },
    );
}
