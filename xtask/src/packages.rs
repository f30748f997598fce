//! Installs the system's packages, or says exactly how.

use std::fs;
use std::io::{self, IsTerminal};
use std::process::Command;

use allcomm_launch::{Flavor, find_program};

use crate::{Result, capture, execute};

/// Something a task needs from the system.
#[derive(Clone, Copy)]
pub enum Need {
    Mpi(Flavor),
    Libclang,
    Iproute2,
}

impl Need {
    fn name(self) -> String {
        match self {
            Self::Mpi(flavor) => flavor.to_string(),
            Self::Libclang => "libclang".into(),
            Self::Iproute2 => "iproute2".into(),
        }
    }
}

struct Manager {
    install: &'static str,
    openmpi: &'static str,
    mpich: Option<&'static str>,
    libclang: &'static str,
    iproute2: &'static str,
}

const MANAGERS: [Manager; 4] = [
    Manager {
        install: "apt-get install -y --no-install-recommends",
        openmpi: "openmpi-bin libopenmpi-dev",
        mpich: Some("mpich libmpich-dev"),
        libclang: "libclang-dev",
        iproute2: "iproute2",
    },
    Manager {
        install: "dnf install -y",
        openmpi: "openmpi-devel",
        mpich: Some("mpich-devel"),
        libclang: "clang-devel",
        iproute2: "iproute",
    },
    Manager {
        install: "zypper --non-interactive install",
        openmpi: "openmpi4-devel",
        mpich: Some("mpich-devel"),
        libclang: "clang-devel",
        iproute2: "iproute2",
    },
    Manager {
        install: "pacman -S --needed --noconfirm",
        openmpi: "openmpi",
        mpich: None,
        libclang: "clang",
        iproute2: "iproute2",
    },
];

impl Manager {
    fn program(&self) -> &str {
        self.install.split(' ').next().unwrap_or_default()
    }

    /// The command lines that install `needs`, if there are packages for them all.
    fn steps(&self, needs: &[Need]) -> Option<Vec<String>> {
        let packages = needs.iter().map(|need| match need {
            Need::Mpi(Flavor::OpenMpi) => Some(self.openmpi),
            Need::Mpi(Flavor::Mpich) => self.mpich,
            Need::Libclang => Some(self.libclang),
            Need::Iproute2 => Some(self.iproute2),
        });
        let packages = packages.collect::<Option<Vec<_>>>()?.join(" ");
        // A fresh Debian image has no package lists.
        let update = (self.program() == "apt-get").then(|| "apt-get update".to_owned());
        Some(update.into_iter().chain([format!("{} {packages}", self.install)]).collect())
    }
}

/// Installs `needs`. If it can't, the error has the command for someone who can.
pub fn install(needs: &[Need]) -> Result {
    let names = needs.iter().map(|need| need.name()).collect::<Vec<_>>().join(" and ");
    let manager = MANAGERS.iter().find(|manager| find_program(manager.program()).is_some());
    let Some(steps) = manager.and_then(|manager| manager.steps(needs)) else {
        return Err(format!(
            "missing: {names}, for which no package is known on this system. Install with headers, \
             or load the module, and try again; MPICC, MPIRUN and LIBCLANG_PATH say where to look"
        )
        .into());
    };
    let sudo = if is_root() { "" } else { "sudo " };
    let by_hand = steps.iter().map(|step| format!("{sudo}{step}")).collect::<Vec<_>>().join(" && ");
    let advice = format!("Run this, then try again:\n\n    {by_hand}\n");

    eprintln!("Missing: {names}. Installing the system's packages.");
    if !is_root() && !can_sudo() {
        return Err(format!("installing {names} takes root. {advice}").into());
    }
    let defaults = default_mpi();
    let (install, updates) = steps.split_last().expect("there is always an install step");
    for update in updates {
        // One unreachable source fails the update, yet the others may have what we need.
        let _ = execute(&mut as_root(update));
    }
    execute(&mut as_root(install)).map_err(|error| format!("{error}. {advice}"))?;

    let now = default_mpi();
    for (group, choice) in defaults.iter().filter(|&default| !now.contains(default)) {
        execute(&mut as_root(&format!("update-alternatives --set {group} {choice}")))?;
    }
    Ok(())
}

/// Debian's choice of MPI, by group of links. Installing another MPI can change it.
fn default_mpi() -> Vec<(&'static str, String)> {
    let choice = |group| {
        let path = fs::read_link(format!("/etc/alternatives/{group}")).ok()?;
        Some((group, path.to_str()?.to_owned()))
    };
    ["mpi", "mpirun"].into_iter().filter_map(choice).collect()
}

pub fn is_root() -> bool {
    // SAFETY: `geteuid` has no preconditions.
    unsafe { libc::geteuid() == 0 }
}

/// Asks for a password only if somebody is there to type it.
fn can_sudo() -> bool {
    capture(Command::new("sudo").args(["-n", "true"])).is_ok()
        || (io::stdin().is_terminal() && execute(Command::new("sudo").arg("-v")).is_ok())
}

fn as_root(line: &str) -> Command {
    let mut command = Command::new(if is_root() { "env" } else { "sudo" });
    if !is_root() {
        command.arg("env");
    }
    command.arg("DEBIAN_FRONTEND=noninteractive").args(line.split(' '));
    command
}
