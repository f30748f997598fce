//! Compiles `handles.c` against the site's MPI, and makes the entry points of `calls.txt` that it has.

mod arguments;
mod entries;

use std::collections::HashSet;
use std::path::Path;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=src/handles.c");
    println!("cargo::rustc-check-cfg=cfg(open_mpi, large_counts)");
    let mpi = build_probe_mpi::probe().unwrap_or_else(|errors| panic!("no MPI: {errors:?}"));
    let mut build = cc::Build::new();
    build.file("src/handles.c").includes(&mpi.include_paths);
    let expanded = String::from_utf8_lossy(&build.expand()).into_owned();
    let words: HashSet<_> = expanded.split(|it: char| !it.is_alphanumeric() && it != '_').collect();
    for flag in ["open_mpi", "large_counts"] {
        if words.contains(&*format!("allcomm_cfg_{flag}")) {
            println!("cargo::rustc-cfg={flag}");
        }
    }
    build.compile("handles");
    let code = entries::generate(include_str!("../calls.txt"), &words);
    let folder = env::var_os("OUT_DIR").expect("Cargo sets it");
    fs::write(Path::new(&folder).join("entries.rs"), code)
        .expect("the build folder can be written");
}
