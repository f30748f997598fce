//! The Python package: building its wheel, installing that as a user would, and testing it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use allcomm_launch::{Flavor, Scratch};

use crate::cargo::{self, Workspace};
use crate::process::{Result, capture, execute};
use crate::setup::{self, Mpi};
use crate::system::{self, Need};

const TORCH_TESTS: &[&str] = &["test_torch.py", "test_torch_groups.py"];

fn source() -> PathBuf {
    cargo::root().join("crates/python")
}

/// Why the package can't be built here, if it can't.
pub fn available() -> Result {
    let probe = "import sys; assert sys.version_info >= (3, 11)";
    let found = capture(Command::new("python3").args(["-c", probe]));
    found.map(drop).map_err(|_| "there is no python3 of version 3.11 or later".into())
}

/// A new virtual environment.
pub struct Environment(Scratch);

impl Environment {
    pub fn new() -> Result<Self> {
        if capture(Command::new("python3").args(["-c", "import ensurepip"])).is_err() {
            system::install(&[Need::Venv])?;
        }
        let scratch = Scratch::new()?;
        execute(Command::new("python3").args(["-m", "venv"]).arg(scratch.path()))?;
        Ok(Self(scratch))
    }

    /// `python -m MODULE`, outside the checkout.
    pub fn run(&self, module: &str) -> Command {
        let mut command = Command::new(self.0.path().join("bin/python"));
        command.args(["-B", "-m", module]).current_dir(self.0.path()).env_remove("PYTHONPATH");
        command
    }

    /// `pip install`, which builds in the `target_dir` without optimising.
    pub fn install(&self, target_dir: &Path, features: &str) -> Command {
        let mut command = self.run("pip");
        command.args(["install", "--quiet", "--config-settings"]);
        command.arg(format!("build-args=--profile=dev --features={features}"));
        command.env("CARGO_TARGET_DIR", target_dir);
        command
    }

    fn pytest(&self, files: &[&str]) -> Command {
        let mut command = self.run("pytest");
        command.args(["-q", "-rs", "-p", "no:cacheprovider"]).env("PYTHONDONTWRITEBYTECODE", "1");
        command.args(files.iter().map(|file| source().join("tests").join(file)));
        command
    }
}

/// Tests the wheel that needs no MPI, and then a build against `mpi`. A `torch` is a version to test with.
pub fn test(mpi: &Mpi, torch: Option<&str>, has_gpu: bool) -> Result {
    let (python, target_dir) = (Environment::new()?, Workspace::read()?.target_dir.join("python"));
    let mut others = vec!["pytest".to_owned(), "mpi4py".into()];
    others.extend(
        torch
            .map(|version| [format!("torch=={version}.*"), "expecttest".into()])
            .into_iter()
            .flatten(),
    );
    execute(python.install(&target_dir, "").arg(source()).args(others))?;
    let options = match mpi.flavor() {
        Flavor::OpenMpi => "--allow-run-as-root --oversubscribe --mca mpi_yield_when_idle 1",
        Flavor::Mpich => "",
    };
    let launcher = format!("{:?} {options} -n", mpi.launcher());
    let pytest = |files| {
        let mut command = python.pytest(files);
        command.envs(mpi.variables()).env("MPI_LAUNCHER", &launcher);
        command
    };
    if torch.is_some() {
        // PyTorch's PowerSGD hook fails on CPU tensors if it sees a GPU.
        execute(pytest(TORCH_TESTS).env("CUDA_VISIBLE_DEVICES", ""))?;
        if has_gpu {
            // Ranks on one GPU take `ipc`, where calls block. With a GPU each they take `nccl`.
            for route in ["auto", "nccl"] {
                execute(pytest(TORCH_TESTS).env("TEST_DEVICE", "cuda").env("TEST_ROUTE", route))?;
            }
        }
        return execute(python.run("torch_suite").env("PYTHONPATH", source().join("tests")));
    }
    execute(&mut pytest(&[""]))?;
    let mut install = python.install(&target_dir, "mpi");
    execute(install.args(["--force-reinstall", "--no-deps"]).arg(source()).envs(mpi.variables()))?;
    execute(&mut pytest(&["test_mpi.py"]))
}

/// Installs the optimised wheel and pytest into `bundle`, with the tests and the examples. NumPy is left to the node.
pub fn add_to(bundle: &Path) -> Result {
    let folder = bundle.join("python");
    let target_dir = Workspace::read()?.target_dir.join("python");
    let install = || -> Result<Command> {
        let mut command = setup::pip_install()?;
        command.args(["--no-compile", "--target"]).arg(folder.join("site"));
        Ok(command)
    };
    execute(install()?.arg("--no-deps").arg(source()).env("CARGO_TARGET_DIR", target_dir))?;
    execute(install()?.arg("pytest"))?;
    for part in ["tests", "examples"] {
        fs::create_dir(folder.join(part))?;
        for file in fs::read_dir(source().join(part))? {
            let file = file?;
            if file.file_type()?.is_file() {
                fs::copy(file.path(), folder.join(part).join(file.file_name()))?;
            }
        }
    }
    Ok(())
}
