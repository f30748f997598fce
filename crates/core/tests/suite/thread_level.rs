//! The thread level that `init` asks for, where MPI's UCX has no threads.

use std::path::Path;
use std::process::Command;

use allcomm::ErrorKind::InvalidArgument;
use allcomm_launch::{Flavor, Job, Launcher, TempFolder, in_rank};
use mpi::Threading;
use mpi::environment::threading_support;

use crate::common::{fails, still_works};

/// A job in which Open MPI may use only UCX, whatever the network.
fn over_ucx() -> Job {
    Job::new(2)
        .env("OMPI_MCA_pml", "ucx")
        .env("OMPI_MCA_pml_ucx_tls", "any")
        .env("OMPI_MCA_pml_ucx_devices", "any")
        .env("UCX_TLS", "self,sm")
}

/// The same job, with a library built in `folder` that takes UCX's threads away.
fn over_ucx_without_threads(folder: &TempFolder) -> Job {
    let library = folder.path().join("shim.so");
    if !in_rank() {
        let source =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/ucx_without_threads.c");
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-o"]).arg(&library).arg(source).arg("-ldl");
        assert!(compiler.status().unwrap().success());
    }
    over_ucx().env("LD_PRELOAD", library)
}

fn is_open_mpi() -> bool {
    Launcher::find().unwrap().flavor() == Flavor::OpenMpi
}

#[test]
fn mpi_a_ucx_with_threads_keeps_the_highest_level() {
    over_ucx().test(|| {
        let world = allcomm::init().unwrap();
        assert_eq!(threading_support(), Threading::Multiple);
        still_works(&world);
    });
}

#[test]
fn mpi_a_ucx_without_threads_lowers_the_level_of_open_mpi_alone() {
    let folder = TempFolder::new().unwrap();
    let body = || {
        let world = allcomm::init().unwrap();
        still_works(&world);
        if !is_open_mpi() {
            assert_eq!(threading_support(), Threading::Multiple);
            return;
        }
        assert_eq!(threading_support(), Threading::Funneled);
        let info = world.info().unwrap().to_string();
        assert!(info.contains("FUNNELED, because Open MPI's UCX has no threads"), "{info}");
        let words = ["UCX has no threads", "ALLCOMM_THREAD_LEVEL=multiple"];
        assert_eq!(world.start_all_reduce_scalar(1, allcomm::Op::Sum).wait().unwrap(), 2);
        fails(std::thread::spawn(allcomm::init).join().unwrap(), InvalidArgument, &words);
    };
    // Open MPI warns in these words if UCX can't tell when memory is freed.
    over_ucx_without_threads(&folder).env("ALLCOMM_HOST_ROUTE", "mpi").test_outcome(
        body,
        |outcome| {
            outcome.assert_success();
            assert!(!outcome.output().contains("VM_UNMAP"), "{}", outcome.output());
        },
    );
}

#[test]
fn mpi_a_level_that_is_set_wins_even_if_it_costs_ucx() {
    let folder = TempFolder::new().unwrap();
    let job = over_ucx_without_threads(&folder).env("ALLCOMM_THREAD_LEVEL", "multiple");
    let body = || still_works(&allcomm::init().unwrap());
    job.test_outcome(body, |outcome| {
        if is_open_mpi() {
            outcome.assert_failure();
            outcome.assert_mentions("PML ucx cannot be selected");
        } else {
            outcome.assert_success();
        }
    });
}
