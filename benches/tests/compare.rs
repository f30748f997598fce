//! The `compare` program, run as a user would.

use std::process::Command;
use std::{fs, io};

use allcomm_launch::Scratch;

#[test]
fn a_closed_pipe_leaves_the_exit_status_and_the_files_as_they_were() {
    let folder = Scratch::new().unwrap();
    fs::write(folder.path().join("stored"), r#"{"format_version":1,"runs":[]}"#).unwrap();
    for (arguments, status) in
        [(["--render", "stored"], 0), (["--render", "absent"], 1), (["--seconds", "1e9"], 2)]
    {
        let (_, closed) = io::pipe().unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_compare"));
        command.args(arguments).current_dir(folder.path());
        command.stdout(closed.try_clone().unwrap()).stderr(closed);
        assert_eq!(command.status().unwrap().code(), Some(status), "{arguments:?}");
    }
    assert!(folder.path().join("results/tables.md").exists());
}
