//! What all subcommands do with a closed pipe, and with a bad command line under a launcher.

use std::fs::File;
use std::io::pipe;

use allcomm_launch::{Job, TempFolder};

use crate::program::{command, launch, run};

#[test]
fn mpi_a_closed_pipe_leaves_the_exit_status_as_it_was() {
    let folder = TempFolder::new().unwrap();
    for (line, status) in [
        ("info", 0),
        ("check --memory device", 0),
        ("check --memory device --require-gpu", 1),
        ("check --memory host --require-gpu", 1),
        ("bench broadcast --sizes 8 --seconds 0", 0),
        ("bench exact-sum --lengths 1 --calls 1", 0),
        ("bench send-recv", 1),
        ("profile --shape 1", 0),
        ("profile --shape 1 --memory device", 1),
        ("--help", 0),
        ("scan", 2),
    ] {
        let (_, closed) = pipe().unwrap();
        let mut command = command(line);
        command.current_dir(folder.path()).stdout(closed.try_clone().unwrap()).stderr(closed);
        assert_eq!(command.status().unwrap().code(), Some(status), "{line}");
    }
    assert!(folder.path().join("allcomm-profile.json").exists());
}

#[test]
fn mpi_a_full_disk_is_an_error() {
    let full = File::create("/dev/full").unwrap();
    let outcome = run(command("info").stdout(full));
    assert_eq!(outcome.status.code(), Some(1));
    assert!(outcome.stderr.contains("printing the report"), "{}", outcome.stderr);
}

#[test]
fn mpi_usage_is_printed_once_for_the_job() {
    for (line, text, status) in [
        ("--help", "Print version", 0),
        ("--version", env!("CARGO_PKG_VERSION"), 0),
        ("scan", "unrecognized subcommand", 2),
        ("check --memory host --require-gpu", "contradicts", 1),
        ("bench broadcast --peers nccl", "needs --memory device", 1),
        ("bench broadcast --sizes 16GiB", "under 16 GiB", 1),
        ("profile --shape 9999999x9999999", "the limit is", 1),
    ] {
        let outcome = launch(Job::new(3), line);
        let output = outcome.output();
        assert_eq!(output.matches(text).count(), 1, "{line}: {output}");
        assert_eq!(outcome.status.code(), Some(status), "{line}: {output}");
    }
}

#[test]
fn mpi_a_late_first_rank_still_prints_the_usage_error() {
    let job = Job::new(3).rank_env(0, "DELAY", "2");
    let job = job.wrap(&["sh", "-c", r#"sleep "${DELAY:-0}"; exec "$@""#, "sh"]);
    let outcome = launch(job, "scan");
    outcome.assert_failure();
    assert_eq!(outcome.stderr.matches("unrecognized subcommand").count(), 1, "{}", outcome.stderr);
}

#[test]
fn mpi_a_usage_error_on_one_rank_alone_is_printed() {
    let job = Job::new(2).rank_env(1, "MORE", "--loudly");
    let job = job.wrap(&["sh", "-c", r#"exec "$@" $MORE"#, "sh"]);
    let outcome = launch(job, "info");
    outcome.assert_failure();
    outcome.assert_mentions("unexpected argument '--loudly'");
}
