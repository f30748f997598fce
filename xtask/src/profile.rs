//! `profile`: builds the `allcomm` program, and launches its subcommand of that name.

use std::time::Duration;

use crate::cargo::{self, Workspace};
use crate::process::Result;
use crate::{setup, test};

pub fn run(mut options: &[&str]) -> Result {
    let mut ranks = 2;
    let mut nodes = 1;
    let mut passed_on = vec!["profile"];
    let count = |name: &str, text: &str| {
        let count = text.parse().ok().filter(|&count: &usize| count > 0);
        count.ok_or_else(|| format!("{name} is {text:?}, but must be a number above 0"))
    };
    while !options.is_empty() {
        match options {
            ["--ranks", text, rest @ ..] => (ranks, options) = (count("--ranks", text)?, rest),
            ["--nodes", text, rest @ ..] => (nodes, options) = (count("--nodes", text)?, rest),
            _ => passed_on.extend(options.split_off_first()),
        }
    }
    if nodes > ranks {
        return Err(format!("{ranks} rank(s) can't fill {nodes} nodes").into());
    }
    let mpi = setup::prepare(None)?;
    let workspace = Workspace::read()?;
    let mut job = mpi.job(ranks).deadline(Duration::from_secs(3600));
    if nodes > 1 {
        test::hosts(mpi.flavor())
            .map_err(|why| format!("--nodes needs network namespaces: {why}"))?;
        job = job.hosts(&Vec::from_iter((0..ranks).map(|rank| rank * nodes / ranks)));
    }
    let target = workspace.target("allcomm-cli", "bin", "allcomm")?;
    let programs = cargo::build_release(mpi.cargo("build").args(cargo::EVERYTHING), &[target])?;
    let status = job.status(&programs[0], &passed_on)?;
    if status.success() { Ok(()) } else { Err(format!("the job failed ({status})").into()) }
}
