//! Several hosts on one machine.
//!
//! A host is a network namespace with one veth link to a bridge. The bridge has a namespace of its
//! own, so the machine's network is untouched and the hosts can reach nothing but each other.
//! An MPI's launcher starts in the first host, and enters the others through an agent that stands in
//! for ssh. Entering a host also gives a process that host's name and an empty `/dev/shm`
//! of 64 MiB, as a container has. Host `i` has the address 10.77.0.`i + 1`, on `eth0`.

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::Duration;
use std::{fs, io, thread};

use crate::accident::{self, Accident};
use crate::launcher::{Flavor, find_program};
use crate::temp_folder::{TempFolder, unique_name};

/// The script that runs a program on a host: `enter HOST PROGRAM [ARGUMENT...]`.
const ENTER: &str = r#"#!/bin/sh
PATH=$PATH:/usr/sbin:/sbin
exec ip netns exec "$1" unshare --uts --mount --ipc sh -ec '
    echo "$1" >/proc/sys/kernel/hostname
    mount --bind "$0/$1.hosts" /etc/hosts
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
    let probe = || run(&mut Hosts::new(&[0], Network::Plain)?.command(0, "true")).map(drop);
    ANSWER.get_or_init(|| probe().map_err(|error| error.to_string())).clone()
}

/// The address of the `host` with that number, on `eth0`.
pub fn host_address(host: usize) -> Ipv4Addr {
    address_on(0, host)
}

fn address_on(link: u8, host: usize) -> Ipv4Addr {
    Ipv4Addr::new(10, 77 + link, 0, u8::try_from(host + 1).expect("a network has 254 hosts"))
}

fn hardware_address_on(link: u8, host: usize) -> String {
    format!("02:00:00:00:{link:02x}:{host:02x}")
}

/// What the hosts' networks look like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    /// A host has only `eth0`, and its name stands for that address.
    Plain,
    /// A host's own name stands for a loopback address, as on Debian. Its first interface is `docker0`, which leads nowhere
    /// and has the same address on all hosts. `eth1` is on a second network that works, 10.78.0.0/24.
    Misleading,
}

/// The hosts of one job. Dropping them removes them.
pub struct Hosts {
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
    pub fn new(placement: &[usize], network: Network) -> io::Result<Self> {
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
        hosts.add_script("enter", ENTER)?;
        hosts.add_script("agent", AGENT)?;
        for accident in Accident::ALL {
            hosts.add_script(accident.name(), &accident.script(&hosts.prefix))?;
        }

        hosts.add_namespace(&hosts.switch())?;
        for host in 0..hosts.count() {
            hosts.add_namespace(&hosts.name(host))?;
            hosts.configure(&hosts.name(host), &["link set lo up".into()])?;
            hosts.write_names(host, network)?;
            if network == Network::Misleading {
                hosts.add_decoy(host)?;
            }
        }
        hosts.add_network(0)?;
        if network == Network::Misleading {
            hosts.add_network(1)?;
        }
        for namespace in &hosts.namespaces {
            hosts.wait_for_links(namespace)?;
        }
        Ok(hosts)
    }

    /// The host of each rank.
    pub(crate) fn placement(&self) -> &[usize] {
        &self.placement
    }

    fn count(&self) -> usize {
        self.placement.iter().max().map_or(1, |highest| highest + 1)
    }

    fn add_script(&self, name: &str, text: &str) -> io::Result<()> {
        let path = self.scripts.path().join(name);
        fs::write(&path, text)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700))
    }

    /// Writes the `/etc/hosts` of a `host`.
    fn write_names(&self, host: usize, network: Network) -> io::Result<()> {
        let mut table = String::from("127.0.0.1 localhost\n");
        for other in 0..self.count() {
            let address = match network {
                Network::Misleading if other == host => Ipv4Addr::new(127, 0, 1, 1),
                _ => host_address(other),
            };
            table += &format!("{address} {}\n", self.name(other));
        }
        fs::write(self.scripts.path().join(format!("{}.hosts", self.name(host))), table)
    }

    /// Gives a `host` a bridge that is up, as Docker's is while a container runs.
    fn add_decoy(&self, host: usize) -> io::Result<()> {
        let commands = [
            "link add name docker0 up type bridge",
            "link add name veth0 up master docker0 type veth peer name container0",
            "link set container0 up",
            "address add 172.17.0.1/16 dev docker0",
        ];
        self.configure(&self.name(host), &commands.map(String::from))
    }

    /// Connects all hosts to a new bridge, through the interface that has the number `link`.
    fn add_network(&self, link: u8) -> io::Result<()> {
        let mut on_switch = vec![format!("link add name bridge{link} up type bridge")];
        on_switch.extend((0..self.count()).map(|host| {
            format!(
                "link add name port{link}-{host} up master bridge{link} \
                 type veth peer name eth{link} address {} netns {}",
                hardware_address_on(link, host),
                self.name(host)
            )
        }));
        self.configure(&self.switch(), &on_switch)?;
        for host in 0..self.count() {
            let mut commands = vec![
                format!("address add {}/24 dev eth{link}", address_on(link, host)),
                format!("link set eth{link} up"),
            ];
            // Otherwise a failure of ARP would tell a host that a link has been cut.
            commands.extend((0..self.count()).filter(|&other| other != host).map(|other| {
                format!(
                    "neighbour add {} lladdr {} dev eth{link} nud permanent",
                    address_on(link, other),
                    hardware_address_on(link, other)
                )
            }));
            self.configure(&self.name(host), &commands)?;
        }
        Ok(())
    }

    /// Waits until the kernel has noticed that a `namespace`'s links are up, which it may put off for a second.
    fn wait_for_links(&self, namespace: &str) -> io::Result<()> {
        const PAUSE: Duration = Duration::from_millis(10);
        let show = |words: &[&str]| {
            run(Command::new(&self.ip)
                .args(["-n", namespace, "-brief", "link", "show"])
                .args(words))
        };
        for _ in 0..500 {
            let links = show(&["up"])?;
            let Some(late) = links.lines().find(|line| line.contains("DOWN ")) else {
                return Ok(());
            };
            // Newer kernels bring a link up to date when it is asked for by its name.
            show(&["dev", late.split(['@', ' ']).next().unwrap_or_default()])?;
            thread::sleep(PAUSE);
        }
        Err(io::Error::other(format!("a link of {namespace} has not come up")))
    }

    /// The namespace of the bridges.
    fn switch(&self) -> String {
        format!("{}-switch", self.prefix)
    }

    /// The name of a host, and of its namespace.
    fn name(&self, index: usize) -> String {
        format!("{}-host{index}", self.prefix)
    }

    /// The name of the host that gets `rank`.
    pub fn host_of(&self, rank: usize) -> String {
        self.name(self.placement[rank])
    }

    /// A command that runs `program` on the host of a `rank`.
    pub fn command(&self, rank: usize, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(self.scripts.path().join("enter"));
        command.arg(self.host_of(rank)).arg(program).env(accident::FOLDER, self.scripts.path());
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
        run(Command::new(&self.ip).args(["netns", "add", name]))?;
        self.namespaces.push(name.to_owned());
        Ok(())
    }

    /// Has one run of `ip` carry out these `commands` in a `namespace`.
    fn configure(&self, namespace: &str, commands: &[String]) -> io::Result<()> {
        let batch = self.scripts.path().join("batch");
        fs::write(&batch, commands.join("\n") + "\n")?;
        run(Command::new(&self.ip).args(["-n", namespace, "-batch"]).arg(batch)).map(drop)
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        // The links and the bridge go with their namespaces.
        for name in &self.namespaces {
            let _ = run(Command::new(&self.ip).args(["netns", "delete", name]));
        }
    }
}

/// Runs a `command` that must succeed, and returns what it has printed.
fn run(command: &mut Command) -> io::Result<String> {
    let output = command.stdin(Stdio::null()).output()?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(format!("{command:?} failed: {}", said.trim())))
}
