//! Running a test again, in a process that runs no other.

use std::ffi::OsStr;
use std::process::Command;

/// The calling test's full name, which is that of its thread.
pub fn test_name() -> String {
    std::thread::current().name().expect("a test's thread has a name").to_owned()
}

/// Runs the calling test again with these environment `variables`, and fails unless it passes there.
#[track_caller]
pub fn run_again(variables: &[(&str, &OsStr)]) {
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args(["--exact", &test_name(), "--include-ignored"]).envs(variables.iter().copied());
    let output = again.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

/// Runs `body` in such a process.
#[track_caller]
pub fn alone(body: impl FnOnce()) {
    const IS_ALONE: &str = "TEST_IS_ALONE";
    if std::env::var_os(IS_ALONE).is_some() {
        body();
    } else {
        run_again(&[(IS_ALONE, "1".as_ref())]);
    }
}
