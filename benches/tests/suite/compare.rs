//! The `compare` program, run as a user would.

use std::process::Command;
use std::{fs, io};

use allcomm_launch::TempFolder;

#[test]
fn a_closed_pipe_leaves_the_exit_status_and_the_files_as_they_were() {
    let folder = TempFolder::new().unwrap();
    fs::write(folder.path().join("stored"), r#"{"format_version":1,"runs":[]}"#).unwrap();
    let exit_status = |arguments: &[&str]| {
        let (reader, closed) = io::pipe().unwrap();
        drop(reader);
        let mut command = Command::new(env!("CARGO_BIN_EXE_compare"));
        command.args(arguments).current_dir(folder.path());
        command.stdout(closed.try_clone().unwrap()).stderr(closed);
        command.status().unwrap().code()
    };
    assert_eq!(exit_status(&["--render", "stored"]), Some(0));
    assert_eq!(exit_status(&["--render", "absent"]), Some(1));
    assert_eq!(exit_status(&["--seconds", "1e9"]), Some(2));
    assert!(folder.path().join("results/tables.md").exists());
}
