//! Installs the system's packages, or says exactly how.

use std::fs;
use std::io::{self, IsTerminal};
use std::process::Command;

use allcomm_launch::{Flavor, find_program};

use crate::process::{Result, capture, execute};

/// Something a task needs from the system.
#[derive(Clone, Copy)]
pub enum Need {
    Mpi(Flavor),
    Libclang,
    Iproute2,
    Pip,
    Venv,
    Gfortran,
    Mpi4py,
    Ucx,
    #[cfg(feature = "bindgen")]
    UcxHeaders,
}

impl Need {
    /// Its name, and its packages for each of the [`MANAGERS`]; empty where there are none.
    fn row(self) -> (&'static str, [&'static str; 4]) {
        match self {
            Self::Mpi(Flavor::OpenMpi) => (
                "Open MPI",
                ["openmpi-bin libopenmpi-dev", "openmpi-devel", "openmpi4-devel", "openmpi"],
            ),
            Self::Mpi(Flavor::Mpich) => {
                ("MPICH", ["mpich libmpich-dev", "mpich-devel", "mpich-devel", ""])
            }
            Self::Libclang => ("libclang", ["libclang-dev", "clang-devel", "clang-devel", "clang"]),
            Self::Iproute2 => ("iproute2", ["iproute2", "iproute", "iproute2", "iproute2"]),
            Self::Ucx => ("UCX", ["libucx0", "ucx", "libucp0", "openucx"]),
            #[cfg(feature = "bindgen")]
            Self::UcxHeaders => {
                ("UCX's headers", ["libucx-dev", "ucx-devel", "libucp-devel", "openucx"])
            }
            Self::Gfortran => {
                ("gfortran", ["gfortran", "gcc-gfortran", "gcc-fortran", "gcc-fortran"])
            }
            Self::Mpi4py => {
                ("mpi4py", ["python3-mpi4py python3-numpy", "", "", "python-mpi4py python-numpy"])
            }
            Self::Venv => ("venv", ["python3-venv", "python3", "python3", "python"]),
            Self::Pip => ("pip", ["python3-pip", "python3-pip", "python3-pip", "python-pip"]),
        }
    }
}

const MANAGERS: [&str; 4] = [
    "apt-get install -y --no-install-recommends",
    "dnf install -y",
    "zypper --non-interactive install",
    "pacman -S --needed --noconfirm",
];

/// The command lines that install `needs`, if this system has packages for them all.
fn steps(needs: &[Need]) -> Option<Vec<String>> {
    let is_here = |install: &&str| install.split(' ').next().and_then(find_program).is_some();
    let manager = MANAGERS.iter().position(is_here)?;
    let packages: Vec<_> = needs.iter().map(|need| need.row().1[manager]).collect();
    // A fresh Debian image has no package lists.
    let update = (manager == 0).then(|| "apt-get update".to_owned());
    let install = format!("{} {}", MANAGERS[manager], packages.join(" "));
    (!packages.contains(&"")).then(|| update.into_iter().chain([install]).collect())
}

/// Installs `needs`. If it can't, the error has the command for someone who can.
pub fn install(needs: &[Need]) -> Result {
    let names = needs.iter().map(|need| need.row().0).collect::<Vec<_>>().join(" and ");
    let Some(steps) = steps(needs) else {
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
