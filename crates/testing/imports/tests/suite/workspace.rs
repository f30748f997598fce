//! The imports of this workspace's crates point one way.

use std::fs;
use std::path::{Path, PathBuf};

use allcomm_imports::Imports;

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(3).unwrap()
}

/// The `lib.rs` and `main.rs` of every crate under `folder`, from the workspace's own.
fn roots(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(workspace().join(folder)).unwrap().map(Result::unwrap) {
        let name = entry.file_name();
        if name == "lib.rs" || name == "main.rs" {
            found.push(folder.join(name));
        } else if entry.path().is_dir() && name != "tests" && name != "target" {
            found.extend(roots(&folder.join(name)));
        }
    }
    found
}

#[track_caller]
fn assert_layers(root: &str, layers: &[&str]) {
    let faults = Imports::read(&workspace().join(root)).upward(layers);
    assert!(faults.is_empty(), "a layer may use only those below it:\n{}", faults.join("\n"));
}

#[test]
fn no_layer_of_the_engine_imports_a_higher_one() {
    let layers = [
        "sys",
        "model",
        "transport",
        "p2p",
        "progress",
        "backend",
        "engine",
        "redistribution",
        "checkpoint",
        "migration",
        "halo",
        "bootstrap",
        "raw",
        "interpose",
    ];
    assert_layers("crates/engine/src/lib.rs", &layers);
}

#[test]
fn no_layer_of_the_endpoints_imports_a_higher_one() {
    let layers = ["sys", "model", "transport", "progress", "protocol", "api"];
    assert_layers("crates/ucx/src/lib.rs", &layers);
}

#[test]
fn no_files_import_each_other() {
    let roots = ["benches", "crates", "xtask"].map(|folder| roots(folder.as_ref())).concat();
    assert!(roots.contains(&"crates/core/src/lib.rs".into()), "{roots:?}");
    let mut faults = Vec::new();
    for root in roots {
        let cycles = Imports::read(&workspace().join(&root)).cycles();
        faults.extend(cycles.iter().map(|cycle| format!("{}: {cycle}", root.display())));
    }
    assert!(
        faults.is_empty(),
        "move what both sides need into a file below:\n{}",
        faults.join("\n")
    );
}
