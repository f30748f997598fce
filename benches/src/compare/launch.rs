//! Makes one run on this node.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;
use std::{env, fs, thread};

use allcomm_launch::{Job, Launcher, find_program, hosts_available};
use serde_json::Map;

use crate::error::Result;
use crate::results::{PeerTime, Report, Row};
use crate::runs::{Method, Program, Run, StartedBy};

/// A program that takes longer than this is ended.
pub const DEADLINE: Duration = Duration::from_secs(600);

/// How often each side of a solver's comparison runs. The sides take turns.
const SOLVES: usize = 5;

/// The variable that turns on Open MPI 4's single-copy transfers. It is fastest with them, but some
/// builds leave them off.
const SINGLE_COPY: &str = "OMPI_MCA_btl_vader_single_copy_mechanism";

/// The machine that the comparison runs on.
pub struct Node {
    bundle: PathBuf,
    cores: usize,
    has_gpu: bool,
}

impl Node {
    pub fn survey() -> Result<Self> {
        let bundle = env::current_exe()?.parent().ok_or("the program is in no folder")?.to_owned();
        if !bundle.join("peers").exists() {
            return Err("this is not a bundle with peers; use `cargo xtask bench`".into());
        }
        let gpu_list = Command::new("nvidia-smi").arg("-L").output();
        let has_gpu = gpu_list.is_ok_and(|output| output.stdout.starts_with(b"GPU"));
        Ok(Self { bundle, cores: thread::available_parallelism()?.get(), has_gpu })
    }

    /// Says why this node can't make the `run`, or returns `None` if it can.
    pub fn lacks(&self, run: &Run) -> Option<String> {
        if run.ranks > self.cores {
            return Some(format!("the node has {} cores", self.cores));
        }
        if run.needs_gpu && !self.has_gpu {
            return Some("the node has no GPU".into());
        }
        if run.nodes > 1 {
            return hosts_available().err();
        }
        match run.mpi {
            Some(mpi) if !self.folder_of(run).exists() => Some(format!("the bundle has no {mpi}")),
            _ => None,
        }
    }

    /// Makes the `run`, with so many `seconds` for each contender at each size.
    pub fn measure(&self, run: &Run, seconds: f64) -> Result<Report> {
        match &run.method {
            Method::Report { single_threaded_sizes } => {
                let mut report = self.report(run, &run.program, seconds)?;
                if let Some(sizes) = single_threaded_sizes {
                    let again = self.report(run, &run.program.single_threaded(sizes), seconds)?;
                    report.keep_faster_mpi(&again);
                }
                Ok(report)
            }
            Method::Solves { peer } => self.compare_solvers(run, peer, seconds),
        }
    }

    fn report(&self, run: &Run, program: &Program, seconds: f64) -> Result<Report> {
        let output = self.output(run, program, seconds)?;
        // A library may print a banner first.
        let start = output.find('{').ok_or("it printed no JSON")?;
        Ok(serde_json::from_str(&output[start..])?)
    }

    /// Runs our solver and the `peer` in turns, and reports the median solve of each.
    fn compare_solvers(&self, run: &Run, peer: &Program, seconds: f64) -> Result<Report> {
        let mut our_solves = Vec::new();
        let mut peer_solves = Vec::new();
        for _ in 0..SOLVES {
            our_solves.push(Solve::parse(&self.output(run, &run.program, seconds)?)?);
            peer_solves.push(Solve::parse(&self.output(run, peer, seconds)?)?);
        }
        let ours = Solve::median(our_solves);
        let theirs = Solve::median(peer_solves);

        let mut rest = Map::new();
        if let Some(share) = ours.communication_share {
            rest.insert("communication_share".into(), share.into());
        }
        if let Some(share) = theirs.communication_share {
            rest.insert("mpi_communication_share".into(), share.into());
        }
        rest.insert("ranks".into(), run.ranks.into());
        let peers =
            vec![PeerTime { name: "mpi".into(), time_us: theirs.time_us, thread_level: None }];
        let row =
            Row { collective: "whole solve".into(), bytes: 0, time_us: ours.time_us, peers, rest };
        Ok(Report { rows: vec![row], ..Report::default() })
    }

    /// The folder with the programs that were built for the run's MPI.
    fn folder_of(&self, run: &Run) -> PathBuf {
        match run.mpi {
            Some(mpi) => self.bundle.join("peers").join(mpi),
            None => self.bundle.clone(),
        }
    }

    /// Runs a `program`, and returns its standard output.
    fn output(&self, run: &Run, program: &Program, seconds: f64) -> Result<String> {
        let folder = self.folder_of(run);
        let words: Vec<String> = program
            .command
            .split_whitespace()
            .map(|word| fill_in(word, &folder, seconds))
            .collect();
        let mut arguments = vec!["-C", folder.to_str().ok_or("the bundle's path is not UTF-8")?];
        arguments.extend(words.iter().map(String::as_str));

        match program.started_by {
            StartedBy::Mpirun => {
                let outcome = job(run, &folder)?.capture("/usr/bin/env".as_ref(), &arguments)?;
                check_status(outcome.status, &outcome.stderr)?;
                Ok(outcome.stdout)
            }
            StartedBy::Itself => {
                let mut command = Command::new("timeout");
                command.arg(DEADLINE.as_secs().to_string()).arg("env").args(arguments);
                let output = command.output()?;
                check_status(output.status, &String::from_utf8_lossy(&output.stderr))?;
                Ok(String::from_utf8(output.stdout)?)
            }
        }
    }
}

/// The MPI job of a `run` whose programs are in `folder`.
fn job(run: &Run, folder: &Path) -> Result<Job> {
    let mut job = Job::new(run.ranks).deadline(DEADLINE);
    if run.mpi.is_some() {
        let launcher = Launcher::at(folder.join("bin/mpirun"))?;
        job = job.launcher(launcher).env("LD_LIBRARY_PATH", folder.join("lib"));
    } else if env::var_os(SINGLE_COPY).is_none() && ptrace_is_allowed() {
        job = job.launcher_env(SINGLE_COPY, "cma");
    }
    if run.nodes > 1 {
        let placement: Vec<_> = (0..run.ranks).map(|rank| rank * run.nodes / run.ranks).collect();
        job = job.hosts(&placement);
    }
    Ok(job)
}

/// Replaces a `word` of a command if it is a placeholder.
fn fill_in(word: &str, folder: &Path, seconds: f64) -> String {
    match word {
        "{seconds}" => seconds.to_string(),
        // This finds the user's own Python. Open MPI puts its folder first on the ranks' `PATH`,
        // and that folder may hold another.
        "{python}" => find_program("python3").unwrap_or("python3".into()).display().to_string(),
        "{preload}" => format!("LD_PRELOAD={}", folder.join("liballcomm_preload.so").display()),
        _ => word.into(),
    }
}

fn check_status(status: ExitStatus, stderr: &str) -> Result {
    if status.success() { Ok(()) } else { Err(format!("{status}: {}", stderr.trim()).into()) }
}

/// Whether one rank may read another's memory, as a single-copy transfer does. Yama's scopes from 2
/// up forbid that.
fn ptrace_is_allowed() -> bool {
    match fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope") {
        Ok(scope) => matches!(scope.trim(), "0" | "1"),
        Err(_) => true,
    }
}

/// The figures that a solver has printed.
#[derive(Clone, Copy)]
struct Solve {
    time_us: f64,
    communication_share: Option<f64>,
}

impl Solve {
    fn parse(output: &str) -> Result<Self> {
        let number_after =
            |label| output.lines().find_map(|line| line.strip_prefix(label)?.parse::<f64>().ok());
        let seconds = number_after("seconds in all: ").ok_or("it printed no time")?;
        let communication_share = number_after("share of communication: ");
        Ok(Self { time_us: seconds * 1e6, communication_share })
    }

    /// The solve with the median time.
    fn median(mut solves: Vec<Self>) -> Self {
        solves.sort_by(|a, b| a.time_us.total_cmp(&b.time_us));
        solves[solves.len() / 2]
    }
}
