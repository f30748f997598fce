//! Valid programs give the results that they give without the library, and their calls go the right way.

use std::path::{Path, PathBuf};
use std::process::Command;

use allcomm_launch::{Job, mpi_crawls};

use crate::common::{
    FORTRAN_BINDINGS, build_c, build_fortran, calls, compile, preloaded, ranks, source, stories,
    stories_with,
};

/// Checks that the program prints the same both ways, and that all its calls are counted under `label`.
#[track_caller]
fn compare(job: Job, program: &Path, args: &[&str], label: &str) {
    let plain = job.clone().run(program, args);
    let ours = preloaded(job).run(program, args);
    plain.assert_success();
    ours.assert_success();
    let made = calls(&plain.stdout, "calls ");
    assert_eq!(ours.stdout, plain.stdout);
    assert!(made > 0 && calls(&ours.stderr, label) == made, "{made} calls:\n{}", ours.stderr);
}

#[test]
fn c_gives_the_same_results() {
    let program = build_c("collectives.c");
    compare(Job::new(ranks()), &program, &[], "shm  ");
    compare(Job::new(2).env("ALLCOMM_HOST_ROUTE", "mpi"), &program, &[], "mpi  ");
    compare(Job::new(2).env("ALLCOMM_TAKE_OVER", "0"), &program, &[], "TAKE_OVER=0");
}

#[test]
#[ignore = "needs root"]
fn hosts_take_calls_only_where_that_gains() {
    let program = build_fortran("collectives.F90", &["-DBINDING=90"]);
    let mixed = Job::new(3).hosts(&[0, 1, 0]);
    let apart = Job::new(2).hosts(&[0, 1]);
    compare(mixed.clone(), &program, &[], "shm+mpi");
    compare(apart.clone(), &program, &[], "no two ranks");
    compare(apart.env("ALLCOMM_REPRODUCIBLE", "1"), &program, &[], "mpi  ");
    preloaded(mixed).run(stories(), &["types"]).assert_success();
}

#[test]
fn fortran_gives_the_same_results() {
    for binding in FORTRAN_BINDINGS {
        let program = build_fortran("collectives.F90", &[binding]);
        compare(Job::new(ranks()), &program, &[], "shm  ");
    }
}

#[test]
#[ignore = "needs mpi4py"]
fn mpi4py_gives_the_same_results() {
    let python = std::env::var("PYTHON").unwrap_or("python3".into());
    let script = source("collectives.py");
    compare(Job::new(3), python.as_ref(), &[script.to_str().unwrap()], "shm  ");
}

/// Checks that `story` succeeds, and that the line of the statistics with each label has so many calls.
#[track_caller]
fn expect_counts(story: &str, counts: &[(&str, usize)]) {
    let outcome = preloaded(Job::new(ranks())).run(stories(), &[story]);
    outcome.assert_success();
    for &(label, count) in counts {
        assert_eq!(calls(&outcome.stderr, label), count, "{story}, {label}:\n{}", outcome.stderr);
    }
}

#[test]
fn valid_programs_are_not_broken() {
    expect_counts("types", &[("user's operator", 1), ("shm  ", 2 * ranks() + 4)]);
    expect_counts("communicators", &[("intercommunicator", 1), ("too many", 37 + ranks() % 2)]);
    expect_counts("progress", &[("shm  ", 2)]);
    expect_counts("awake", &[("shm  ", 2)]);
    expect_counts("threads", &[("shm  ", 150)]);
    expect_counts("serialized", &[("shm  ", 150)]);
    expect_counts("odd", &[]);
    expect_counts("callback", &[("shm  ", 2)]);
}

#[test]
fn a_sender_runs_ahead_of_its_receivers() {
    expect_counts("ahead", &[("shm  ", 21)]);
    expect_counts("first", &[("shm  ", 14), ("too many", 0)]);
    expect_counts("far", &[("shm  ", 4 * (5000 + 750) + 2 * (1 + 256))]);
}

#[test]
fn started_calls_keep_mpis_rules_of_progress() {
    expect_counts("elsewhere", &[("taken over", 2)]);
    expect_counts("crowd", &[("taken over", 3 * 1001)]);
    expect_counts("mixed", &[("taken over", 12)]);
}

#[test]
fn started_calls_stay_mpis_if_another_tool_has_the_waits() {
    let program = stories_with(&["-DWRAPS_WAIT", "-rdynamic"]);
    let outcome = preloaded(Job::new(2)).run(program, &["elsewhere"]);
    outcome.assert_success();
    assert_eq!(calls(&outcome.stderr, "non-blocking"), 2, "{}", outcome.stderr);
}

#[test]
fn threads_make_communicators_while_others_are_set_up() {
    let ranks = if mpi_crawls(4) { 2 } else { 4 };
    let outcome = preloaded(Job::new(ranks)).run(stories(), &["contexts"]);
    outcome.assert_success();
    // Of two ranks, every other communicator has only one, and is not taken over.
    let taken = if ranks == 2 { 200 } else { 400 };
    assert_eq!(calls(&outcome.stderr, "taken over"), taken, "{}", outcome.stderr);
}

#[test]
fn a_handle_that_is_reused_at_once_gets_its_own_state() {
    let program = stories_with(&["-DPAUSES_IN_FREE", "-rdynamic"]);
    let outcome = preloaded(Job::new(2)).run(program, &["reuse"]);
    outcome.assert_success();
    assert_eq!(calls(&outcome.stderr, "taken over"), 20, "{}", outcome.stderr);
}

#[test]
fn a_forked_child_leaves_the_job_alone() {
    let outcome = preloaded(Job::new(ranks())).run(stories(), &["children"]);
    outcome.assert_success();
    assert_eq!(outcome.stderr.matches("forked child").count(), 2 * ranks(), "{}", outcome.stderr);
    assert_eq!(calls(&outcome.stderr, "shm  "), 4, "{}", outcome.stderr);
}

/// Builds a library of that `file_name`, which has only these `symbols`.
fn stand_in(file_name: &str, symbols: &str) -> PathBuf {
    let mut compiler = Command::new("cc");
    compiler.arg("-shared").arg(source("symbols.c")).arg(format!("-DSYMBOLS={symbols}"));
    compile(compiler.arg(format!("-Wl,-soname,{file_name}")), file_name)
}

#[test]
fn calls_pass_through_once_a_rank_loads_a_foreign_runtime() {
    let table = [
        ("libamdhip64.so.6", 1),
        ("libhsa-runtime64.so.1", 1),
        ("libze_loader.so.1", 1),
        ("libharmless.so", 0),
    ];
    for (name, passed) in table {
        let library = stand_in(name, "nothing");
        let outcome = preloaded(Job::new(2)).run(stories(), &["load", library.to_str().unwrap()]);
        outcome.assert_success();
        let counts = ["GPU runtime", "taken over"].map(|label| calls(&outcome.stderr, label));
        assert_eq!(counts, [passed, 3 - passed], "{name}:\n{}", outcome.stderr);
    }
}

#[test]
fn a_library_of_the_other_abi_is_refused_whatever_its_name() {
    let like_mpich = stand_in("libvendor.so", "PMPI_Init");
    let like_open_mpi = stand_in("libvendor.so", "PMPI_Init, ompi_mpi_comm_world");
    let (same, other) =
        if cfg!(open_mpi) { (like_open_mpi, like_mpich) } else { (like_mpich, like_open_mpi) };
    let run_with = |library: PathBuf| {
        preloaded(Job::new(1)).run(stories(), &["load first", library.to_str().unwrap()])
    };
    run_with(same).assert_success();
    let outcome = run_with(other);
    outcome.assert_failure();
    outcome.assert_mentions("libvendor.so, but liballcomm_preload.so was built for another MPI");
}
