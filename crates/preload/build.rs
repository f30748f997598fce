//! Compiles `handles.c` against the site's MPI, and asks that MPI which entry points it has.

fn main() {
    println!("cargo::rerun-if-changed=src/handles.c");
    println!("cargo::rustc-check-cfg=cfg(open_mpi, large_counts)");
    let mpi = build_probe_mpi::probe().unwrap_or_else(|errors| panic!("no MPI: {errors:?}"));
    let mut build = cc::Build::new();
    build.file("src/handles.c").includes(&mpi.include_paths);
    let expanded = String::from_utf8_lossy(&build.expand()).into_owned();
    for flag in ["open_mpi", "large_counts"] {
        if expanded.contains(&format!("allcomm_cfg_{flag}")) {
            println!("cargo::rustc-cfg={flag}");
        }
    }
    build.compile("handles");
}
