//! `MPI_Alltoallw` gives the results that it gives without the library, and is taken over whenever its blocks are regular.

use std::path::PathBuf;
use std::process::Command;

use allcomm_launch::{Job, Outcome};

use crate::common::{
    FORTRAN_BINDINGS, build_fortran, calls, compile, mpicc, preloaded, ranks, source,
};
use crate::mpi_staging::with_driver;

const EXCHANGES: &str = "100";

fn program() -> PathBuf {
    compile(Command::new(mpicc()).arg(source("typed.c")).args(["-O1", "-rdynamic"]), "program")
}

/// Checks that the program has printed what it does on `plain` MPI, and that only its flawed calls were passed through.
#[track_caller]
fn expect_same(outcome: &Outcome, plain: &Outcome) {
    plain.assert_success();
    outcome.assert_success();
    let mut lines = plain.stdout.lines().zip(outcome.stdout.lines());
    let differing = lines.find(|(expected, found)| expected != found);
    assert!(outcome.stdout == plain.stdout, "{differing:?}");
    for (kind, label) in [("regular calls", "taken over"), ("flawed calls", "MPI_Alltoallw that")] {
        let made = calls(&plain.stdout, kind);
        assert!(made > 0 && calls(&outcome.stderr, label) == made, "{made}:\n{}", outcome.stderr);
    }
}

#[test]
fn random_subarrays_and_vectors_arrive_as_they_do_in_mpi() {
    let job = Job::new(ranks());
    let on_host = ["1", EXCHANGES];
    let plain = job.clone().run(program(), &on_host);
    // With this chunk, many blocks are cut into tiles.
    let job = job.env("ALLCOMM_CHUNK_SIZE", "4096");
    expect_same(&preloaded(job.clone()).run(program(), &on_host), &plain);

    let on_gpu = with_driver(job).run(program(), &["1", EXCHANGES, "gpu"]);
    expect_same(&on_gpu, &plain);
    assert!(calls(&on_gpu.stderr, "staged  ") > 0, "{}", on_gpu.stderr);
    assert!(!on_gpu.stderr.contains("by way of the host"), "{}", on_gpu.stderr);
}

#[test]
fn a_gpu_with_no_room_for_packed_copies_goes_by_way_of_the_host() {
    let job = Job::new(2);
    let plain = job.clone().run(program(), &["2", EXCHANGES]);
    let job = with_driver(job).env("GPU_IS_NEARLY_FULL", "1");
    let outcome = job.run(program(), &["2", EXCHANGES, "gpu"]);
    expect_same(&outcome, &plain);
    outcome.assert_mentions("by way of the host");
}

#[test]
fn fortran_transposes_subarrays() {
    for binding in FORTRAN_BINDINGS {
        let outcome = preloaded(Job::new(2)).run(build_fortran("typed.F90", &[binding]), &[]);
        outcome.assert_success();
        assert_eq!(calls(&outcome.stderr, "taken over"), 1, "{}", outcome.stderr);
    }
}
