//! Every subcommand under `allcomm run`, on one node and on several.

use allcomm_launch::{Job, Outcome, TempFolder};
use serde_json::Value;

use crate::program::{command, launch, run, under_allcomm_run};

fn on_hosts(placement: &[usize]) -> Job {
    under_allcomm_run(placement.len()).hosts(placement)
}

#[track_caller]
fn succeed(job: Job, line: &str) -> Outcome {
    let outcome = launch(job, line);
    outcome.assert_success();
    outcome
}

/// Returns the rest of the line of `allcomm info` that has this `label`.
#[track_caller]
fn info_row<'a>(outcome: &'a Outcome, label: &str) -> &'a str {
    let row = outcome.stdout.lines().find_map(|line| line.strip_prefix(label));
    row.unwrap_or_else(|| panic!("there is no {label}: {}", outcome.stdout)).trim()
}

#[test]
fn run_passes_on_the_programs_arguments_and_its_status() {
    let mut command = command("run -np 2 sh -c");
    let outcome = run(command.args([r#"echo "$0 $WORLD_SIZE"; exit 3"#, "-np"]));
    assert_eq!(outcome.status.code(), Some(3), "{}", outcome.stderr);
    assert!(outcome.stdout.starts_with("-np 2\n"), "{}", outcome.stdout);
}

#[test]
fn a_check_passes_on_one_node() {
    let outcome = succeed(under_allcomm_run(3), "check --quick");
    for words in [
        "3 rank(s) on 1 node(s)\n",
        "passed   host shm, tiny chunks",
        "passed   host mpi, default chunks, reproducible",
        "6 passed, 0 failed, 4 skipped",
    ] {
        assert_eq!(outcome.stdout.matches(words).count(), 1, "{words}: {}", outcome.stdout);
    }
}

#[test]
fn a_failure_is_reported_once_and_fails_the_job() {
    for (line, text, status) in [
        ("check --memory device --require-gpu", "0 passed, 4 failed", 1),
        ("check --threads 2", "drop either it or the launcher", 1),
        ("bench all-reduce --memory device", "libcuda.so.1", 1),
        ("scan", "unrecognized subcommand", 2),
    ] {
        let outcome = launch(under_allcomm_run(3), line);
        let output = outcome.output();
        assert_eq!(outcome.status.code(), Some(status), "{line}: {output}");
        assert_eq!(
            output.lines().filter(|said| said.contains(text)).count(),
            1,
            "{line}: {output}"
        );
    }
}

#[test]
fn info_and_profile_work_on_one_node() {
    let outcome = succeed(under_allcomm_run(2), "info");
    assert!(info_row(&outcome, "transport").contains("Unix sockets"), "{}", outcome.stdout);
    outcome.assert_mentions("shm: all ranks are on one node");

    let folder = TempFolder::new().unwrap();
    let path = folder.path().display();
    let line = format!("profile --shape 100x90 --json {path}/json --trace {path}/trace");
    succeed(under_allcomm_run(2), &line).assert_mentions("times as long as the second");
}

/// Checks a benchmark on so many `nodes`, whose calls take that `route`.
fn assert_bench_runs_alone(job: Job, nodes: usize, route: &str) {
    let line = "bench all-reduce broadcast --sizes 8,256KiB --seconds 0.002 --json";
    let report: Value = serde_json::from_str(&succeed(job, line).stdout).unwrap();
    assert_eq!(report["format_version"], 1);
    assert_eq!(report["nodes"], nodes);
    assert_eq!(report["threads"], false);
    assert_eq!(report["mpi"], "none");
    assert!(report["not_run"]["mpi"].as_str().unwrap().contains("MPI"));
    for secret in ["ALLCOMM_STORE", "ALLCOMM_TOKEN"] {
        assert!(report["settings"][secret].is_null(), "{report}");
    }
    let rows = report["rows"].as_array().unwrap();
    assert_eq!(rows.len(), 4);
    for row in rows {
        assert_eq!(row["route"], route);
        assert!(row["time_us"].as_f64().unwrap() > 0.0, "{row}");
        assert!(row["peers"].as_array().unwrap().is_empty(), "{row}");
    }
}

#[test]
fn a_benchmark_lists_mpi_as_not_run_and_keeps_the_secrets() {
    assert_bench_runs_alone(under_allcomm_run(3), 1, "shm");
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_run_a_benchmark() {
    assert_bench_runs_alone(on_hosts(&[0, 0, 1]), 2, "shm+mpi");
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_show_their_transport_and_interface() {
    let outcome = succeed(on_hosts(&[0, 1]), "info");
    assert!(info_row(&outcome, "transport").contains("UCX"), "{}", outcome.stdout);
    assert!(info_row(&outcome, "interface").contains("eth0 (10.77.0.1)"), "{}", outcome.stdout);
}

/// A check runs the `mpi` route after the one that `auto` picks.
fn assert_both_routes_pass(placement: &[usize], nodes: usize) {
    let outcome = succeed(on_hosts(placement), "check --memory host --quick");
    outcome.assert_mentions(&format!("{} rank(s) on {nodes} node(s)", placement.len()));
    outcome.assert_mentions("passed   host shm+mpi, default chunks");
    outcome.assert_mentions("passed   host mpi, default chunks");
    outcome.assert_mentions("8 passed, 0 failed, 0 skipped");
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_pass_a_check_as_two_nodes() {
    assert_both_routes_pass(&[0, 0, 1, 1], 2);
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_pass_a_check_as_four_nodes() {
    assert_both_routes_pass(&[0, 1, 1, 2, 3], 4);
}
