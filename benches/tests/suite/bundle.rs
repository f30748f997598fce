//! The bundle's `run` script, under the real launcher.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use allcomm_launch::{Launcher, TempFolder};

#[test]
fn mpi_ranks_get_the_python_that_is_first_on_the_users_path() {
    let scratch = TempFolder::new().unwrap();
    let launcher = Launcher::find().unwrap();
    let script = scratch.path().join("run");
    let python = scratch.path().join("python3");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../xtask/bundle/run.sh");
    fs::copy(source, &script).unwrap();
    fs::write(&python, "#!/bin/sh\necho \"the user's python ran $1\"\n").unwrap();
    fs::set_permissions(&python, fs::Permissions::from_mode(0o700)).unwrap();
    let path = format!("{}:{}", scratch.path().display(), env::var("PATH").unwrap());

    for mpirun in [env::var_os("MPIRUN").unwrap_or_default(), launcher.path().into()] {
        let mut command = Command::new("bash");
        command.arg(&script).arg("python").env("PATH", &path).env("MPIRUN", &mpirun);
        let output = command.output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        let ranks = text.matches("the user's python ran collectives.py").count();
        assert_eq!(ranks, 3, "MPIRUN={mpirun:?}: {output:?}");
    }
}
