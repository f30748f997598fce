//! The ways to run the program. A *line* is its arguments, with spaces between them.

use std::path::Path;
use std::process::Command;
use std::time::{Instant, SystemTime};

use allcomm_launch::{Job, Outcome, mpi_crawls};

const PROGRAM: &str = env!("CARGO_BIN_EXE_allcomm");

/// With these variables, neither Open MPI nor MPICH can start.
const BREAK_MPI: [(&str, &str); 2] =
    [("OMPI_MCA_pml", "absent"), ("MPIR_CVAR_DEFAULT_THREAD_LEVEL", "absent")];

/// Runs the program on the ranks of `job`.
#[track_caller]
pub fn launch(job: Job, line: &str) -> Outcome {
    job.run(PROGRAM, &Vec::from_iter(line.split(' ')))
}

/// Returns a job with no GPU in sight, so that its outcome is the same on every machine.
pub fn without_gpu(ranks: usize) -> Job {
    Job::new(ranks).env("CUDA_VISIBLE_DEVICES", "")
}

/// Returns a job that the program's own `run` starts, with no GPU in sight and no MPI that could start.
pub fn under_allcomm_run(ranks: usize) -> Job {
    let mut job = without_gpu(ranks).started_by_allcomm_at(PROGRAM);
    for (name, value) in BREAK_MPI {
        job = job.env(name, value);
    }
    job
}

/// Has the ranks of an MPICH `job` yield their cores while they wait. Where they outnumber the cores, each of MPI's calls
/// would otherwise take several time slices.
pub fn yielding(job: Job) -> Job {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/yield_when_idle.c");
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("yield_when_idle.so");
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", "-o"]).arg(&library).arg(source).arg("-ldl");
    run(&mut compile).assert_success();
    job.env("LD_PRELOAD", library)
}

/// Returns three, which leaves one rank with no partner, or two if MPI would crawl with three.
pub fn few_ranks() -> usize {
    if mpi_crawls(3) { 2 } else { 3 }
}

/// Returns the command that runs the program with no launcher and no GPU.
pub fn command(line: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(line.split(' ')).env("CUDA_VISIBLE_DEVICES", "");
    command
}

/// Runs a `command` in an environment in which neither Open MPI nor MPICH can start.
pub fn run_without_mpi(command: &mut Command) -> Outcome {
    run(command.envs(BREAK_MPI))
}

pub fn run(command: &mut Command) -> Outcome {
    let start = Instant::now();
    let output = command.output().unwrap();
    Outcome {
        status: output.status,
        statuses: vec![output.status],
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
        started: SystemTime::now() - start.elapsed(),
        elapsed: start.elapsed(),
    }
}
