//! Runs a program across hosts made of network namespaces: `on-hosts 0,0,1,1 PROGRAM [ARGUMENT...]`
//! puts ranks 0 and 1 on one host, and 2 and 3 on another. Needs root and iproute2.

use std::process::ExitCode;
use std::time::Duration;

use allcomm_launch::Job;

fn run(words: &[&str]) -> Result<bool, Box<dyn std::error::Error>> {
    let usage = "usage: on-hosts HOST,HOST,... PROGRAM [ARGUMENT...], with a number for each rank";
    let [placement, program, arguments @ ..] = words else { return Err(usage.into()) };
    let placement: Result<Vec<_>, _> = placement.split(',').map(str::parse).collect();
    let placement = placement.map_err(|_| usage)?;
    let job = Job::new(placement.len()).hosts(&placement).deadline(Duration::from_secs(3600));
    // The launcher passes no variables to other hosts by itself.
    let settings = std::env::vars().filter(|(name, _)| name.starts_with("ALLCOMM_"));
    let job = settings.fold(job, |job, (name, value)| job.env(name, value));
    Ok(job.status(program, arguments)?.success())
}

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let outcome = run(&words.iter().map(String::as_str).collect::<Vec<_>>());
    let succeeded = outcome.inspect_err(|error| eprintln!("on-hosts: {error}")).unwrap_or(false);
    if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
