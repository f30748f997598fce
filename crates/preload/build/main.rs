//! Compiles `handles.c` against the site's MPI, and makes the entry points of `calls.txt` that it has.

mod arguments;
mod entries;
mod table;

use std::collections::HashSet;
use std::path::Path;
use std::{env, fs};

use entries::Mpi;

fn main() {
    println!("cargo::rerun-if-changed=src/handles.c");
    println!("cargo::rustc-check-cfg=cfg(open_mpi, large_counts)");
    let probed = build_probe_mpi::probe().unwrap_or_else(|errors| panic!("no MPI: {errors:?}"));
    let mut build = cc::Build::new();
    build.file("src/handles.c").includes(&probed.include_paths);

    // The preprocessor's output has all that `mpi.h` declares, and the markers of `handles.c`.
    let expanded = String::from_utf8_lossy(&build.expand()).into_owned();
    let is_separator = |letter: char| !letter.is_alphanumeric() && letter != '_';
    let identifiers: HashSet<_> = expanded.split(is_separator).collect();
    let mpi = if identifiers.contains("allcomm_cfg_open_mpi") { Mpi::OpenMpi } else { Mpi::Mpich };
    if mpi == Mpi::OpenMpi {
        println!("cargo::rustc-cfg=open_mpi");
    }
    if identifiers.contains("allcomm_cfg_large_counts") {
        println!("cargo::rustc-cfg=large_counts");
    }
    build.compile("handles");

    let functions = table::parse(include_str!("../calls.txt"));
    let folder = env::var_os("OUT_DIR").expect("Cargo sets it");
    for (file, code) in [
        ("entries.rs", entries::generate(&functions, mpi, &identifiers)),
        ("tests_and_waits.rs", entries::tests_and_waits(&functions, mpi)),
    ] {
        fs::write(Path::new(&folder).join(file), code).expect("the build folder can be written");
    }
}
