//! Compiles `handles.c` against the site's MPI.

fn main() {
    println!("cargo::rerun-if-changed=src/bench/handles.c");
    let mpi = build_probe_mpi::probe().unwrap_or_else(|errors| panic!("no MPI: {errors:?}"));
    cc::Build::new()
        .file("src/bench/handles.c")
        .includes(&mpi.include_paths)
        .compile("bench_handles");
}
