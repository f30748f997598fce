//! `test`: every test that this machine can run, and a line for each kind that it can't.
//!
//! A test that needs something is `#[ignore]`d, and its name says what: `gpu_` for a GPU, `hosts_`
//! for hosts made of network namespaces, `mpi4py_`, or `heavy_` for minutes or gigabytes. It runs if it
//! has all that it names.

use std::ffi::{c_int, c_uint};
use std::process::Command;

use allcomm_launch::{Flavor, find_program, hosts_available};
use libloading::Library;

use crate::cargo::{self, Workspace};
use crate::process::{Result, capture, execute};
use crate::system::{self, Need};
use crate::usage::unknown;
use crate::{python, setup};

const MPI_PACKAGES: [&str; 6] = [
    "-pallcomm",
    "-pallcomm-engine",
    "-pallcomm-worker",
    "-pallcomm-preload",
    "-pallcomm-cli",
    "--all-features",
];

pub fn run(mut options: &[&str]) -> Result {
    let mut heavy = false;
    let mut wanted = None;
    let mut torch = None;
    while !options.is_empty() {
        match options {
            ["--heavy", rest @ ..] => (heavy, options) = (true, rest),
            ["--mpi", "openmpi", rest @ ..] => (wanted, options) = (Some(Flavor::OpenMpi), rest),
            ["--mpi", "mpich", rest @ ..] => (wanted, options) = (Some(Flavor::Mpich), rest),
            ["--torch", version, rest @ ..] => (torch, options) = (Some(*version), rest),
            _ => return Err(unknown(options)),
        }
    }
    let mpi = setup::prepare(wanted)?;
    if torch.is_some() {
        return python::available().and_then(|()| python::test(&mpi, torch, gpu().is_ok()));
    }
    // SAFETY: UCX's initialisers have no preconditions, and it is never unloaded.
    if unsafe { Library::new("libucp.so.0") }.map(std::mem::forget).is_err() {
        system::install(&[Need::Ucx])?;
    }
    if find_program("gfortran").is_none() {
        system::install(&[Need::Gfortran])?;
    }
    let python = mpi4py(mpi.flavor());
    let target_dir = Workspace::read()?.target_dir;
    let cargo_test = || {
        let mut command = mpi.cargo("test");
        command.envs(python.iter().map(|python| ("PYTHON", python)));
        match wanted {
            None => command.args(cargo::EVERYTHING),
            // The `mpi` crate does not rebuild when the MPI changes, so each gets a folder.
            Some(flavor) => command
                .args(MPI_PACKAGES)
                .env("CARGO_TARGET_DIR", target_dir.join(flavor.name()))
                .env_remove("MPI_PKG_CONFIG")
                .env_remove("CRAY_MPICH_DIR"),
        };
        command
    };
    execute(&mut cargo_test())?;

    let kinds = [
        ("hosts_", hosts(mpi.flavor())),
        ("mpi4py_", python.as_ref().map(drop).map_err(|why| why.to_string().into())),
        ("gpu_", gpu()),
        ("heavy_", if heavy { Ok(()) } else { Err("--heavy was not given".into()) }),
    ];
    for (index, (tag, available)) in kinds.iter().enumerate() {
        if available.is_err() {
            continue;
        }
        let mut command = cargo_test();
        command.args(["--tests", "--", "--ignored", tag]);
        if *tag == "gpu_" {
            // A test that frees memory waits for the streams that another holds.
            command.args(["--test-threads", "1"]);
        }
        // A test with several tags runs once, under its last.
        for (other_index, (other, available)) in kinds.iter().enumerate() {
            if other_index > index || available.is_err() {
                command.args(["--skip", other]);
            }
        }
        execute(&mut command)?;
    }

    match python::available() {
        _ if wanted.is_some() => {}
        Ok(()) => python::test(&mpi, None, false)?,
        Err(why) => eprintln!("SKIPPED the Python package's tests: {why}"),
    }
    for (tag, available) in kinds {
        if let Err(why) = available {
            eprintln!("SKIPPED the {tag} tests: {why}");
        }
    }
    eprintln!("All tests that ran passed, with {}.", mpi.flavor());
    Ok(())
}

pub fn hosts(flavor: Flavor) -> Result {
    if flavor == Flavor::Mpich {
        return Err("MPICH can hang on more than two hosts that share a machine".into());
    }
    let has_ip = ["ip", "/usr/sbin/ip", "/sbin/ip"].iter().any(|name| find_program(name).is_some());
    if system::is_root() && !has_ip {
        system::install(&[Need::Iproute2])?;
    }
    Ok(hosts_available()?)
}

/// A Python with NumPy, and an mpi4py that was built for `flavor`.
fn mpi4py(flavor: Flavor) -> Result<&'static str> {
    let vendor = if flavor == Flavor::OpenMpi { "Open MPI" } else { "MPICH" };
    let probe = format!(
        "import mpi4py, numpy; mpi4py.rc.initialize = False; from mpi4py import MPI; \
         assert MPI.get_vendor()[0] == {vendor:?}"
    );
    let works = |python: &&str| capture(Command::new(python).args(["-c", &probe])).is_ok();
    let find = || ["python3", "/usr/bin/python3"].into_iter().find(works);
    if find().is_none() && flavor == Flavor::OpenMpi && system::is_root() {
        system::install(&[Need::Mpi4py])?;
    }
    Ok(find().ok_or_else(|| format!("no Python has NumPy and an mpi4py for {vendor}"))?)
}

/// Asks the driver, which alone knows what this process may use.
fn gpu() -> Result {
    let mut count = 0;
    // SAFETY: the driver's initialisers have no preconditions, the signatures are those of cuda.h,
    // and the library is never unloaded under the threads that `cuInit` starts.
    let code = unsafe {
        let driver = Library::new("libcuda.so.1").map_err(|_| "no CUDA driver (libcuda.so.1)")?;
        let driver = Box::leak(Box::new(driver));
        let init = driver.get::<unsafe extern "C" fn(c_uint) -> c_int>("cuInit")?;
        let devices =
            driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("cuDeviceGetCount")?;
        match init(0) {
            0 => devices(&mut count),
            code => code,
        }
    };
    if count > 0 {
        Ok(())
    } else {
        Err(format!("the CUDA driver finds no GPU (code {code})").into())
    }
}
