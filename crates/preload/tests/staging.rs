//! Device pointers in all of MPI's calls, with a stand-in for the CUDA driver. The bundle runs the random programs on a real one.

mod common;

use std::fs;
use std::process::Command;

use allcomm_launch::{Job, Scratch};
use common::{build, preloaded, ranks, source};

/// A folder with a `libcuda.so.1`.
fn driver() -> Scratch {
    let scratch = Scratch::new().unwrap();
    let bindings = include_str!("../../cuda-sys/src/bindings.rs");
    let names = bindings.split("get(b\"").skip(1).filter_map(|rest| rest.split('\\').next());
    let failing =
        names.map(|name| format!("__attribute__((weak)) int {name}(void) {{ return 801; }}\n"));
    let [rest, library] = ["rest.c", "libcuda.so.1"].map(|name| scratch.path().join(name));
    fs::write(&rest, String::from_iter(failing)).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o"]).args([
        library,
        rest,
        source("driver.c"),
    ]);
    assert!(compiler.status().unwrap().success());
    scratch
}

fn with_driver(job: Job, driver: &Scratch) -> Job {
    preloaded(job).env("LD_LIBRARY_PATH", driver.path()).env("ALLCOMM_DEVICE_ROUTE", "staged")
}

#[test]
fn random_programs_give_the_results_of_plain_mpi_on_the_host() {
    let (_scratch, program) = build("random.c", &["-O1"]);
    let driver = driver();
    for (ranks, seed, route) in [(2, "1", "shm"), (ranks(), "2", "shm"), (ranks(), "3", "mpi")] {
        let job = || Job::new(ranks).env("ALLCOMM_HOST_ROUTE", route);
        let plain = job().run(&program, &[seed, "700"]);
        plain.assert_success();
        let on_host = preloaded(job()).run(&program, &[seed, "700"]);
        let mixed = with_driver(job(), &driver).run(&program, &[seed, "700", "gpu"]);
        for outcome in [on_host, mixed] {
            outcome.assert_success();
            let differing = plain.stdout.lines().zip(outcome.stdout.lines()).find(|(a, b)| a != b);
            assert!(outcome.stdout == plain.stdout, "seed {seed}: {differing:?}");
            let rows = outcome
                .stderr
                .lines()
                .filter(|it| it.contains("passed through") || it.contains("taken over"));
            let counted: usize = rows.map(|row| common::calls(row, "")).sum();
            assert_eq!(counted, common::calls(&plain.stdout, "calls "), "{}", outcome.stderr);
        }
    }
}

#[test]
fn fortran_completes_staged_requests_in_every_way() {
    let driver = driver();
    let library = driver.path().join("libcuda.so.1");
    for binding in ["-DBINDING=77", "-DBINDING=90", "-DBINDING=8"] {
        let (_scratch, program) =
            build("device.F90", &[binding, "-fallow-argument-mismatch", library.to_str().unwrap()]);
        with_driver(Job::new(2), &driver).run(&program, &[]).assert_success();
    }
}

#[test]
fn one_sided_and_file_calls_say_why_they_refuse() {
    let (scratch, program) = build("stories.c", &["-pthread"]);
    let driver = driver();
    let file = scratch.path().join("file");
    let outcome =
        with_driver(Job::new(2), &driver).run(&program, &["device", file.to_str().unwrap()]);
    outcome.assert_success();
    outcome.assert_mentions("MPI_Put was given memory of GPU 0");
    outcome.assert_mentions("MPI_File_write_at was given memory of GPU 0");
    // The stand-in's memory faults, so this shows that an MPI which claims to take it is handed it untouched.
    let aware = with_driver(Job::new(2), &driver).env("ALLCOMM_CUDA_AWARE", "1");
    let outcome = aware.run(&program, &["device", file.to_str().unwrap()]);
    outcome.assert_failure();
    outcome.assert_mentions("Segmentation fault");
}

#[test]
fn staging_moves_all_that_mpi_would_and_nothing_else() {
    let (_scratch, program) = build("stories.c", &["-pthread"]);
    let driver = driver();
    with_driver(Job::new(2), &driver).run(&program, &["mirrors"]).assert_success();
}

#[test]
fn packing_to_an_external_form_is_staged() {
    let (_scratch, program) = build("stories.c", &["-pthread"]);
    let driver = driver();
    let job = || with_driver(Job::new(1), &driver);
    job().run(&program, &["external"]).assert_success();
    if cfg!(open_mpi) {
        job().env("ALLCOMM_CUDA_AWARE", "1").run(&program, &["external"]).assert_success();
    }
}

/// conda-forge's Open MPI 4.1 is like that.
#[test]
#[cfg(open_mpi)]
fn an_open_mpi_whose_cuda_support_is_switched_off_gets_copies() {
    let (_scratch, program) = build("stories.c", &["-pthread", "-DCLAIMS_CUDA", "-rdynamic"]);
    let driver = driver();
    let job = with_driver(Job::new(2), &driver).env("OMPI_MCA_opal_cuda_support", "0");
    job.run(&program, &["mirrors"]).assert_success();
}

#[test]
#[cfg(open_mpi)]
fn a_cuda_aware_open_mpi_gets_copies_for_the_reductions_that_it_lacks() {
    let (_scratch, program) = build("stories.c", &["-pthread"]);
    let driver = driver();
    let job = with_driver(Job::new(2), &driver).env("ALLCOMM_CUDA_AWARE", "1");
    job.run(&program, &["reductions"]).assert_success();
}
