//! `allcomm check` and `allcomm info`.

use allcomm::Config;
use allcomm_cli::check::{Report, Scope, Verdict, check};
use allcomm_cli::ranks::Ranks;
use allcomm_launch::{Job, mpi_crawls};
use allcomm_sim::Sim;

use crate::program::{command, launch, run_without_mpi, without_gpu, yielding};

#[track_caller]
fn assert_all_passed(report: &Report) {
    for (title, verdict) in report.verdicts() {
        assert!(matches!(verdict, Verdict::Passed { .. }), "{title}: {verdict:?}");
    }
}

#[test]
fn mpi_host_routes_pass_and_device_routes_are_skipped() {
    for ranks in [1, 2, 3, 5] {
        let outcome = if mpi_crawls(ranks) {
            launch(yielding(without_gpu(ranks)), "check --quick")
        } else {
            launch(without_gpu(ranks), "check")
        };
        outcome.assert_success();
        outcome.assert_mentions(&format!("{ranks} rank(s) on 1 node(s)"));
        outcome.assert_mentions("passed   host shm, tiny chunks");
        outcome.assert_mentions("passed   host mpi, default chunks, reproducible");
        outcome.assert_mentions("SKIPPED  device nccl: ");
        outcome.assert_mentions("6 passed, 0 failed, 4 skipped");
        assert!(!outcome.stdout.contains("Nothing was checked"), "{}", outcome.stdout);
    }
}

#[test]
fn mpi_a_check_that_ran_nothing_says_so() {
    let outcome = launch(without_gpu(2), "check --memory device");
    outcome.assert_success();
    let last = outcome.stdout.lines().last().unwrap();
    assert!(last.starts_with("Nothing was checked") && last.contains("--require-gpu"), "{last}");
}

#[test]
fn mpi_a_check_fails_without_a_required_gpu() {
    let outcome = launch(without_gpu(2), "check --memory device --require-gpu");
    outcome.assert_failure();
    outcome.assert_mentions("FAILED   device staged over shm: --require-gpu was given, but ");
    outcome.assert_mentions("0 passed, 4 failed, 0 skipped");

    let outcome = launch(without_gpu(1), "check --memory host --require-gpu");
    outcome.assert_failure();
    outcome.assert_mentions("contradicts");
}

#[test]
fn mpi_staged_and_ipc_pass_on_a_simulated_gpu() {
    let most_ranks = if mpi_crawls(3) { 2 } else { 3 };
    for ranks in 1..=most_ranks {
        Job::new(ranks).test(|| {
            let config = Config::new().open_device(Sim::sharing(ranks as u64).device());
            let scope = Scope { staged: true, ipc: true, ..Scope::default() };
            let report = check(&config, scope).unwrap();
            assert_eq!(report.verdicts().count(), if ranks == 1 { 10 } else { 8 });
            assert_all_passed(&report);
        });
    }
}

#[test]
fn threads_pass_the_same_checks_with_no_launcher() {
    for (ranks, options) in [(1, " --quick"), (2, ""), (5, " --quick")] {
        let outcome = run_without_mpi(&mut command(&format!("check --threads {ranks}{options}")));
        outcome.assert_success();
        let text = outcome.output();
        for words in [
            &format!("{ranks} rank(s) on 1 node(s), as threads"),
            "passed   host shm, tiny chunks",
            "passed   host mpi, default chunks, reproducible",
            "6 passed, 0 failed, 4 skipped",
        ] {
            assert_eq!(text.matches(words).count(), 1, "{words}: {text}");
        }
    }
}

#[test]
fn threads_pass_on_pretend_nodes_that_meet_in_groups() {
    // Three nodes form one group. Of five, one goes through a proxy.
    for (threads, per_node) in [(9, 3), (20, 4)] {
        let config = Config::new().ranks_per_node(per_node);
        let ranks = Ranks { threads: Some(threads) };
        let scope = Scope { host: true, quick: true, ranks, ..Scope::default() };
        let report = check(&config, scope).unwrap();
        assert_eq!(report.verdicts().filter(|(title, _)| title.contains("shm+mpi")).count(), 4);
        assert_all_passed(&report);
    }
}

#[test]
fn threads_fail_with_the_reason() {
    for (arguments, reason) in [
        ("--threads 0", "from 1 to 1024"),
        ("--threads 1025", "from 1 to 1024"),
        ("--threads -2", "from 1 to 1024"),
        ("--threads many", "from 1 to 1024"),
        ("--threads 2 --memory device --require-gpu", "0 passed, 4 failed"),
    ] {
        let outcome = run_without_mpi(&mut command(&format!("check {arguments}")));
        outcome.assert_failure();
        outcome.assert_mentions(reason);
    }
    let outcome = run_without_mpi(command("check --threads 2").env("ALLCOMM_TIMEOUT", "soon"));
    outcome.assert_failure();
    outcome.assert_mentions("ALLCOMM_TIMEOUT");
}

#[test]
fn mpi_a_launcher_and_threads_are_refused_together() {
    let outcome = launch(without_gpu(2), "check --threads 2");
    outcome.assert_failure();
    assert_eq!(outcome.stderr.matches("drop either it or the launcher").count(), 1);
}

#[test]
fn threads_pass_staged_ipc_and_peer_on_a_simulated_gpu() {
    for threads in [1, 2, 3] {
        let config = Config::new().open_device(Sim::sharing(threads as u64).device());
        let ranks = Ranks { threads: Some(threads) };
        let quick = threads != 2;
        let scope = Scope { staged: true, ipc: true, quick, ranks, ..Scope::default() };
        let report = check(&config, scope).unwrap();
        assert_eq!(report.verdicts().count(), if threads == 1 { 10 } else { 12 });
        assert_all_passed(&report);
    }
}

#[test]
fn mpi_info_names_the_routes_and_says_why() {
    let outcome = launch(without_gpu(2), "info");
    outcome.assert_success();
    outcome.assert_mentions("shm: all ranks are on one node");
    outcome.assert_mentions("device arrays  none: ");
}

/// Reproducible passes are held to the bits of a serial fold, so all placements give the same bits.
fn assert_passes_across_hosts(placement: &[usize], lines: &[&str]) {
    let outcome = launch(Job::new(placement.len()).hosts(placement), "check --memory host --quick");
    outcome.assert_success();
    for line in lines {
        outcome.assert_mentions(line);
    }
}

const BOTH_ROUTES: &[&str] =
    &["passed   host shm+mpi, tiny chunks, reproducible", "8 passed, 0 failed, 0 skipped"];

#[test]
#[ignore = "needs network namespaces"]
fn mpi_hosts_in_an_uneven_placement_pass() {
    assert_passes_across_hosts(&[0, 0, 0, 1, 1], BOTH_ROUTES);
}

#[test]
#[ignore = "needs network namespaces"]
fn mpi_hosts_in_an_interleaved_placement_pass() {
    assert_passes_across_hosts(&[0, 1, 2, 1, 0], BOTH_ROUTES);
}

#[test]
#[ignore = "needs network namespaces"]
fn mpi_hosts_that_meet_in_a_group_out_of_order_pass() {
    assert_passes_across_hosts(&[0, 1, 1, 0], BOTH_ROUTES);
}

#[test]
#[ignore = "needs network namespaces"]
fn mpi_hosts_with_one_rank_each_pass() {
    let lines = ["3 rank(s) on 3 node(s)", "4 passed, 0 failed, 1 skipped"];
    assert_passes_across_hosts(&[0, 1, 2], &lines);
}

#[test]
#[ignore = "needs network namespaces"]
fn mpi_hosts_pass_staged_on_simulated_gpus() {
    Job::new(4).hosts(&[0, 1, 0, 0]).test(|| {
        let config = Config::new().open_device(Sim::new(4).device());
        let scope = Scope { staged: true, quick: true, ..Scope::default() };
        let report = check(&config, scope).unwrap();
        assert_eq!(report.verdicts().count(), 8);
        assert_all_passed(&report);
    });
}
