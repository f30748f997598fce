//! Describes a job, turns it into a launcher's command line, and runs that.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{PoisonError, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use crate::hosts::Hosts;
use crate::launcher::Spread;
use crate::temp_folder::TempFolder;
use crate::{Flavor, Launcher, Outcome, in_rank, watch};

/// The right to use the cores. Tests run on parallel threads, and busy jobs that shared the cores
/// would miss their deadlines, so a job takes this alone unless it is mostly idle.
static CORES: RwLock<()> = RwLock::new(());

/// What the path of a test must contain if that test starts a job.
///
/// `cargo xtask test --mpi NAME` repeats only such tests. A job refuses to start from any other
/// test, so that none is left out by mistake.
pub const MPI_TAG: &str = "mpi_";

/// An MPI job that has yet to start. It is over when its last process ends, launcher or not.
#[derive(Clone, Debug)]
#[must_use = "a job does nothing until it is run"]
pub struct Job {
    pub(crate) ranks: usize,
    /// The variables of all ranks, each as `NAME=value`.
    env: Vec<OsString>,
    /// The further variables of each rank, in the same form.
    rank_env: Vec<Vec<OsString>>,
    launcher_env: BTreeMap<OsString, OsString>,
    deadline: Duration,
    mostly_idle: bool,
    launcher: Option<Launcher>,
    /// The host of each rank, if the job runs on hosts made of network namespaces.
    placement: Option<Vec<usize>>,
    /// The words that go before the program on each rank.
    wrapper: Vec<String>,
}

/// How a job ended before its deadline.
struct Ending {
    status: ExitStatus,
    elapsed: Duration,
}

impl Job {
    /// A job of `ranks` ranks on this machine.
    #[track_caller]
    pub fn new(ranks: usize) -> Self {
        assert!(ranks > 0, "a job needs at least one rank");
        Self {
            ranks,
            env: Vec::new(),
            rank_env: vec![Vec::new(); ranks],
            launcher_env: BTreeMap::new(),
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
        self.rank_env[rank].push(assignment(name.as_ref(), value.as_ref()));
        self
    }

    /// Sets a variable for the launcher, which may pass it on.
    pub fn launcher_env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.launcher_env.insert(name.as_ref().into(), value.as_ref().into());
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
        Ok(self.launch(program.as_ref(), args, Stdio::inherit(), Stdio::inherit())?.status)
    }

    /// Does what [`run`](Self::run) does, with an error in place of a panic.
    pub fn capture(&self, program: &Path, args: &[&str]) -> io::Result<Outcome> {
        // Unlike pipes, files never fill up and need no threads to drain them.
        let folder = TempFolder::new()?;
        let stdout_path = folder.path().join("stdout");
        let stderr_path = folder.path().join("stderr");
        let stdout_file = File::create(&stdout_path)?;
        let stderr_file = File::create(&stderr_path)?;
        let ending = self.launch(program, args, stdout_file.into(), stderr_file.into());
        let stdout = read_text(&stdout_path)?;
        let stderr = read_text(&stderr_path)?;
        match ending {
            Ok(Ending { status, elapsed }) => Ok(Outcome { status, stdout, stderr, elapsed }),
            Err(error) => Err(io::Error::new(error.kind(), format!("{error}\n{stdout}{stderr}"))),
        }
    }

    fn launch(
        &self,
        program: &Path,
        args: &[&str],
        stdout: Stdio,
        stderr: Stdio,
    ) -> io::Result<Ending> {
        assert_test_is_tagged();
        let _shared_cores;
        let _own_cores;
        if self.mostly_idle {
            _shared_cores = CORES.read().unwrap_or_else(PoisonError::into_inner);
        } else {
            _own_cores = CORES.write().unwrap_or_else(PoisonError::into_inner);
        }
        let launcher = match &self.launcher {
            Some(launcher) => launcher.clone(),
            None => Launcher::find()?,
        };
        let hosts = self.placement.as_deref().map(Hosts::new).transpose()?;
        let mut command = self.command(&launcher, hosts.as_ref(), program, args);
        // Open MPI's launchers race to make and remove a shared folder, and a killed one leaves it.
        let session = TempFolder::new()?;
        command.env("OMPI_MCA_orte_tmpdir_base", session.path());
        command.env("PRTE_MCA_prte_tmpdir_base", session.path());
        command.envs(&self.launcher_env);
        command.stdin(Stdio::null()).stdout(stdout).stderr(stderr);

        let start = Instant::now();
        let Some(status) = watch::run(&mut command, self.deadline)? else {
            let why = format!("the job passed its deadline of {:?} and was killed", self.deadline);
            return Err(io::Error::new(io::ErrorKind::TimedOut, why));
        };
        Ok(Ending { status, elapsed: start.elapsed() })
    }

    fn command(
        &self,
        launcher: &Launcher,
        hosts: Option<&Hosts>,
        program: &Path,
        args: &[&str],
    ) -> Command {
        let mut command;
        if let Some(hosts) = hosts {
            command = hosts.command(launcher.path());
            launcher.fit(&mut command, self.ranks, Spread::SeveralHosts);
            hosts.introduce(&mut command, launcher.flavor());
        } else {
            command = Command::new(launcher.path());
            launcher.fit(&mut command, self.ranks, Spread::OneHost);
        }

        // Ranks that differ each get a section of their own, and launchers number them in order.
        let are_alike = hosts.is_none() && self.rank_env.iter().all(Vec::is_empty);
        let ranks_per_section = if are_alike { self.ranks } else { 1 };
        for rank in (0..self.ranks).step_by(ranks_per_section) {
            if rank > 0 {
                command.arg(":");
            }
            command.arg("-n").arg(ranks_per_section.to_string());
            if let Some(hosts) = hosts
                && launcher.flavor() == Flavor::OpenMpi
            {
                command.arg("--host").arg(hosts.host_of(rank));
            }
            // `env` works the same under every launcher and on every host; their options don't.
            command.arg("env").args(&self.env).args(&self.rank_env[rank]);
            command.args(&self.wrapper).arg(program).args(args);
        }
        command
    }
}

/// Panics in a test whose path lacks the [`MPI_TAG`].
///
/// The test harness names each test's thread after the test. Other programs start jobs from `main`.
fn assert_test_is_tagged() {
    let thread = thread::current();
    let name = thread.name().expect("only a test's own thread, or `main`, may start a job");
    assert!(
        name == "main" || name.contains(MPI_TAG),
        "the test {name} starts a job, so its name or its module's must begin with `{MPI_TAG}`"
    );
}

fn read_text(path: &Path) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
}

fn assignment(name: &OsStr, value: &OsStr) -> OsString {
    [name, value].join(OsStr::new("="))
}
