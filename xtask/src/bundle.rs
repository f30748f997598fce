//! `bundle`: one small folder of binaries and a script, for compute nodes with no Rust or network.

use std::fs;
use std::process::Command;

use crate::cargo::{self, Target, Workspace};
use crate::{Result, capture, setup};

const SCRIPTS: &[(&str, &str)] =
    &[("xtask/bundle/run.sh", "run"), ("crates/bridge/tests/test_interop.py", "test_interop.py")];

pub fn run() -> Result {
    let mpi = setup::prepare(None)?;
    let workspace = Workspace::read()?;
    let (targets, places): (Vec<_>, Vec<_>) =
        workspace.targets.iter().filter_map(|target| Some((target, place(target)?))).unzip();
    // One build, so that features are unified once and nothing compiles twice.
    let programs = cargo::build_release(mpi.cargo("build").args(cargo::EVERYTHING), &targets)?;

    let bundle = cargo::root().join("bundle");
    if bundle.exists() {
        fs::remove_dir_all(&bundle)?;
    }
    for folder in ["examples", "tests"] {
        fs::create_dir_all(bundle.join(folder))?;
    }
    let mut bytes = 0;
    for (source, place) in SCRIPTS {
        bytes += fs::copy(cargo::root().join(source), bundle.join(place))?;
    }
    for (program, place) in programs.iter().zip(&places) {
        let copy = bundle.join(place);
        capture(Command::new("strip").arg("-o").arg(&copy).arg(program))?;
        bytes += fs::metadata(copy)?.len();
        eprintln!("  bundle/{place}");
    }
    eprintln!(
        "bundle/ holds {:.1} MiB. Copy it to a node that has {}, and start bundle/run there.",
        bytes as f64 / f64::from(1 << 20),
        mpi.flavor()
    );
    Ok(())
}

/// Where a target goes in the bundle, if it belongs there.
fn place(Target { package, kind, name, .. }: &Target) -> Option<String> {
    match (package.as_str(), kind.as_str()) {
        ("allcomm-cli" | "allcomm-launch", "bin") => Some(name.clone()),
        ("allcomm", "example") => Some(format!("examples/{name}")),
        (_, "cdylib") => Some(format!("lib{name}.so")),
        (_, "test") if name.starts_with("gpu") => Some(format!("tests/{package}-{name}")),
        _ => None,
    }
}
