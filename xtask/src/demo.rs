//! `demo`: both forms of the solver on two ranks, with allcomm and with plain MPI, then a short speed table.

use std::time::Duration;

use crate::cargo::{self, Kind, Workspace};
use crate::process::Result;
use crate::setup;

const RANKS: usize = 2;
const DEADLINE: Duration = Duration::from_secs(600);
const PLAIN: &[&str] = &["--grid", "32", "--seconds", "1"];
const PIPELINED: &[&str] = &["--grid", "32", "--seconds", "1", "--pipelined"];
const BENCH: &[&str] = &["bench", "all-reduce", "--sizes", "8,1KiB,32KiB,1MiB,8MiB"];

pub fn run() -> Result {
    let mpi = setup::prepare(None)?;
    let workspace = Workspace::read()?;
    let ours = workspace.target("allcomm", Kind::Example, "poisson")?;
    let theirs = workspace.target("allcomm-benches", Kind::Binary, "plain-poisson")?;
    let program = workspace.target("allcomm-cli", Kind::Binary, "allcomm")?;
    let runs =
        [(ours, PLAIN), (theirs, PLAIN), (ours, PIPELINED), (theirs, PIPELINED), (program, BENCH)];
    let targets = runs.map(|(target, _)| target);
    let programs = cargo::build_release(mpi.cargo("build").args(cargo::SOLVERS), &targets)?;

    for ((target, args), program) in runs.into_iter().zip(programs) {
        eprintln!("\n$ mpirun -n {RANKS} {} {}", target.name, args.join(" "));
        let status = mpi.job(RANKS).deadline(DEADLINE).status(program, args)?;
        if !status.success() {
            return Err(format!("{} failed ({status})", target.name).into());
        }
    }
    Ok(())
}
