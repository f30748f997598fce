//! Several hosts on one machine.
//!
//! A host is a network namespace with one veth link to a bridge. The bridge has a namespace of its
//! own, so the machine's network is untouched and the hosts can reach nothing but each other.
//! The launcher starts in the first host, and enters the others through an agent that stands in
//! for ssh. Entering a host also gives a process that host's name and an empty `/dev/shm`
//! of 64 MiB, as a container has.

use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::{fs, io};

use crate::launcher::{Flavor, find_program};
use crate::temp_folder::{TempFolder, unique_name};

/// The script that runs a program on a host: `enter HOST PROGRAM [ARGUMENT...]`.
const ENTER: &str = r#"#!/bin/sh
PATH=$PATH:/usr/sbin:/sbin
exec ip netns exec "$1" unshare --uts --mount --ipc sh -ec '
    echo "$1" >/proc/sys/kernel/hostname
    mount --bind "$0/hosts" /etc/hosts
    mount -t tmpfs -o size=64m tmpfs /dev/shm
    shift
    exec "$@"' "${0%/*}" "$@"
"#;

/// The script that stands in for ssh: `agent HOST SHELL-WORDS...`.
const AGENT: &str = r#"#!/bin/sh
host=$1
shift
exec "${0%/*}/enter" "$host" sh -c "$*"
"#;

/// Whether [`Job::hosts`](crate::Job::hosts) works on this machine, and if not, why.
pub fn hosts_available() -> Result<(), String> {
    static ANSWER: OnceLock<Result<(), String>> = OnceLock::new();
    let probe = || run(&mut Hosts::new(&[0])?.command("true"));
    ANSWER.get_or_init(|| probe().map_err(|error| error.to_string())).clone()
}

/// The hosts of one job. Dropping them removes them.
pub(crate) struct Hosts {
    ip: PathBuf,
    scripts: TempFolder,
    /// What the names of this job's namespaces begin with.
    prefix: String,
    /// The host of each rank.
    placement: Vec<usize>,
    namespaces: Vec<String>,
}

impl Hosts {
    /// Makes every host up to the highest that `placement` gives a rank.
    pub(crate) fn new(placement: &[usize]) -> io::Result<Self> {
        // SAFETY: `geteuid` has no preconditions.
        if unsafe { libc::geteuid() } != 0 {
            return Err(io::Error::other("only root can make network namespaces"));
        }
        let ip = ["ip", "/usr/sbin/ip", "/sbin/ip"].iter().find_map(find_program);
        let ip = ip.ok_or_else(|| io::Error::other("the `ip` program (iproute2) is missing"))?;
        let mut hosts = Self {
            ip,
            scripts: TempFolder::new()?,
            prefix: unique_name(),
            placement: placement.to_vec(),
            namespaces: Vec::new(),
        };
        for (name, text) in [("enter", ENTER), ("agent", AGENT)] {
            let path = hosts.scripts.path().join(name);
            fs::write(&path, text)?;
            fs::set_permissions(&path, fs::Permissions::from_mode(0o700))?;
        }

        let switch = format!("{}-switch", hosts.prefix);
        hosts.add_namespace(&switch)?;
        hosts.ip(&format!("-n {switch} link add name bridge0 up type bridge"))?;
        let mut table = String::from("127.0.0.1 localhost\n");
        let highest = placement.iter().copied().max().unwrap_or(0);
        for index in 0..=highest {
            let host = hosts.name(index);
            let address = format!("10.77.0.{}", index + 1);
            hosts.add_namespace(&host)?;
            hosts.ip(&format!(
                "-n {switch} link add name port{index} up master bridge0 \
                 type veth peer name eth0 netns {host}"
            ))?;
            hosts.ip(&format!("-n {host} address add {address}/24 dev eth0"))?;
            hosts.ip(&format!("-n {host} link set eth0 up"))?;
            hosts.ip(&format!("-n {host} link set lo up"))?;
            table += &format!("{address} {host}\n");
        }
        fs::write(hosts.scripts.path().join("hosts"), table)?;
        Ok(hosts)
    }

    /// The name of a host, and of its namespace.
    fn name(&self, index: usize) -> String {
        format!("{}-host{index}", self.prefix)
    }

    /// The name of the host that gets `rank`.
    pub(crate) fn host_of(&self, rank: usize) -> String {
        self.name(self.placement[rank])
    }

    /// A command that runs `program` on the host of rank 0.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(self.scripts.path().join("enter"));
        command.arg(self.host_of(0)).arg(program);
        command
    }

    /// Tells a launcher how to reach the hosts, and MPICH's also which host gets each rank.
    pub(crate) fn introduce(&self, command: &mut Command, flavor: Flavor) {
        let agent = self.scripts.path().join("agent");
        match flavor {
            // These are variables and not options, because versions 4 and 5 differ in the names
            // and each ignores the other's variables. A rank's host is named with its program.
            Flavor::OpenMpi => command
                .env("OMPI_MCA_plm", "rsh")
                .env("OMPI_MCA_plm_rsh_agent", &agent)
                .env("PRTE_MCA_plm_ssh_agent", &agent)
                .env("OMPI_MCA_plm_rsh_no_tree_spawn", "1")
                .env("PRTE_MCA_plm_ssh_no_tree_spawn", "1")
                // A daemon that detached would no longer be a descendant that we can watch.
                .arg("--leave-session-attached")
                .args(["--mca", "pml", "ob1", "--mca", "btl", "self,vader,tcp"]),
            Flavor::Mpich => {
                let names: Vec<_> = self.placement.iter().map(|&host| self.name(host)).collect();
                command.args(["-launcher", "rsh", "-launcher-exec"]).arg(&agent);
                command.arg("-hosts").arg(names.join(","))
            }
        };
    }

    fn add_namespace(&mut self, name: &str) -> io::Result<()> {
        self.ip(&format!("netns add {name}"))?;
        self.namespaces.push(name.to_owned());
        Ok(())
    }

    fn ip(&self, words: &str) -> io::Result<()> {
        run(Command::new(&self.ip).args(words.split_whitespace()))
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        // The links and the bridge go with their namespaces.
        for name in &self.namespaces {
            let _ = self.ip(&format!("netns delete {name}"));
        }
    }
}

fn run(command: &mut Command) -> io::Result<()> {
    let output = command.stdin(Stdio::null()).output()?;
    if output.status.success() {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(format!("{command:?} failed: {}", said.trim())))
}
