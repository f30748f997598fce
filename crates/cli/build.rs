//! Compiles `handles.c` against the site's MPI, in a build that has MPI.

#[cfg(feature = "mpi")]
fn main() {
    const SOURCE: &str = "src/bench/programs/handles.c";
    println!("cargo::rerun-if-changed={SOURCE}");
    let mpi = build_probe_mpi::probe().unwrap_or_else(|errors| {
        panic!("no MPI was found; install one, or build with --no-default-features: {errors:?}")
    });
    cc::Build::new().file(SOURCE).includes(&mpi.include_paths).compile("bench_handles");
}

#[cfg(not(feature = "mpi"))]
fn main() {}
