//! Building MPI programs, and launching them with the library.

#![allow(dead_code, reason = "each test program uses some")]

use std::path::{Path, PathBuf};
use std::process::Command;

use allcomm_launch::{Job, Launcher, Scratch, mpi_crawls};

pub fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("liballcomm_preload.so")
}

pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs").join(name)
}

pub fn build(name: &str, flags: &[&str]) -> (Scratch, PathBuf) {
    let scratch = Scratch::new().unwrap();
    let mpicc = Launcher::find().unwrap().compiler().unwrap();
    let wrapper = if name.ends_with(".c") { "mpicc" } else { "mpifort" };
    let compiler = mpicc.to_str().unwrap().replace("mpicc", wrapper);
    let program = scratch.path().join("program");
    let output = Command::new(compiler)
        .arg(source(name))
        .args(flags)
        .arg("-o")
        .arg(&program)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    (scratch, program)
}

pub fn ranks() -> usize {
    if mpi_crawls(3) { 2 } else { 3 }
}

pub fn preloaded(job: Job) -> Job {
    job.env("LD_PRELOAD", library()).env("ALLCOMM_STATS", "1")
}

/// The first number on the line of the statistics that has `label`.
pub fn calls(text: &str, label: &str) -> usize {
    let line = text.lines().find(|line| line.contains(label));
    line.and_then(|line| line.split_whitespace().find_map(|word| word.parse().ok())).unwrap_or(0)
}
