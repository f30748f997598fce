//! Runs Cargo, and asks it about the workspace and what it built.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::process::{Result, capture, command_line};

/// Every package but this one, whose only feature is slow to build, with every feature.
pub const EVERYTHING: [&str; 4] = ["--workspace", "--exclude", "xtask", "--all-features"];

/// The workspace's folder.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies inside the workspace")
}

/// `cargo SUBCOMMAND`, in the workspace's folder.
pub fn command(subcommand: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(root()).arg(subcommand);
    // `cargo run` described this package to us. Build scripts that watch those variables would run
    // again whenever a task follows a plain `cargo build`.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&name);
        }
    }
    command
}

/// A binary, library, example or test of some package.
pub struct Target {
    pub package: String,
    pub kind: String,
    pub name: String,
    source: String,
}

/// What `cargo metadata` knows.
pub struct Workspace {
    pub target_dir: PathBuf,
    pub targets: Vec<Target>,
}

impl Workspace {
    pub fn read() -> Result<Self> {
        let json = capture(command("metadata").args(["--no-deps", "--format-version=1"]))?;
        let metadata: Value = serde_json::from_str(&json)?;
        let mut targets = Vec::new();
        for package in items(&metadata["packages"]) {
            targets.extend(items(&package["targets"]).map(|target| Target {
                package: text(&package["name"]),
                kind: text(&target["kind"][0]),
                name: text(&target["name"]),
                source: text(&target["src_path"]),
            }));
        }
        Ok(Self { target_dir: text(&metadata["target_directory"]).into(), targets })
    }

    pub fn target(&self, package: &str, kind: &str, name: &str) -> Result<&Target> {
        let found = self
            .targets
            .iter()
            .find(|target| target.package == package && target.kind == kind && target.name == name);
        Ok(found.ok_or_else(|| format!("package {package} has no {kind} named {name}"))?)
    }
}

/// Has `cargo build` make `targets` in release mode, and returns their files in that order.
pub fn build_release(build: &mut Command, targets: &[&Target]) -> Result<Vec<PathBuf>> {
    build.arg("--release");
    let mut builds_libraries = Some("--lib");
    for target in targets {
        match target.kind.as_str() {
            "cdylib" => build.args(builds_libraries.take()),
            kind => build.arg(format!("--{kind}")).arg(&target.name),
        };
    }
    eprintln!("$ {}", command_line(build));
    build.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
    let messages: Vec<Value> = capture(build)?.lines().flat_map(serde_json::from_str).collect();
    let executable = |target: &&Target| {
        let path = messages
            .iter()
            .filter(|message| message["target"]["src_path"] == target.source)
            .find_map(|message| match target.kind.as_str() {
                "cdylib" => message["filenames"][0].as_str(),
                _ => message["executable"].as_str(),
            });
        Ok(path.ok_or_else(|| format!("Cargo did not build {}", target.source))?.into())
    };
    targets.iter().map(executable).collect()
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
