//! Describes a job, turns it into a launcher's command line, and runs that.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{PoisonError, RwLock};
use std::time::{Duration, Instant};

use crate::hosts::Hosts;
use crate::scratch::Scratch;
use crate::{Flavor, Launcher, Outcome, in_rank, watch};

/// Tests run on parallel threads, and jobs that shared the cores would miss their deadlines.
static CORES: RwLock<()> = RwLock::new(());

/// An MPI job that has yet to start. It is over when its last process ends, launcher or not.
#[derive(Clone, Debug)]
#[must_use = "a job does nothing until it is run"]
pub struct Job {
    pub(crate) ranks: usize,
    /// `NAME=value`, for all ranks.
    env: Vec<OsString>,
    rank_env: Vec<(usize, OsString)>,
    launcher_env: Vec<(OsString, OsString)>,
    deadline: Duration,
    mostly_idle: bool,
    launcher: Option<Launcher>,
    placement: Option<Vec<usize>>,
    wrapper: Vec<String>,
}

impl Job {
    /// A job of `ranks` ranks on this machine.
    #[track_caller]
    pub fn new(ranks: usize) -> Self {
        assert!(ranks > 0, "a job needs at least one rank");
        Self {
            ranks,
            env: Vec::new(),
            rank_env: Vec::new(),
            launcher_env: Vec::new(),
            deadline: Duration::from_secs(120),
            mostly_idle: false,
            launcher: None,
            placement: None,
            wrapper: Vec::new(),
        }
    }

    /// Sets a variable on every rank, but not for the launcher.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.env.push(assignment(name.as_ref(), value.as_ref()));
        self
    }

    /// Sets a variable on one rank. It wins over [`env`](Self::env).
    #[track_caller]
    pub fn rank_env(
        mut self,
        rank: usize,
        name: impl AsRef<OsStr>,
        value: impl AsRef<OsStr>,
    ) -> Self {
        assert!(rank < self.ranks, "a job of {} ranks has no rank {rank}", self.ranks);
        self.rank_env.push((rank, assignment(name.as_ref(), value.as_ref())));
        self
    }

    /// Sets a variable for the launcher, which may pass it on.
    pub fn launcher_env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.launcher_env.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// Lets the job run at the same time as others that mostly sleep.
    pub fn mostly_idle(mut self) -> Self {
        self.mostly_idle = true;
        self
    }

    /// How long the job may run before its processes are killed. The default is 120 s.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Uses this launcher in place of [`Launcher::find`]'s.
    pub fn launcher(mut self, launcher: Launcher) -> Self {
        self.launcher = Some(launcher);
        self
    }

    /// Puts rank `i` on host `placement[i]`, where [`hosts_available`](crate::hosts_available).
    ///
    /// MPICH 4.0.2 often hangs on more than two hosts, and reports each run of neighbouring ranks
    /// on a host as a node of its own.
    #[track_caller]
    pub fn hosts(mut self, placement: &[usize]) -> Self {
        assert_eq!(placement.len(), self.ranks, "a placement names one host for each rank");
        self.placement = Some(placement.to_vec());
        self
    }

    /// Starts each rank through another program, such as a sanitizer, given with its arguments.
    pub fn wrap(mut self, prefix: &[&str]) -> Self {
        self.wrapper.extend(prefix.iter().map(|&word| word.to_owned()));
        self
    }

    /// Runs `program` on the ranks and captures their output.
    ///
    /// # Panics
    ///
    /// If the job can't start or passes its deadline.
    #[track_caller]
    pub fn run(self, program: impl AsRef<Path>, args: &[&str]) -> Outcome {
        assert!(!in_rank(), "a rank can't start a job; guard this call with `!in_rank()`");
        match self.capture(program.as_ref(), args) {
            Ok(outcome) => outcome,
            Err(error) => panic!("{}: {error}", program.as_ref().display()),
        }
    }

    /// Runs `program` on the ranks, which write to our own standard output and error.
    ///
    /// Passing the deadline is an error of kind [`io::ErrorKind::TimedOut`].
    pub fn status(self, program: impl AsRef<Path>, args: &[&str]) -> io::Result<ExitStatus> {
        Ok(self.launch(program.as_ref(), args, Stdio::inherit(), Stdio::inherit())?.0)
    }

    /// [`run`](Self::run), with an error in place of a panic.
    pub fn capture(&self, program: &Path, args: &[&str]) -> io::Result<Outcome> {
        // Unlike pipes, files never fill up and need no threads to drain them.
        let scratch = Scratch::new()?;
        let [out, err] = ["stdout", "stderr"].map(|name| scratch.path().join(name));
        let end =
            self.launch(program, args, File::create(&out)?.into(), File::create(&err)?.into());
        let read = |path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let stdout = read(&out)?;
        let stderr = read(&err)?;
        match end {
            Ok((status, elapsed)) => Ok(Outcome { status, stdout, stderr, elapsed }),
            Err(error) => Err(io::Error::new(error.kind(), format!("{error}\n{stdout}{stderr}"))),
        }
    }

    fn launch(
        &self,
        program: &Path,
        args: &[&str],
        stdout: Stdio,
        stderr: Stdio,
    ) -> io::Result<(ExitStatus, Duration)> {
        let _turn = match self.mostly_idle {
            true => (Some(CORES.read().unwrap_or_else(PoisonError::into_inner)), None),
            false => (None, Some(CORES.write().unwrap_or_else(PoisonError::into_inner))),
        };
        let launcher = self.launcher.clone().map_or_else(Launcher::find, Ok)?;
        let last_host = self.placement.iter().flatten().max();
        let hosts = last_host.map(|last| Hosts::new(last + 1)).transpose()?;
        let mut command = self.command(&launcher, hosts.as_ref(), program, args);
        // Open MPI's launchers race to make and remove a shared folder, and a killed one leaves it.
        let session = Scratch::new()?;
        command.env("OMPI_MCA_orte_tmpdir_base", session.path());
        command.env("PRTE_MCA_prte_tmpdir_base", session.path());
        command.envs(self.launcher_env.iter().cloned());
        command.stdin(Stdio::null()).stdout(stdout).stderr(stderr);

        let start = Instant::now();
        let status = watch::run(&mut command, self.deadline)?.ok_or_else(|| {
            let why = format!("the job passed its deadline of {:?} and was killed", self.deadline);
            io::Error::new(io::ErrorKind::TimedOut, why)
        })?;
        Ok((status, start.elapsed()))
    }

    fn command(
        &self,
        launcher: &Launcher,
        hosts: Option<&Hosts>,
        program: &Path,
        args: &[&str],
    ) -> Command {
        let placed = hosts.zip(self.placement.as_deref());
        let mut command = match placed {
            Some((hosts, placement)) => hosts.command(placement[0], launcher.path()),
            None => Command::new(launcher.path()),
        };
        launcher.fit(&mut command, self.ranks, placed.is_some());
        if let Some((hosts, placement)) = placed {
            hosts.place(&mut command, launcher.flavor(), placement);
        }

        // Ranks that differ each get a section of their own, and launchers number them in order.
        let alike = self.rank_env.is_empty() && placed.is_none();
        let (sections, ranks_each) = if alike { (1, self.ranks) } else { (self.ranks, 1) };
        for rank in 0..sections {
            if rank > 0 {
                command.arg(":");
            }
            command.arg("-n").arg(ranks_each.to_string());
            if let (Some((hosts, placement)), Flavor::OpenMpi) = (placed, launcher.flavor()) {
                command.arg("--host").arg(hosts.name(placement[rank]));
            }
            // `env` works the same under every launcher and on every host; their options don't.
            let own = self.rank_env.iter().filter(|(owner, _)| *owner == rank);
            command.arg("env").args(&self.env).args(own.map(|(_, assignment)| assignment));
            command.args(&self.wrapper).arg(program).args(args);
        }
        command
    }
}

fn assignment(name: &OsStr, value: &OsStr) -> OsString {
    [name, value].join(OsStr::new("="))
}
