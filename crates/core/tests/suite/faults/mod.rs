//! The guarantees of `docs/errors.md`, on every route that needs no GPU.

mod device;
pub mod fatal;
mod gone;
pub mod lost;
mod mismatch;
mod refused;
mod stage;
mod table;

use std::io::Write;

use allcomm::{Config, ErrorKind, Route};
use allcomm_launch::{Flavor, Job, Launcher, in_rank};
use stage::{HOSTS, ONE_NODE, SOCKETS, Stage, UCX};

use crate::common::{fails, limits};

/// Makes a module of tests for each fault, which run it on the stages that a function picks.
macro_rules! everywhere {
    ($($name:ident => $fault:ident on $pick:ident,)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn mpi_idle_on_one_node() {
                table::$fault.check(&$pick(ONE_NODE));
            }

            #[test]
            #[ignore = "needs network namespaces"]
            fn mpi_idle_hosts_uneven_and_interleaved() {
                table::$fault.check(&$pick(HOSTS));
            }
        }
    )*};
}

everywhere! {
    returns_early => RETURNS_EARLY on all,
    exits => EXITS on all,
    drops_and_computes => DROPS_AND_COMPUTES on all,
    panics => PANICS on all,
    panics_while_others_compute => PANICS_WHILE_OTHERS_COMPUTE on all,
    panics_in_a_universe => PANICS_IN_A_UNIVERSE on all,
    stuck => STUCK on all,
    stopped_in_a_universe => STOPPED_IN_A_UNIVERSE on all,
    stopped_in_a_call => STOPPED_IN_A_CALL on all,
    late => LATE on all,
    killed => KILLED on all,
    killed_unseen => KILLED_UNSEEN on all,
    launcher_killed => LAUNCHER_KILLED on all,
    unchecked_and_stuck => UNCHECKED_AND_STUCK on through_mpi,
    unchecked_bad_argument => UNCHECKED_BAD_ARGUMENT on through_mpi,
}

/// Makes tests of each fault with no MPI. Ordinary runs take the one stage that is named, and heavy ones all.
macro_rules! under_our_launcher {
    ($($name:ident => $fault:ident at $index:literal,)*) => {$(
        mod $name {
            use super::*;

            #[test]
            #[ignore = "needs network namespaces"]
            fn idle_hosts_over_ucx() {
                table::$fault.check(&[UCX[$index]]);
            }

            #[test]
            #[ignore = "needs network namespaces and a minute"]
            fn heavy_idle_hosts_on_every_stage() {
                table::$fault.check(&[SOCKETS, UCX].concat());
            }
        }
    )*};
}

under_our_launcher! {
    run_returns_early => RETURNS_EARLY at 0,
    run_exits => EXITS at 1,
    run_drops_and_computes => DROPS_AND_COMPUTES at 1,
    run_panics => PANICS at 1,
    run_panics_while_others_compute => PANICS_WHILE_OTHERS_COMPUTE at 0,
    run_stuck => STUCK at 0,
    run_stopped => STOPPED at 1,
    run_stopped_in_a_call => STOPPED_IN_A_CALL at 0,
    run_late => LATE at 1,
    run_killed => KILLED at 0,
    run_killed_unseen => KILLED_AND_NOTICED_AT_ONCE at 0,
    run_killed_with_a_child => KILLED_WITH_A_CHILD at 1,
    run_launcher_killed => LAUNCHER_KILLED at 0,
}

#[test]
fn idle_faults_on_one_node_over_sockets() {
    for fault in [table::RETURNS_EARLY, table::PANICS, table::STOPPED, table::KILLED_WITH_A_CHILD] {
        fault.check(&SOCKETS[..1]);
    }
}

fn all(stages: &[Stage]) -> Vec<Stage> {
    stages.to_vec()
}

/// The stages where the check can be turned off.
fn through_mpi(stages: &[Stage]) -> Vec<Stage> {
    let uses_mpi = |stage: &Stage| matches!(stage.route, Route::Mpi | Route::ShmMpi);
    stages.iter().copied().filter(uses_mpi).collect()
}

/// The faults that a job survives, which can share a launch.
fn refusals(stages: &[Stage]) {
    for &stage in stages {
        stage.job().test(|| {
            let rank = stage.join(Config::new()).unwrap();
            let me = rank.world.rank();
            refused::no_memory(stage, me, 1);
            mismatch::every_kind(&rank);
            for culprit in 0..3 {
                refused::bad_argument(&rank, culprit);
            }
            refused::no_gpu(stage, me, 2);
            refused::differing_settings(stage, me, 2);
            refused::no_shared_memory(stage, me);
            refused::check_off(stage);
            rank.works();
        });
    }
}

#[test]
fn mpi_refusals_on_one_node() {
    refusals(ONE_NODE);
}

#[test]
#[ignore = "needs network namespaces"]
fn mpi_hosts_refusals() {
    refusals(HOSTS);
}

#[test]
fn refusals_over_sockets() {
    refusals(&SOCKETS[..1]);
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_refusals_over_ucx() {
    refusals(&UCX[1..]);
}

fn without_ptrace(stages: &[Stage]) {
    for &stage in stages {
        // Otherwise UCX turns to TCP for long messages, and MPICH 4.0 then hangs in finalize.
        stage.job().env("UCX_TLS", "self,sysv").mostly_idle().test(|| {
            limits::forbid_ptrace();
            stage.join(Config::new()).unwrap().works();
            // Only now, because some MPI libraries open each other's files in `/proc` as they start.
            limits::forbid_inspection();
            stage.join(Config::new()).unwrap().works();
        });
    }
}

#[test]
fn mpi_without_ptrace_on_one_node() {
    without_ptrace(ONE_NODE);
}

#[test]
#[ignore = "needs network namespaces"]
fn mpi_hosts_without_ptrace() {
    without_ptrace(HOSTS);
}

#[test]
#[ignore = "needs network namespaces"]
fn mpi_hosts_whose_dev_shm_is_smaller_than_the_arrays() {
    let one_host = ONE_NODE.iter().map(|&stage| Stage { hosts: &[0, 0, 0], ..stage });
    for stage in one_host.chain([HOSTS[0]]) {
        stage.job().test(|| {
            assert_eq!(limits::shm_size(), 64 << 20);
            let rank = stage.join(Config::new()).unwrap();
            assert_eq!(rank.make(stage.call(17 << 20)).value, Some(stage.ranks() as u8));
            assert_eq!(rank.world.stats().last_route(), Some(stage.route));
        });
    }
}

#[test]
fn mpi_idle_shared_memory_shows_a_death_that_the_launcher_misses() {
    table::KILLED_AND_NOTICED_AT_ONCE.check(&ONE_NODE[..1]);
}

#[test]
fn mpi_one_ranks_variable_is_different_or_bad() {
    let job = Job::new(3).rank_env(1, "ALLCOMM_TIMEOUT", "soon");
    job.rank_env(2, "ALLCOMM_REPRODUCIBLE", "1").mostly_idle().test(|| {
        let timeout = Config::new().timeout(None);
        let me = allcomm::init_with(timeout.clone().reproducible(false)).unwrap().rank();
        let cause = r#"ALLCOMM_TIMEOUT is "soon""#;
        refused::one_fails(allcomm::init(), me, 1, ErrorKind::InvalidArgument, cause);
        let words =
            ["rank 2 passed ALLCOMM_REPRODUCIBLE=1, ranks 0-1 passed ALLCOMM_REPRODUCIBLE=0"];
        assert_eq!(fails(allcomm::init_with(timeout), ErrorKind::Mismatch, &words).ranks(), [2]);
    });
}

#[test]
fn mpi_the_other_mpis_launcher_is_named() {
    let mut job = Job::new(2).mostly_idle();
    if !in_rank() {
        let other = match Launcher::find().unwrap().flavor() {
            Flavor::OpenMpi => Flavor::Mpich,
            Flavor::Mpich => Flavor::OpenMpi,
        };
        let Some(launcher) = Launcher::of(other) else {
            // The harness would swallow `eprintln!`.
            let why = format!("SKIPPED the other MPI's launcher: {other} is not installed\n");
            return std::io::stderr().write_all(why.as_bytes()).unwrap();
        };
        job = job.launcher(launcher);
    }
    job.test(|| {
        for _ in 0..2 {
            fails(allcomm::init(), ErrorKind::Mpi, &["started 2 ranks", "that MPI's own launcher"]);
        }
    });
}
