//! `allcomm check` and `allcomm info`, under the launcher.

use std::process::Command;

use allcomm::Config;
use allcomm_cli::check::{Scope, Verdict, check};
use allcomm_cli::ranks::Ranks;
use allcomm_launch::{Job, Outcome, mpi_crawls};
use allcomm_sim::Sim;

/// Runs the program with no GPU in sight, so that the outcome is the same on every machine.
fn allcomm(ranks: usize, arguments: &[&str]) -> Outcome {
    Job::new(ranks).env("CUDA_VISIBLE_DEVICES", "").run(env!("CARGO_BIN_EXE_allcomm"), arguments)
}

#[test]
fn host_routes_pass_and_device_routes_are_skipped() {
    for ranks in [1, 2, 3, 5] {
        let outcome =
            allcomm(ranks, if mpi_crawls(ranks) { &["check", "--quick"] } else { &["check"] });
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
fn a_check_that_ran_nothing_says_so() {
    let outcome = allcomm(2, &["check", "--memory", "device"]);
    outcome.assert_success();
    let last = outcome.stdout.lines().last().unwrap();
    assert!(last.starts_with("Nothing was checked") && last.contains("--require-gpu"), "{last}");
}

#[test]
fn requiring_a_gpu_fails_without_one() {
    let outcome = allcomm(2, &["check", "--memory", "device", "--require-gpu"]);
    outcome.assert_failure();
    outcome.assert_mentions("FAILED   device staged over shm: --require-gpu was given, but ");
    outcome.assert_mentions("0 passed, 4 failed, 0 skipped");

    let outcome = allcomm(1, &["check", "--memory", "host", "--require-gpu"]);
    outcome.assert_failure();
    outcome.assert_mentions("contradicts");
}

#[test]
fn staged_and_ipc_pass_on_a_simulated_gpu() {
    for ranks in [1, 2, 3].into_iter().filter(|&ranks| ranks < 3 || !mpi_crawls(ranks)) {
        Job::new(ranks).test(|| {
            let config = Config::new().open_device(Sim::sharing(ranks as u64).device());
            let report =
                check(&config, Scope { staged: true, ipc: true, ..Scope::default() }).unwrap();
            assert_eq!(report.verdicts().count(), if ranks == 1 { 10 } else { 8 });
            for (title, verdict) in report.verdicts() {
                assert!(matches!(verdict, Verdict::Passed { .. }), "{title}: {verdict:?}");
            }
        });
    }
}

/// Runs the program with no launcher and no GPU. Gives its success, and all that it printed.
fn alone(line: &str, variables: &[(&str, &str)]) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allcomm"));
    command.args(line.split(' ')).env("CUDA_VISIBLE_DEVICES", "").envs(variables.iter().copied());
    // Neither Open MPI nor MPICH can start with these.
    command.env("OMPI_MCA_pml", "absent").env("MPIR_CVAR_DEFAULT_THREAD_LEVEL", "absent");
    let output = command.output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn threads_pass_the_same_checks_with_no_mpi() {
    for (ranks, more) in [(1, " --quick"), (2, ""), (5, " --quick")] {
        let (succeeded, text) = alone(&format!("check --threads {ranks}{more}"), &[]);
        assert!(succeeded, "{text}");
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
    // Three nodes in one group, and five, of which one goes through a proxy.
    for (threads, per_node) in [(9, 3), (20, 4)] {
        let config = Config::new().ranks_per_node(per_node);
        let ranks = Ranks { threads: Some(threads) };
        let report =
            check(&config, Scope { host: true, quick: true, ranks, ..Scope::default() }).unwrap();
        assert_eq!(report.verdicts().filter(|it| it.0.to_string().contains("shm+mpi")).count(), 4);
        for (title, verdict) in report.verdicts() {
            assert!(matches!(verdict, Verdict::Passed { .. }), "{title}: {verdict:?}");
        }
    }
}

#[test]
fn threads_fail_with_the_reason() {
    for (line, variables, reason) in [
        ("--threads 0", &[][..], "from 1 to 1024"),
        ("--threads 1025", &[], "from 1 to 1024"),
        ("--threads -2", &[], "from 1 to 1024"),
        ("--threads many", &[], "from 1 to 1024"),
        ("--threads 2 --memory device --require-gpu", &[], "0 passed, 4 failed"),
        ("--threads 2", &[("ALLCOMM_TIMEOUT", "soon")], "ALLCOMM_TIMEOUT"),
    ] {
        let (succeeded, text) = alone(&format!("check {line}"), variables);
        assert!(!succeeded && text.contains(reason), "{line}: {text}");
    }
}

#[test]
fn threads_are_refused_under_a_launcher() {
    let outcome = allcomm(2, &["check", "--threads", "2"]);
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
        for (title, verdict) in report.verdicts() {
            assert!(matches!(verdict, Verdict::Passed { .. }), "{title}: {verdict:?}");
        }
    }
}

#[test]
fn info_names_the_routes_and_says_why() {
    let outcome = allcomm(2, &["info"]);
    outcome.assert_success();
    outcome.assert_mentions("shm: all ranks are on one node");
    outcome.assert_mentions("device arrays  none: ");
}

/// Reproducible passes are held to the bits of a serial fold, so all placements give the same bits.
fn passes_across_hosts(placement: &[usize], lines: &[&str]) {
    let job = Job::new(placement.len()).hosts(placement);
    let outcome = job.run(env!("CARGO_BIN_EXE_allcomm"), &["check", "--memory", "host", "--quick"]);
    outcome.assert_success();
    lines.iter().for_each(|line| outcome.assert_mentions(line));
}

const BOTH_ROUTES: &[&str] =
    &["passed   host shm+mpi, tiny chunks, reproducible", "8 passed, 0 failed, 0 skipped"];

#[test]
#[ignore = "needs network namespaces"]
fn hosts_in_an_uneven_placement_pass() {
    passes_across_hosts(&[0, 0, 0, 1, 1], BOTH_ROUTES);
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_in_an_interleaved_placement_pass() {
    passes_across_hosts(&[0, 1, 2, 1, 0], BOTH_ROUTES);
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_that_meet_in_a_group_out_of_order_pass() {
    passes_across_hosts(&[0, 1, 1, 0], BOTH_ROUTES);
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_with_one_rank_each_pass() {
    passes_across_hosts(&[0, 1, 2], &["3 rank(s) on 3 node(s)", "4 passed, 0 failed, 1 skipped"]);
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_pass_staged_on_simulated_gpus() {
    Job::new(4).hosts(&[0, 1, 0, 0]).test(|| {
        let config = Config::new().open_device(Sim::new(4).device());
        let report =
            check(&config, Scope { staged: true, quick: true, ..Scope::default() }).unwrap();
        assert_eq!(report.verdicts().count(), 8);
        for (title, verdict) in report.verdicts() {
            assert!(matches!(verdict, Verdict::Passed { .. }), "{title}: {verdict:?}");
        }
    });
}
