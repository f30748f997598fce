//! `package`: makes the packages, and uses them as a stranger would, outside the checkout.

use std::fs;
use std::path::Path;
use std::process::Command;

use allcomm_launch::Scratch;

use crate::cargo::{self, Workspace};
use crate::process::{Result, capture, execute};
use crate::python::Environment;
use crate::setup::{self, Mpi};

pub fn run() -> Result {
    let mpi = setup::prepare(None)?;
    let target_dir = Workspace::read()?.target_dir;
    let scratch = Scratch::new()?;
    let packages = target_dir.join("package");
    if packages.exists() {
        fs::remove_dir_all(&packages)?;
    }
    execute(mpi.cargo("package").args([
        "--workspace",
        "--exclude",
        "allcomm-python",
        "--allow-dirty",
    ]))?;

    // Patches stand in for the registry that the packages would be in.
    let version = env!("CARGO_PKG_VERSION");
    let mut patches = "[patch.crates-io]\n".to_owned();
    for file in fs::read_dir(&packages)? {
        let file = file?.file_name().to_string_lossy().into_owned();
        if let Some(name) = file.strip_suffix(&format!("-{version}.crate")) {
            capture(
                Command::new("tar").arg("xf").arg(packages.join(&file)).current_dir(scratch.path()),
            )?;
            patches += &format!(
                "{name} = {{ path = {:?} }}\n",
                scratch.path().join(format!("{name}-{version}"))
            );
        }
    }
    let config = scratch.path().join("patches.toml");
    fs::write(&config, patches)?;
    let config = config.to_string_lossy();
    let cli = scratch.path().join(format!("allcomm-cli-{version}"));
    let url = format!("file://{}", cargo::root().display());
    let stranger =
        Stranger { mpi: &mpi, home: scratch.path(), target_dir: &target_dir.join("stranger") };

    stranger.depend_on(&format!("version = {version:?}"), &["--config", &config], true)?;
    stranger.depend_on(
        &format!("version = {version:?}, default-features = false"),
        &["--config", &config],
        false,
    )?;
    stranger.install(&["--config", &config, "--path", &cli.to_string_lossy()])?;
    stranger.depend_on(&format!("git = {url:?}"), &[], true)?;
    stranger.install(&["--git", &url, "allcomm-cli"])?;
    let python = Environment::new()?;
    let wheel = format!("git+{url}#subdirectory=crates/python");
    execute(python.install(stranger.target_dir, "").arg(wheel))?;
    let sums = "import allcomm; assert allcomm.init().all_reduce_scalar(1) == 2";
    execute(python.run("allcomm").args(["-n", "2", "-c", sums]))?;
    eprintln!("The packages, and the last commit by its git URL, work outside the checkout.");
    Ok(())
}

struct Stranger<'a> {
    mpi: &'a Mpi,
    home: &'a Path,
    /// Shared, so that third-party crates compile once.
    target_dir: &'a Path,
}

impl Stranger<'_> {
    fn cargo(&self, subcommand: &str, folder: &Path) -> Command {
        let mut command = self.mpi.cargo(subcommand);
        command.current_dir(folder).env("CARGO_TARGET_DIR", self.target_dir);
        command
    }

    fn launch(&self, program: &Path, arguments: &[&str], expected: &str) -> Result {
        let outcome = self.mpi.job(2).capture(program, arguments)?;
        match outcome.status.success() && outcome.stdout.contains(expected) {
            true => Ok(()),
            false => Err(format!(
                "{} did not say {expected:?}:\n{}",
                program.display(),
                outcome.output()
            )
            .into()),
        }
    }

    fn depend_on(&self, source: &str, options: &[&str], has_cuda: bool) -> Result {
        let folder = self.home.join("hello");
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(folder.join("src"))?;
        let package = "[package]\nname = \"hello\"\nedition = \"2024\"\n[dependencies]";
        fs::write(folder.join("Cargo.toml"), format!("{package}\nallcomm = {{ {source} }}\n"))?;
        fs::copy(cargo::root().join("crates/core/examples/hello.rs"), folder.join("src/main.rs"))?;
        execute(self.cargo("build", &folder).args(options))?;
        if capture(self.cargo("tree", &folder).args(options))?.contains("cuda") != has_cuda {
            return Err(format!("with {source}, CUDA is wrongly built or left out").into());
        }
        self.launch(&self.target_dir.join("debug/hello"), &[], "rank 1 of 2: the sum is 3")
    }

    fn install(&self, source: &[&str]) -> Result {
        execute(
            self.cargo("install", self.home)
                .args(["--debug", "--force", "--root", "."])
                .args(source),
        )?;
        self.launch(
            &self.home.join("bin/allcomm"),
            &["bench", "all-reduce", "--sizes", "1KiB"],
            "shm",
        )
    }
}
