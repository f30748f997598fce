//! Builds what the tests under Slurm run: the `allcomm` program for each MPI and for none, and the wheel.

use std::path::{Path, PathBuf};
use std::process::Command;

use allcomm_launch::Flavor;

use crate::cargo::{self, Workspace};
use crate::process::{Result, execute};
use crate::python::Environment;
use crate::setup;
use crate::wheel::{self, Profile};

/// Slurm, and the programs to run under it.
pub struct Programs {
    /// Each path, under the end of the name of the variable that gives it to the tests.
    paths: Vec<(&'static str, PathBuf)>,
    /// Dropping this removes that Python.
    _python: Environment,
}

impl Programs {
    /// Builds them. Slurm has been unpacked in `root`.
    pub fn build(workspace: &Workspace, root: &Path) -> Result<Self> {
        let python = Environment::new()?;
        let wheel = wheel::build(Profile::Debug)?;
        execute(python.run("pip").args(["install", "--quiet"]).arg(wheel))?;
        let mut paths = vec![("PYTHON", python.program("python"))];

        // Other tests run the program that is in the usual place.
        let target_dir = workspace.target_dir.join("slurm/build");
        for (name, flavor) in
            [("OPEN_MPI", Some(Flavor::OpenMpi)), ("MPICH", Some(Flavor::Mpich)), ("NO_MPI", None)]
        {
            let mut build = cargo::command("build");
            build.arg("--package=allcomm-cli").env("CARGO_TARGET_DIR", &target_dir);
            if let Some(flavor) = flavor {
                build.envs(setup::prepare(Some(flavor))?.variables());
                cargo::build_apart(&mut build, workspace, "dev", flavor);
            } else {
                build.arg("--no-default-features");
            }
            execute(&mut build)?;
            let copy = target_dir.join(format!("allcomm-{}", flavor.map_or("none", Flavor::name)));
            cargo::strip(&target_dir.join("debug/allcomm"), &copy)?;
            paths.push((name, copy));
        }
        paths.push(("ROOT", root.into()));
        Ok(Self { paths, _python: python })
    }

    /// Tells the tests that a `harness` runs where they are.
    pub fn give_to(&self, harness: &mut Command) {
        for (name, path) in &self.paths {
            harness.env(format!("TEST_SLURM_{name}"), path);
        }
    }
}
