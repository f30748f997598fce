//! `demo`: the solver on two ranks, with allcomm and with plain MPI, then a short speed table.

use std::time::Duration;

use crate::cargo::{self, Workspace};
use crate::process::Result;
use crate::setup;

const RANKS: usize = 2;
const GRID: [&str; 2] = ["--grid", "32"];
const BENCH: [&str; 4] = ["bench", "all-reduce", "--sizes", "8,1KiB,32KiB,1MiB,8MiB"];

pub fn run() -> Result {
    let mpi = setup::prepare(None)?;
    let workspace = Workspace::read()?;
    let targets = [
        workspace.target("allcomm", "example", "poisson")?,
        workspace.target("allcomm-benches", "bin", "plain-poisson")?,
        workspace.target("allcomm-cli", "bin", "allcomm")?,
    ];
    let mut build = mpi.cargo("build");
    build.args([
        "-p",
        "allcomm",
        "-p",
        "allcomm-benches",
        "-p",
        "allcomm-cli",
        "--features",
        "allcomm/cudarc-019",
    ]);
    let programs = cargo::build_release(&mut build, &targets)?;

    for ((target, program), args) in targets.iter().zip(programs).zip([&GRID[..], &GRID, &BENCH]) {
        eprintln!("\n$ mpirun -n {RANKS} {} {}", target.name, args.join(" "));
        let status = mpi.job(RANKS).deadline(Duration::from_secs(600)).status(program, args)?;
        if !status.success() {
            return Err(format!("{} failed ({status})", target.name).into());
        }
    }
    Ok(())
}
