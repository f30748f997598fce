//! The library by itself, with no MPI job.

use std::process::Command;

use crate::common::library;

/// Open MPI 4 and 5 each lack some of the other's functions, and the loader refuses a library that links
/// to one that is missing.
#[test]
#[cfg(open_mpi)]
fn one_build_serves_both_releases() {
    let symbols = |which: &str| {
        let output = Command::new("nm").args(["-D", which]).arg(library()).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    let needed = symbols("--undefined-only");
    let defined = symbols("--defined-only");
    assert!(needed.contains("PMPI_Allreduce\n") && !needed.contains("MPIX_"), "{needed}");
    for name in ["MPIX_Bcast_init", "MPI_Bcast_init", "MPI_Isendrecv", "MPI_Psend_init"] {
        assert!(defined.contains(name) && !needed.contains(name), "{name}");
    }
}

#[test]
fn an_unrelated_process_is_left_alone() {
    let mut grep = Command::new("grep");
    grep.args(["Threads", "/proc/self/status"]);
    let output = grep.env("LD_PRELOAD", library()).env("ALLCOMM_STATS", "1").output().unwrap();
    assert_eq!(output.stdout, b"Threads:\t1\n");
    assert_eq!(output.stderr, b"");
}
