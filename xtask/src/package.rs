//! `package`: makes the packages, and uses them as a stranger would, outside the checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use allcomm_launch::{Job, TempFolder};

use crate::cargo::{self, Workspace};
use crate::process::{Result, capture, execute};
use crate::python::Environment;
use crate::setup::{self, Mpi};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn run() -> Result {
    let mpi = setup::prepare(None)?;
    let target_dir = Workspace::read()?.target_dir;
    let home = TempFolder::new()?;
    let packages = target_dir.join("package");
    if packages.exists() {
        fs::remove_dir_all(&packages)?;
    }
    let mut package = mpi.cargo("package");
    execute(package.args(["--workspace", "--exclude", "allcomm-python", "--allow-dirty"]))?;
    let stranger =
        Stranger { mpi: &mpi, home: home.path(), target_dir: &target_dir.join("stranger") };

    let patches = unpack(&packages, home.path())?;
    let patches = patches.to_string_lossy();
    let patched = ["--config", &patches];
    let by_version = format!("version = {VERSION:?}");
    stranger.depend_on(&by_version, &patched, Features::Default)?;
    let cli = home.path().join(format!("allcomm-cli-{VERSION}"));
    stranger.install(&["--config", &patches, "--path", &cli.to_string_lossy()])?;
    stranger.depend_on(&by_version, &patched, Features::None)?;

    let url = format!("file://{}", cargo::root().display());
    stranger.depend_on(&format!("git = {url:?}"), &[], Features::Default)?;
    stranger.install(&["--git", &url, "allcomm-cli"])?;
    let python = Environment::new()?;
    let wheel = format!("git+{url}#subdirectory=crates/python");
    execute(python.install(stranger.target_dir, &[]).arg(wheel))?;
    let sums = "import allcomm; assert allcomm.init().all_reduce_scalar(1) == 2";
    execute(python.run("allcomm").args(["-n", "2", "-c", sums]))?;
    eprintln!("The packages, and the last commit by its git URL, work outside the checkout.");
    Ok(())
}

/// Unpacks the `packages` into `folder`. Returns a file of Cargo's settings, whose patches stand in
/// for the registry that the packages would be in.
fn unpack(packages: &Path, folder: &Path) -> Result<PathBuf> {
    let mut patches = "[patch.crates-io]\n".to_owned();
    for file in fs::read_dir(packages)? {
        let file = file?.file_name().to_string_lossy().into_owned();
        let Some(name) = file.strip_suffix(&format!("-{VERSION}.crate")) else { continue };
        capture(Command::new("tar").arg("xf").arg(packages.join(&file)).current_dir(folder))?;
        let unpacked = folder.join(format!("{name}-{VERSION}"));
        patches += &format!("{name} = {{ path = {unpacked:?} }}\n");
    }
    let config = folder.join("patches.toml");
    fs::write(&config, patches)?;
    Ok(config)
}

/// The features that a package asks of allcomm.
#[derive(Clone, Copy, PartialEq)]
enum Features {
    Default,
    /// The build then has neither CUDA nor MPI.
    None,
}

/// A user who has no checkout.
struct Stranger<'a> {
    mpi: &'a Mpi,
    home: &'a Path,
    /// All builds share it, so that third-party crates compile once.
    target_dir: &'a Path,
}

impl Stranger<'_> {
    fn cargo(&self, subcommand: &str, folder: &Path) -> Command {
        let mut command = self.mpi.cargo(subcommand);
        command.current_dir(folder).env("CARGO_TARGET_DIR", self.target_dir);
        command
    }

    /// The `allcomm` program, once it has been installed.
    fn program(&self) -> PathBuf {
        self.home.join("bin/allcomm")
    }

    fn launch(&self, job: Job, program: &Path, arguments: &[&str], expected: &str) -> Result {
        let outcome = job.capture(program, arguments)?;
        if outcome.status.success() && outcome.stdout.contains(expected) {
            return Ok(());
        }
        let program = program.display();
        Err(format!("{program} did not say {expected:?}:\n{}", outcome.output()).into())
    }

    /// Builds and runs the `hello` example as a package that gets allcomm from `source`.
    /// With no `features`, the installed program starts it.
    fn depend_on(&self, source: &str, options: &[&str], features: Features) -> Result {
        let is_default = features == Features::Default;
        let folder = self.home.join("hello");
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(folder.join("src"))?;
        let package = "[package]\nname = \"hello\"\nedition = \"2024\"\n[dependencies]";
        let dependency = format!("allcomm = {{ {source}, default-features = {is_default} }}");
        fs::write(folder.join("Cargo.toml"), format!("{package}\n{dependency}\n"))?;
        fs::copy(cargo::root().join("crates/core/examples/hello.rs"), folder.join("src/main.rs"))?;
        execute(self.cargo("build", &folder).args(options))?;
        let tree = capture(self.cargo("tree", &folder).args(options))?;
        for optional in ["allcomm-cuda-sys", "mpi-sys"] {
            if tree.contains(optional) != is_default {
                let fault = if is_default { "left out" } else { "built" };
                return Err(format!("with {dependency}, {optional} is {fault}").into());
            }
        }
        let job = match features {
            Features::Default => self.mpi.job(2),
            Features::None => Job::new(2).started_by_allcomm_at(self.program()),
        };
        self.launch(job, &self.target_dir.join("debug/hello"), &[], "rank 1 of 2: the sum is 3")
    }

    /// Installs the `allcomm` program from `source`, and runs it.
    fn install(&self, source: &[&str]) -> Result {
        let mut install = self.cargo("install", self.home);
        execute(install.args(["--debug", "--force", "--root", "."]).args(source))?;
        let arguments = ["bench", "all-reduce", "--sizes", "1KiB"];
        self.launch(self.mpi.job(2), &self.program(), &arguments, "shm")
    }
}
