//! Runs the viewer and the job that streams to it, as a user would.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::common::{Server, announced_address};

#[test]
fn a_job_streams_its_field_to_a_viewer() {
    let folder = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples");
    let mut command = Command::new("timeout");
    command.arg("60").arg(folder.join("viewer")).arg("127.0.0.1:0");
    let mut viewer = Server(command.stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(viewer.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let address = announced_address(&mut lines);
    let job = allcomm_launch::Job::new(3).env("UCX_NET_DEVICES", "lo");
    job.run(folder.join("ripples"), &[&address]).assert_success();
    let steps: Vec<_> = lines.filter(|line| line.starts_with("step ")).collect();
    assert_eq!(steps.len(), 20);
    assert_eq!(steps[19], "step 19: C (24, 72) x f32");
}
