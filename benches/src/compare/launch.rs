//! Makes one run on this node.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use allcomm_launch::{Job, Launcher, find_program, hosts_available};

use crate::error::Result;
use crate::results::{PeerTime, Report, Row};
use crate::runs::Run;

pub const DEADLINE: Duration = Duration::from_secs(600);

/// How often each side of a solver's comparison runs, in turns.
const SOLVES: usize = 5;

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
        let has_gpu = Command::new("nvidia-smi")
            .arg("-L")
            .output()
            .is_ok_and(|output| output.stdout.starts_with(b"GPU"));
        Ok(Self { bundle, cores: thread::available_parallelism()?.get(), has_gpu })
    }

    pub fn lacks(&self, run: &Run) -> Option<String> {
        match run.mpi {
            _ if run.ranks > self.cores => Some(format!("the node has {} cores", self.cores)),
            _ if run.needs_gpu && !self.has_gpu => Some("the node has no GPU".into()),
            _ if run.nodes > 1 => hosts_available().err(),
            Some(mpi) if !self.bundle.join("peers").join(mpi).exists() => {
                Some(format!("the bundle has no {mpi}"))
            }
            _ => None,
        }
    }

    pub fn measure(&self, run: &Run, seconds: f64) -> Result<Report> {
        let Some(peer_command) = &run.peer_command else {
            let mut report = self.report(run, &run.command, seconds)?;
            if let Some(command) = &run.single_threaded {
                report.keep_faster_mpi(&self.report(run, command, seconds)?);
            }
            return Ok(report);
        };
        let mut solves = [[(0.0, None); SOLVES]; 2];
        for turn in 0..2 * SOLVES {
            let output = self.output(run, [&run.command, peer_command][turn % 2], seconds)?;
            let number = |label| {
                output.lines().find_map(|line| line.strip_prefix(label)?.parse::<f64>().ok())
            };
            solves[turn % 2][turn / 2] = (
                number("seconds in all: ").ok_or("it printed no time")? * 1e6,
                number("share of communication: "),
            );
        }
        let [(time_us, share), (theirs, their_share)] = solves.map(|mut solves| {
            *solves.select_nth_unstable_by(SOLVES / 2, |a, b| a.0.total_cmp(&b.0)).1
        });
        let peers = vec![PeerTime { name: "mpi".into(), time_us: theirs, thread_level: None }];
        let rest = [("communication_share", share), ("mpi_communication_share", their_share)];
        let rest = rest
            .into_iter()
            .filter_map(|(name, share)| Some((name.into(), share?.into())))
            .chain([("ranks".into(), run.ranks.into())])
            .collect();
        let row = Row { collective: "whole solve".into(), bytes: 0, time_us, peers, rest };
        Ok(Report { rows: vec![row], ..Report::default() })
    }

    fn report(&self, run: &Run, command: &str, seconds: f64) -> Result<Report> {
        let output = self.output(run, command, seconds)?;
        // A library may print a banner first.
        let json = &output[output.find('{').ok_or("it printed no JSON")?..];
        Ok(serde_json::from_str(json)?)
    }

    fn output(&self, run: &Run, command: &str, seconds: f64) -> Result<String> {
        let mut job = Job::new(run.ranks).deadline(DEADLINE);
        let mut folder = self.bundle.clone();
        if let Some(mpi) = run.mpi {
            folder = folder.join("peers").join(mpi);
            job = job
                .launcher(Launcher::at(folder.join("bin/mpirun"))?)
                .env("LD_LIBRARY_PATH", folder.join("lib"));
        } else if env::var_os(SINGLE_COPY).is_none() && may_trace() {
            job = job.launcher_env(SINGLE_COPY, "cma");
        }
        if run.nodes > 1 {
            job =
                job.hosts(&Vec::from_iter((0..run.ranks).map(|rank| rank * run.nodes / run.ranks)));
        }
        let fill = |word: &str| match word {
            "{seconds}" => seconds.to_string(),
            // The user's own: Open MPI puts its folder, and perhaps another, first on the ranks' `PATH`.
            "{python}" => find_program("python3").unwrap_or("python3".into()).display().to_string(),
            "{preload}" => format!("LD_PRELOAD={}", folder.join("liballcomm_preload.so").display()),
            word => word.into(),
        };
        let words: Vec<_> = command.split_whitespace().map(fill).collect();
        let mut arguments = vec!["-C", folder.to_str().ok_or("the bundle's path is not UTF-8")?];
        arguments.extend(words.iter().map(String::as_str));
        if ["-m allcomm", "--threads"].iter().any(|it| command.contains(it)) {
            let output = Command::new("timeout")
                .arg(DEADLINE.as_secs().to_string())
                .arg("env")
                .args(arguments)
                .output()?;
            let failure =
                || format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim());
            return if output.status.success() {
                Ok(String::from_utf8(output.stdout)?)
            } else {
                Err(failure().into())
            };
        }
        let outcome = job.capture("/usr/bin/env".as_ref(), &arguments)?;
        match outcome.status.success() {
            true => Ok(outcome.stdout),
            false => Err(format!("{}: {}", outcome.status, outcome.stderr.trim()).into()),
        }
    }
}

/// Open MPI 4 is at its best with single copies, which some builds leave off.
const SINGLE_COPY: &str = "OMPI_MCA_btl_vader_single_copy_mechanism";

fn may_trace() -> bool {
    std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope")
        .map_or(true, |scope| scope.trim() < "2")
}
