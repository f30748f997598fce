//! Jobs across nodes that have no MPI. `faults` has the faults of single ranks there.

mod outages;
mod start;
mod strays;

use std::time::Duration;

use allcomm::Config;
use allcomm_launch::{Job, STORE_PORT, Starter, host_address};

use crate::common::{lend_ranks, ucx_job};
use crate::{faults, groups, halo, point_to_point, random_halos, request, wildcards};

/// A job that no launcher watches, so each rank ends by itself. The ranks meet in a store that rank 0 runs.
fn by_hand(placement: &[usize]) -> Job {
    let mut job = Job::new(placement.len()).started_by(Starter::Nobody).hosts(placement);
    for rank in 0..placement.len() {
        job = job.rank_env(rank, "RANK", rank.to_string());
    }
    job.env("WORLD_SIZE", placement.len().to_string())
        .env("MASTER_ADDR", host_address(placement[0]).to_string())
        .env("MASTER_PORT", STORE_PORT.to_string())
        .env("ALLCOMM_TOKEN", "open sesame")
        .mostly_idle()
}

/// Runs the tests of messages, halos, groups and started calls on five ranks.
fn other_modules_tests_pass(job: Job) {
    let tests = [
        point_to_point::PORTABLE,
        wildcards::PORTABLE,
        faults::lost::PORTABLE,
        request::PORTABLE,
        groups::PORTABLE,
        halo::PORTABLE,
        random_halos::PORTABLE,
    ];
    job.env("ALLCOMM_TIMEOUT", "60s")
        .test(|| lend_ranks(allcomm::init().unwrap(), &tests.concat()));
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_in_two_pass_the_tests_of_messages_halos_groups_and_requests() {
    other_modules_tests_pass(ucx_job(&[0, 1, 1, 0, 0]));
}

#[test]
#[ignore = "needs network namespaces and a minute"]
fn heavy_hosts_in_four_and_in_one_pass_the_tests_of_messages_halos_groups_and_requests() {
    other_modules_tests_pass(ucx_job(&[0, 1, 2, 3, 0]));
    other_modules_tests_pass(ucx_job(&[0; 5]));
}

/// Only MPI has a barrier of its own, so here the comparison of calls must stay on.
#[test]
#[ignore = "needs network namespaces"]
fn hosts_meet_in_a_barrier_even_with_checks_off() {
    ucx_job(&[0, 1]).test(|| {
        // SAFETY: the ranks make the same calls.
        let world = allcomm::init_with(unsafe { Config::new().unchecked() }).unwrap();
        world.barrier().unwrap();
        if world.rank() == 0 {
            let mut barrier = world.start_barrier();
            assert!(!barrier.wait_timeout(Duration::from_millis(100)).unwrap());
            world.send(&[0], 1, 0).unwrap();
            barrier.wait().unwrap();
        } else {
            world.receive(&mut [0], 0, 0).unwrap();
            world.barrier().unwrap();
        }
    });
}
