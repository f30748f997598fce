//! Runs Cargo, and asks it about the workspace and what it built.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use allcomm_launch::Flavor;
use serde_json::Value;

use crate::process::{Result, capture, command_line};

/// Every package but this one, whose only feature is slow to build, with every feature.
pub const EVERYTHING: [&str; 4] = ["--workspace", "--exclude", "xtask", "--all-features"];

/// The packages and features that the two Poisson solvers and the `allcomm` program need.
pub const SOLVERS: [&str; 4] =
    ["-pallcomm", "-pallcomm-benches", "-pallcomm-cli", "--features=allcomm/cudarc-019"];

/// The workspace's folder.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies inside the workspace")
}

/// `cargo SUBCOMMAND`, in the workspace's folder.
pub fn command(subcommand: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(root()).arg(subcommand);
    forget_this_package(&mut command);
    command
}

/// Keeps from a `command` the variables in which `cargo run` has described this package. Build
/// scripts that watch those would run again whenever a task follows a plain `cargo build`.
pub fn forget_this_package(command: &mut Command) {
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&name);
        }
    }
}

/// Has a `build` in this `profile` use the MPI that `MPICC` names, and keep what depends on that
/// apart from the builds for the other `flavor`.
///
/// Build scripts don't run again when the MPI changes. But Cargo keeps builds apart whose settings
/// differ, so each MPI gets its own value of a setting that does no harm. The crates that don't
/// depend on MPI are then built once for all.
pub fn build_apart(build: &mut Command, workspace: &Workspace, profile: &str, flavor: Flavor) {
    let units = match flavor {
        Flavor::OpenMpi => 17,
        Flavor::Mpich => 18,
    };
    for package in &workspace.mpi_probers {
        build.arg(format!("--config=profile.{profile}.package.{package}.codegen-units={units}"));
    }
    build.env_remove("MPI_PKG_CONFIG").env_remove("CRAY_MPICH_DIR");
}

/// The kinds of target that the tasks build.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Binary,
    Example,
    Test,
    SharedLibrary,
}

impl Kind {
    fn from_metadata(word: &Value) -> Option<Self> {
        match word.as_str()? {
            "bin" => Some(Self::Binary),
            "example" => Some(Self::Example),
            "test" => Some(Self::Test),
            "cdylib" => Some(Self::SharedLibrary),
            _ => None,
        }
    }
}

/// A binary, library, example or test of some package.
pub struct Target {
    pub package: String,
    pub kind: Kind,
    pub name: String,
    /// The path of its root file, by which Cargo's messages identify it.
    source: String,
}

impl Target {
    /// The file that Cargo made of this target, according to the `messages` of a build.
    fn file_in(&self, messages: &[Value]) -> Result<PathBuf> {
        for message in messages {
            let file = match self.kind {
                Kind::SharedLibrary => &message["filenames"][0],
                _ => &message["executable"],
            };
            if message["target"]["src_path"] == self.source
                && let Some(path) = file.as_str()
            {
                return Ok(path.into());
            }
        }
        Err(format!("Cargo did not build {}", self.source).into())
    }
}

/// What `cargo metadata` knows.
pub struct Workspace {
    pub target_dir: PathBuf,
    pub targets: Vec<Target>,
    /// The packages whose build scripts look for an MPI and compile against its header.
    pub mpi_probers: Vec<String>,
}

impl Workspace {
    pub fn read() -> Result<Self> {
        let json = capture(command("metadata").args(["--no-deps", "--format-version=1"]))?;
        let metadata: Value = serde_json::from_str(&json)?;
        let mut targets = Vec::new();
        let mut mpi_probers = vec!["mpi-sys".to_owned()];
        for package in items(&metadata["packages"]) {
            if items(&package["dependencies"]).any(|other| other["name"] == "build-probe-mpi") {
                mpi_probers.push(text(&package["name"]));
            }
            for target in items(&package["targets"]) {
                let Some(kind) = Kind::from_metadata(&target["kind"][0]) else { continue };
                targets.push(Target {
                    package: text(&package["name"]),
                    kind,
                    name: text(&target["name"]),
                    source: text(&target["src_path"]),
                });
            }
        }
        Ok(Self { target_dir: text(&metadata["target_directory"]).into(), targets, mpi_probers })
    }

    pub fn target(&self, package: &str, kind: Kind, name: &str) -> Result<&Target> {
        let found = self
            .targets
            .iter()
            .find(|target| target.package == package && target.kind == kind && target.name == name);
        Ok(found.ok_or_else(|| format!("package {package} has no {kind:?} named {name}"))?)
    }
}

/// Has `cargo build` make `targets` in release mode, and returns their files in that order.
pub fn build_release(build: &mut Command, targets: &[&Target]) -> Result<Vec<PathBuf>> {
    build.arg("--release");
    if targets.iter().any(|target| target.kind == Kind::SharedLibrary) {
        build.arg("--lib");
    }
    for target in targets {
        let option = match target.kind {
            Kind::Binary => "--bin",
            Kind::Example => "--example",
            Kind::Test => "--test",
            Kind::SharedLibrary => continue,
        };
        build.args([option, &target.name]);
    }
    eprintln!("$ {}", command_line(build));
    build.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
    let messages: Vec<Value> = capture(build)?.lines().flat_map(serde_json::from_str).collect();
    targets.iter().map(|target| target.file_in(&messages)).collect()
}

/// Copies a program without its symbols.
pub fn strip(program: &Path, copy: &Path) -> Result {
    capture(Command::new("strip").arg("-o").arg(copy).arg(program)).map(drop)
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn text(string: &Value) -> String {
    string.as_str().unwrap_or_default().to_owned()
}
