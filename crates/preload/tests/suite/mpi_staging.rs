//! Device pointers in all of MPI's calls, with a stand-in for the CUDA driver. The bundle runs the random
//! programs on a real one.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use allcomm_launch::{Job, Outcome, TempFolder};

use crate::common::{
    FORTRAN_BINDINGS, build_c, build_fortran, calls, compile, folder, preloaded, ranks, source,
    stories,
};

/// `CUDA_ERROR_NOT_SUPPORTED`.
const NOT_SUPPORTED: u32 = 801;

/// The stand-in for `libcuda.so.1`. Those of the driver's functions that `driver.c` lacks all fail.
static DRIVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let bindings = include_str!("../../../cuda-sys/src/bindings.rs");
    let names = bindings.split("get(b\"").skip(1).filter_map(|rest| rest.split('\\').next());
    let failing =
        |name| format!("__attribute__((weak)) int {name}(void) {{ return {NOT_SUPPORTED}; }}\n");
    let rest = folder().join("rest_of_driver.c");
    fs::write(&rest, String::from_iter(names.map(failing))).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]);
    compile(compiler.arg(rest).arg(source("driver.c")), "libcuda.so.1")
});

pub fn with_driver(job: Job) -> Job {
    let folder = DRIVER.parent().unwrap();
    preloaded(job).env("LD_LIBRARY_PATH", folder).env("ALLCOMM_DEVICE_ROUTE", "staged")
}

/// Checks that a random program has printed what it does on `plain` MPI, and that each call was counted.
#[track_caller]
fn expect_same(outcome: &Outcome, plain: &Outcome, seed: &str) {
    outcome.assert_success();
    let mut lines = plain.stdout.lines().zip(outcome.stdout.lines());
    let differing = lines.find(|(expected, found)| expected != found);
    assert!(outcome.stdout == plain.stdout, "seed {seed}: {differing:?}");
    let is_count = |line: &&str| line.contains("passed through") || line.contains("taken over");
    let counted: usize = outcome.stderr.lines().filter(is_count).map(|line| calls(line, "")).sum();
    assert_eq!(counted, calls(&plain.stdout, "calls "), "{}", outcome.stderr);
}

#[test]
fn random_programs_give_the_results_that_they_give_on_the_host() {
    const CALLS: &str = "700";
    let program = build_c("random.c");
    for (ranks, seed, route) in [(2, "1", "shm"), (ranks(), "2", "shm"), (ranks(), "3", "mpi")] {
        let job = Job::new(ranks).env("ALLCOMM_HOST_ROUTE", route);
        let plain = job.clone().run(&program, &[seed, CALLS]);
        plain.assert_success();
        expect_same(&preloaded(job.clone()).run(&program, &[seed, CALLS]), &plain, seed);
        expect_same(&with_driver(job).run(&program, &[seed, CALLS, "gpu"]), &plain, seed);
    }
}

#[test]
fn fortran_completes_staged_requests_in_every_way() {
    for binding in FORTRAN_BINDINGS {
        let program = build_fortran("device.F90", &[binding, DRIVER.to_str().unwrap()]);
        with_driver(Job::new(2)).run(program, &[]).assert_success();
    }
}

#[test]
fn one_sided_and_file_calls_say_why_they_refuse() {
    let scratch = TempFolder::new().unwrap();
    let file = scratch.path().join("file");
    let args = ["refusals", file.to_str().unwrap()];
    let outcome = with_driver(Job::new(2)).run(stories(), &args);
    outcome.assert_success();
    outcome.assert_mentions("MPI_Put was given memory of GPU 0");
    outcome.assert_mentions("MPI_File_write_at was given memory of GPU 0");
    // The stand-in's memory faults, so this shows that an MPI which claims to take it is handed it untouched.
    let outcome = with_driver(Job::new(2)).env("ALLCOMM_CUDA_AWARE", "1").run(stories(), &args);
    outcome.assert_failure();
    outcome.assert_mentions("Segmentation fault");
}

#[test]
fn staging_moves_all_that_the_call_does_and_nothing_else() {
    with_driver(Job::new(2)).run(stories(), &["mirrors"]).assert_success();
}

#[test]
fn packing_to_an_external_form_is_staged() {
    let job = with_driver(Job::new(1));
    job.clone().run(stories(), &["external"]).assert_success();
    if cfg!(open_mpi) {
        job.env("ALLCOMM_CUDA_AWARE", "1").run(stories(), &["external"]).assert_success();
    }
}

/// conda-forge's Open MPI 4.1 is like that.
#[test]
#[cfg(open_mpi)]
fn an_open_mpi_whose_cuda_support_is_switched_off_gets_copies() {
    let program = crate::common::stories_with(&["-DCLAIMS_CUDA", "-rdynamic"]);
    let job = with_driver(Job::new(2)).env("OMPI_MCA_opal_cuda_support", "0");
    job.run(program, &["mirrors"]).assert_success();
}

#[test]
#[cfg(open_mpi)]
fn a_cuda_aware_open_mpi_gets_copies_for_the_reductions_that_it_lacks() {
    let job = with_driver(Job::new(2)).env("ALLCOMM_CUDA_AWARE", "1");
    job.run(stories(), &["reductions"]).assert_success();
}
