//! `bundle`: one small folder of binaries and a script, for compute nodes with no Rust or network.

use std::fs;

use crate::cargo::{self, Target, Workspace};
use crate::process::{Result, execute};
use crate::{peers, python, setup};

const SCRIPTS: &[(&str, &str)] = &[
    ("xtask/bundle/run.sh", "run"),
    ("crates/testing/bridge/tests/test_interop.py", "test_interop.py"),
    ("crates/preload/tests/programs/collectives.py", "collectives.py"),
];

pub fn run(with_peers: bool) -> Result {
    let mpi = setup::prepare(None)?;
    let workspace = Workspace::read()?;
    let (targets, places): (Vec<_>, Vec<_>) = workspace
        .targets
        .iter()
        .filter_map(|target| Some((target, place(target, with_peers)?)))
        .unzip();
    // One build, so that features are unified once and nothing compiles twice.
    let programs = cargo::build_release(mpi.cargo("build").args(cargo::EVERYTHING), &targets)?;

    let bundle = cargo::root().join("bundle");
    if bundle.exists() {
        fs::remove_dir_all(&bundle)?;
    }
    for folder in ["examples", "tests"] {
        fs::create_dir_all(bundle.join(folder))?;
    }
    for (source, place) in SCRIPTS {
        fs::copy(cargo::root().join(source), bundle.join(place))?;
    }
    let random = cargo::root().join("crates/preload/tests/programs/random.c");
    execute(mpi.compiler().arg("-O1").arg(random).arg("-o").arg(bundle.join("random")))?;
    for (program, place) in programs.iter().zip(&places) {
        cargo::strip(program, &bundle.join(place))?;
        eprintln!("  bundle/{place}");
    }
    python::add_to(&bundle)?;
    if with_peers {
        peers::add(&mpi, &workspace, &bundle)?;
    }
    eprintln!("Copy bundle/ to a node that has {}, and start bundle/run there.", mpi.flavor());
    Ok(())
}

/// Where a target goes in the bundle, if it belongs there.
fn place(Target { package, kind, name, .. }: &Target, with_peers: bool) -> Option<String> {
    match (package.as_str(), kind.as_str()) {
        ("allcomm-cli" | "allcomm-launch", "bin") => Some(name.clone()),
        ("allcomm-benches", "bin") if with_peers => Some(name.clone()),
        ("allcomm", "example") => Some(format!("examples/{name}")),
        ("allcomm-python", _) => None,
        (_, "cdylib") => Some(format!("lib{name}.so")),
        (_, "test") if name.starts_with("gpu") => Some(format!("tests/{package}-{name}")),
        _ => None,
    }
}
