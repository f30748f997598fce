//! Finds what the workspace needs in order to build, and has the rest installed.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use allcomm_launch::{Flavor, Job, Launcher};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::process::{Result, capture, execute};
use crate::system::{self, Need};
use crate::{cargo, machine};

#[derive(clap::Args)]
pub struct Options {
    /// Also rustfmt, clippy, ruff and mypy
    #[arg(long)]
    lint: bool,
    /// Also Slurm, for `test --heavy`, unpacked under the target folder
    #[arg(long)]
    heavy: bool,
    /// That MPI, beside any other
    #[arg(long, value_parser = flavor_parser())]
    mpi: Option<Flavor>,
}

pub fn flavor_parser() -> impl TypedValueParser<Value = Flavor> {
    let names = PossibleValuesParser::new([Flavor::OpenMpi.name(), Flavor::Mpich.name()]);
    names.map(|name| if name == Flavor::Mpich.name() { Flavor::Mpich } else { Flavor::OpenMpi })
}

pub fn run(options: &Options) -> Result {
    prepare(options.mpi)?;
    if options.heavy {
        machine::slurm()?;
    }
    if options.lint { lint_tools() } else { Ok(()) }
}

/// An MPI that can both build and launch.
pub struct Mpi {
    launcher: Launcher,
    variables: Vec<(&'static str, OsString)>,
}

impl Mpi {
    pub fn flavor(&self) -> Flavor {
        self.launcher.flavor()
    }

    pub fn launcher(&self) -> &Path {
        self.launcher.path()
    }

    /// The variables that make builds and programs use this MPI.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, OsString)> {
        self.variables.iter().cloned()
    }

    /// `cargo SUBCOMMAND` against this MPI.
    pub fn cargo(&self, subcommand: &str) -> Command {
        let mut command = cargo::command(subcommand);
        command.envs(self.variables());
        command
    }

    /// This MPI's C compiler.
    pub fn compiler(&self) -> Command {
        match env::var_os("MPICC") {
            Some(chosen) => Command::new(chosen),
            None => Command::new(self.launcher.compiler().unwrap_or("mpicc".into())),
        }
    }

    /// A job under this MPI's launcher.
    pub fn job(&self, ranks: usize) -> Job {
        let mut job = Job::new(ranks).launcher(self.launcher.clone());
        for (name, value) in &self.variables {
            job = job.env(name, value);
        }
        job
    }

    /// Returns `None` if the launcher's installation lacks the files to build against.
    fn of(launcher: Launcher) -> Option<Self> {
        let compiler = launcher.compiler()?;
        // Debian ships the wrapper with the launcher, and the header apart.
        let probe = ["-E", "-include", "mpi.h", "-x", "c", "/dev/null"];
        capture(Command::new(&compiler).args(probe)).ok()?;
        let mut variables = vec![("MPICC", compiler.into()), ("MPIRUN", launcher.path().into())];

        // Fedora and openSUSE keep each MPI off all search paths until its module is loaded.
        let folder = launcher.path().parent()?;
        if !folders_in("PATH").iter().any(|listed| listed == folder) {
            let own = ["lib", "lib64"].map(|name| folder.with_file_name(name));
            let all = own.into_iter().chain(folders_in("LD_LIBRARY_PATH"));
            variables.push(("LD_LIBRARY_PATH", env::join_paths(all).ok()?));
        }
        Some(Self { launcher, variables })
    }
}

/// Makes sure of libclang and an MPI: the `wanted` one, or else the one that is there.
pub fn prepare(wanted: Option<Flavor>) -> Result<Mpi> {
    let mpi = find_mpi(wanted)?;
    let mut needs = Vec::new();
    if mpi.is_none() {
        let launcher_only = Launcher::find().ok().map(|launcher| launcher.flavor());
        needs.push(Need::Mpi(wanted.or(launcher_only).unwrap_or(Flavor::OpenMpi)));
    }
    if !has_libclang() {
        needs.push(Need::Libclang);
    }
    if !needs.is_empty() {
        system::install(&needs)?;
    }
    let mpi = match mpi {
        Some(mpi) => mpi,
        None => find_mpi(wanted)?
            .ok_or("MPI is installed, but no working mpicc was found; set MPICC and MPIRUN")?,
    };
    eprintln!("Using {} ({}).", mpi.flavor(), mpi.launcher.path().display());
    Ok(mpi)
}

/// Makes sure of libclang alone.
pub fn libclang() -> Result {
    if has_libclang() { Ok(()) } else { system::install(&[Need::Libclang]) }
}

/// Makes sure of rustfmt and clippy, and of ruff and mypy under the target folder.
fn lint_tools() -> Result {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if capture(cargo::command(subcommand).arg("--version")).is_err() {
            execute(Command::new("rustup").args(["component", "add", component])).map_err(
                |error| format!("{component} is missing; install it as you did Rust ({error})"),
            )?;
        }
    }
    let tools = cargo::Workspace::read()?.target_dir.join("python-lint");
    if !tools.join("bin/mypy").exists() {
        execute(
            pip_install()?.args(["ruff", "mypy", "numpy", "--upgrade", "--target"]).arg(tools),
        )?;
    }
    Ok(())
}

/// `pip install`, once pip is there.
pub fn pip_install() -> Result<Command> {
    if capture(Command::new("python3").args(["-m", "pip", "--version"])).is_err() {
        system::install(&[Need::Pip])?;
    }
    let mut command = Command::new("python3");
    command.args(["-m", "pip", "install", "--quiet", "--ignore-installed"]);
    Ok(command)
}

fn find_mpi(wanted: Option<Flavor>) -> Result<Option<Mpi>> {
    if let Some(flavor) = wanted {
        return Ok(Launcher::of(flavor).and_then(Mpi::of));
    }
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    // The `mpi` crate obeys these, and whoever set one has chosen.
    let chosen = ["MPICC", "MPI_PKG_CONFIG", "CRAY_MPICH_DIR"].into_iter().any(is_set);
    match Launcher::find() {
        Ok(launcher) if chosen => Ok(Some(Mpi { launcher, variables: Vec::new() })),
        Ok(launcher) => Ok(Mpi::of(launcher)),
        Err(error) if chosen || is_set("MPIRUN") || error.kind() != io::ErrorKind::NotFound => {
            Err(error.into())
        }
        Err(_) => {
            let mut off_path =
                [Flavor::OpenMpi, Flavor::Mpich].into_iter().filter_map(Launcher::of);
            Ok(off_path.find_map(Mpi::of))
        }
    }
}

/// Looks where bindgen will, when it builds the `mpi` crate.
fn has_libclang() -> bool {
    if env::var_os("LIBCLANG_PATH").is_some() {
        return true;
    }
    let mut folders = folders_in("LD_LIBRARY_PATH");
    if let Ok(folder) = capture(Command::new("llvm-config").arg("--libdir")) {
        folders.push(folder.trim().into());
    }
    for system in ["/usr/lib", "/usr/lib64", "/usr/local/lib"].map(Path::new) {
        folders.push(system.into());
        folders.extend(entries(system).flat_map(|below| [below.join("lib"), below]));
    }
    folders.iter().flat_map(|folder| entries(folder)).any(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("libclang") && name.contains(".so") && !name.starts_with("libclang-cpp")
    })
}

fn folders_in(variable: &str) -> Vec<PathBuf> {
    env::var_os(variable).map_or_else(Vec::new, |list| env::split_paths(&list).collect())
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
