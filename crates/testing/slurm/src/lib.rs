//! A private Slurm cluster of two nodes, for tests.
//!
//! Its nodes are hosts made of network namespaces, which only root can enter, so Slurm runs with no authentication and no
//! munge. Each daemon has a namespace of process ids too, whose first process ends when a pipe of ours closes. That ends
//! everything that the daemon has started, even if the test is killed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{env, io};

use allcomm_launch::{Hosts, Network, Outcome, TempFolder};

/// The number of nodes. The first also runs the controller, and the scripts.
const NODES: usize = 2;

/// How long one script may run.
const DEADLINE: Duration = Duration::from_secs(300);

/// Two clusters at once would starve each other's ranks.
static TURN: Mutex<()> = Mutex::new(());

/// A running cluster. Dropping it ends its daemons and its jobs.
pub struct Cluster {
    daemons: Vec<Child>,
    hosts: Hosts,
    folder: TempFolder,
    /// Where Debian's packages have been unpacked.
    root: PathBuf,
    plugins: PathBuf,
    _turn: MutexGuard<'static, ()>,
}

impl Cluster {
    /// Starts the Slurm whose Debian packages have been unpacked in `root`, and waits until its nodes are idle.
    pub fn start(root: &Path) -> io::Result<Self> {
        let mut cluster = Self {
            _turn: TURN.lock().unwrap_or_else(PoisonError::into_inner),
            daemons: Vec::new(),
            hosts: Hosts::new(&Vec::from_iter(0..NODES), Network::Plain)?,
            folder: TempFolder::new()?,
            root: root.into(),
            plugins: root.join(format!("usr/lib/{}-linux-gnu/slurm-wlm", env::consts::ARCH)),
        };
        fs::write(cluster.folder.path().join("slurm.conf"), cluster.configuration())?;
        // A node has no cgroups mounted. Unless the plugin is named, slurmd looks for them, though nothing here uses any.
        fs::write(cluster.folder.path().join("cgroup.conf"), "CgroupPlugin=cgroup/v1\n")?;
        cluster.start_daemon(0, "slurmctld", &[])?;
        let step_daemon = cluster.daemon("slurmstepd");
        for node in 0..NODES {
            cluster.start_daemon(node, "slurmd", &["-d".as_ref(), &step_daemon])?;
        }
        let wait = format!(
            "for try in $(seq 100); do
                 [ \"$(sinfo --noheader --states=idle --format=%D)\" = {NODES} ] && exit
                 sleep 0.3
             done
             tail *.log; exit 1"
        );
        let outcome = cluster.run(&wait)?;
        if !outcome.status.success() {
            return Err(io::Error::other(format!("Slurm has not started:\n{}", outcome.output())));
        }
        Ok(cluster)
    }

    /// Runs a shell `script` on the first node, in a folder that all nodes share, with Slurm's commands on its path.
    pub fn run(&self, script: &str) -> io::Result<Outcome> {
        let mut command = self.command(0, "sh");
        command.args(["-ec", script]);
        Outcome::of(&mut [command], DEADLINE)
    }

    fn configuration(&self) -> String {
        let folder = self.folder.path().display();
        let plugins = self.plugins.display();
        let controller = self.hosts.host_of(0);
        let nodes = Vec::from_iter((0..NODES).map(|node| self.hosts.host_of(node))).join(",");
        format!(
            "ClusterName=test
SlurmctldHost={controller}
AuthType=auth/none
CredType=cred/none
SlurmUser=root
PluginDir={plugins}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
TmpFS={folder}/%n
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
NodeName={nodes} CPUs=4
PartitionName=all Nodes=ALL Default=YES
"
        )
    }

    /// The path of a daemon. Some of Debian's releases add a suffix to its name.
    fn daemon(&self, name: &str) -> PathBuf {
        let with_suffix = self.root.join(format!("usr/sbin/{name}-wlm"));
        if with_suffix.exists() { with_suffix } else { with_suffix.with_file_name(name) }
    }

    fn start_daemon(&mut self, node: usize, name: &str, options: &[&Path]) -> io::Result<()> {
        let log = File::create(self.folder.path().join(format!("{name}-{node}.log")))?;
        let mut command = self.command(node, "unshare");
        command.args(["--pid", "--fork", "--kill-child", "--mount-proc"]);
        // While the shell waits for `cat`, it also reaps the steps' daemons, which are orphans.
        command.args(["sh", "-c", r#""$@" & cat; exit"#, "sh"]);
        command.arg(self.daemon(name)).arg("-D").args(options);
        command.stdin(Stdio::piped()).stdout(log.try_clone()?).stderr(log);
        self.daemons.push(command.spawn()?);
        Ok(())
    }

    /// A command on a `node`, which inherits nothing of any real cluster that the tests run on.
    fn command(&self, node: usize, program: &str) -> Command {
        let folder = self.folder.path();
        let mut command = self.hosts.command(node, program);
        command.env_clear().current_dir(folder).env("TMPDIR", folder);
        command.env("PATH", format!("{}/usr/bin:/usr/bin:/bin", self.root.display()));
        command.env("LD_LIBRARY_PATH", &self.plugins).env("SLURM_CONF", folder.join("slurm.conf"));
        // The ranks may outnumber the cores.
        command.env("OMPI_MCA_mpi_yield_when_idle", "1");
        command
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for daemon in &mut self.daemons {
            // This closes the pipe, and returns once the namespace is empty.
            let _ = daemon.wait();
        }
    }
}
