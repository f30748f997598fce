//! `init`: its variables, MPI's thread level, and calls from several threads.

mod common;

use std::thread;

use allcomm::ErrorKind::Mismatch;
use allcomm_launch::Job;
use common::{fails, still_works};

#[test]
fn the_variable_does_not_turn_the_check_off() {
    let body = || {
        let (world, mut bytes) = (allcomm::init().unwrap(), vec![7u8; 1 << 20]);
        let len = if world.rank() == 0 { bytes.len() } else { 100 };
        bytes.fill(world.rank() as u8);
        fails(world.broadcast(&mut bytes[..len], 0), Mismatch, &["100 x u8"]);
        assert!(bytes.iter().all(|&byte| byte == world.rank() as u8));
    };
    let job = Job::new(2).env("ALLCOMM_CHECK", "0").env("ALLCOMM_HOST_ROUTE", "mpi");
    job.env("ALLCOMM_TIMOUT", "1s").test_outcome(body, |outcome| {
        outcome.assert_success();
        outcome.assert_mentions("ALLCOMM_CHECK=0 is ignored");
        outcome.assert_mentions(
            "ALLCOMM_TIMOUT is not a setting, and is ignored; the nearest is ALLCOMM_TIMEOUT",
        );
    });
}

#[test]
fn the_thread_level_can_be_lowered() {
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
fn calls_that_cross_between_threads_draw_a_warning_and_then_an_error() {
    let body = || {
        let me = allcomm::init().unwrap().rank();
        still_works(&init_on("same").unwrap());
        // Until each rank has made the other's call too, they may just name their threads differently.
        init_on(["left", "right"][me]).unwrap();
        let words = ["from a different thread", "--test-threads=1"];
        assert_eq!(fails(init_on(["right", "left"][me]), Mismatch, &words).ranks(), [0, 1]);
    };
    Job::new(2).test_outcome(body, |outcome| {
        outcome.assert_success();
        outcome.assert_mentions(
            r#"init on thread "left" of rank 0 may have met other threads' calls"#,
        );
    });
}
