//! `init`: its variables, MPI's thread level, and calls from several threads.

use std::thread;

use allcomm::ErrorKind::Mismatch;
use allcomm_launch::Job;

use crate::common::{fails, still_works};

#[test]
fn mpi_a_misspelt_variable_is_named() {
    let body = || still_works(&allcomm::init().unwrap());
    Job::new(2).env("ALLCOMM_TIMOUT", "1s").test_outcome(body, |outcome| {
        outcome.assert_success();
        outcome.assert_mentions(
            "ALLCOMM_TIMOUT is not a setting, and is ignored; the nearest is ALLCOMM_TIMEOUT",
        );
    });
}

#[test]
fn mpi_the_thread_level_can_be_lowered() {
    Job::new(2).env("ALLCOMM_THREAD_LEVEL", "Funneled").test(|| {
        let world = allcomm::init().unwrap();
        assert_eq!(mpi::environment::threading_support(), mpi::Threading::Funneled);
        let info = world.info().unwrap().to_string();
        assert!(info.contains("MPI_THREAD_FUNNELED"), "{info}");
        still_works(&world);
    });
}

fn init_on(name: &str) -> allcomm::Result<allcomm::Communicator> {
    thread::Builder::new().name(name.into()).spawn(|| allcomm::init()).unwrap().join().unwrap()
}

#[test]
fn mpi_calls_that_cross_between_threads_are_refused() {
    Job::new(2).test(|| {
        let me = allcomm::init().unwrap().rank();
        still_works(&init_on("same").unwrap());
        let words = [r#"on thread "left""#, r#"a different thread, "right""#, "--test-threads=1"];
        assert_eq!(fails(init_on(["left", "right"][me]), Mismatch, &words).ranks(), [0, 1]);
        still_works(&init_on("another").unwrap());
    });
}

#[test]
fn mpi_a_second_thread_that_looks_like_the_first_is_refused_and_fails_the_job() {
    let body = || {
        let first = init_on("worker").unwrap();
        let words = [r#"two threads named "worker""#];
        fails(init_on("worker"), Mismatch, &words);
        fails(first.barrier(), Mismatch, &words);
        println!("both were refused");
    };
    Job::new(2).test_outcome(body, |outcome| {
        outcome.assert_failure();
        outcome.assert_mentions("both were refused");
        outcome.assert_mentions("an earlier communicator may have mixed up threads");
    });
}
