//! Runs a program across hosts made of network namespaces: `on-hosts 0,0,1,1 PROGRAM [ARGUMENT...]`
//! puts ranks 0 and 1 on one host, and 2 and 3 on another. Needs root and iproute2.
//!
//! An MPI's launcher starts the ranks. With `--run` first, `allcomm run` does. With `--direct` nothing does, and each
//! process finds its number in `LAUNCH_INDEX`, so `on-hosts --direct 0,1 sh -c '...'` can start an agent on each host.

use std::error::Error;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use allcomm_launch::{Job, Starter};

const USAGE: &str = "usage: on-hosts [--run | --direct] HOST,HOST,... PROGRAM [ARGUMENT...], with a number for each rank";

const DEADLINE: Duration = Duration::from_secs(3600);

fn run(words: &[&str]) -> Result<ExitStatus, Box<dyn Error>> {
    let (starter, words) = match words {
        ["--run", rest @ ..] => (Starter::AllcommRun, rest),
        ["--direct", rest @ ..] => (Starter::Nobody, rest),
        _ => (Starter::Mpirun, words),
    };
    let [placement, program, arguments @ ..] = words else { return Err(USAGE.into()) };
    let placement: Result<Vec<_>, _> = placement.split(',').map(str::parse).collect();
    let placement = placement.map_err(|_| USAGE)?;
    let mut job =
        Job::new(placement.len()).started_by(starter).hosts(&placement).deadline(DEADLINE);
    // An MPI's launcher passes no variables to other hosts by itself.
    for (name, value) in std::env::vars() {
        if name.starts_with("ALLCOMM_") {
            job = job.env(name, value);
        }
    }
    Ok(job.status(program, arguments)?)
}

fn main() -> ExitCode {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    match run(&words) {
        Ok(status) if status.success() => ExitCode::SUCCESS,
        Ok(_) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("on-hosts: {error}");
            ExitCode::FAILURE
        }
    }
}
