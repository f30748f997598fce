//! `compat`: the release's examples and a sample of its tests, unchanged, against today's crates.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::cargo::{self, Workspace};
use crate::process::{Result, capture, execute};
use crate::setup;

const RELEASE: &str = "405fbd9dd4ee4768ca90c532db4d075824fcfa6e";

/// Under the release's `crates`. The two `examples.rs` run the examples.
const EXAMPLES: [&str; 6] = [
    "core/examples/hello.rs",
    "core/examples/poisson/main.rs",
    "core/examples/transpose.rs",
    "ucx/examples/perftest.rs",
    "ucx/examples/ripples.rs",
    "ucx/examples/viewer.rs",
];
const TESTS: [&str; 10] = [
    "core/tests/arguments.rs",
    "core/tests/examples.rs",
    "core/tests/groups.rs",
    "core/tests/ndarray.rs",
    "core/tests/point_to_point.rs",
    "core/tests/request.rs",
    "core/tests/shared_array.rs",
    "core/tests/varying.rs",
    "ucx/tests/examples.rs",
    "worker/tests/gpu_worker.rs",
];

/// It expects the words of an abort, where a long send that times out now returns its error.
const SKIPPED: &str = "a_message_that_never_comes_or_goes_ends_the_job";

pub fn run() -> Result {
    let git = || {
        let mut command = Command::new("git");
        command.current_dir(cargo::root());
        command
    };
    if capture(git().args(["cat-file", "-e", RELEASE])).is_err() {
        eprintln!("SKIPPED the release's examples and tests: this clone lacks commit {RELEASE}");
        return Ok(());
    }
    let (mpi, target_dir) = (setup::prepare(None)?, Workspace::read()?.target_dir);
    let folder = target_dir.join("compat");
    fs::create_dir_all(&folder)?;
    let archive = folder.join("release.tar");
    capture(git().args(["archive", RELEASE, "crates", "--output"]).arg(&archive))?;
    capture(Command::new("tar").arg("xf").arg(archive).current_dir(&folder))?;

    let mut manifest =
        include_str!("compat.toml").replace("ROOT", &cargo::root().to_string_lossy());
    for path in EXAMPLES {
        let name = Path::new(path.trim_end_matches("/main.rs")).file_stem().unwrap_or_default();
        manifest += &format!("[[example]]\nname = {name:?}\npath = \"crates/{path}\"\n");
    }
    for path in TESTS {
        let name = path.trim_end_matches(".rs").replace("/tests/", "-");
        manifest += &format!("[[test]]\nname = {name:?}\npath = \"crates/{path}\"\n");
    }
    fs::write(folder.join("Cargo.toml"), manifest)?;
    fs::copy(cargo::root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
    let mut test = mpi.cargo("test");
    test.args(["--no-fail-fast", "--", "--skip", SKIPPED]);
    execute(test.current_dir(folder).env("CARGO_TARGET_DIR", target_dir))?;
    eprintln!("The release's examples and tests pass against today's crates.");
    Ok(())
}
