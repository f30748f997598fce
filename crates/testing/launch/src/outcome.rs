//! What a finished job left behind, and assertions on it.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant, SystemTime};

use crate::temp_folder::TempFolder;
use crate::watch;

/// The result of a job that ended before its deadline.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The launcher's exit status. Of several, it is that of the first which failed.
    pub status: ExitStatus,
    /// The exit status of each launcher, or of each rank where there is no launcher.
    pub statuses: Vec<ExitStatus>,
    /// The standard output of the launcher and all ranks.
    pub stdout: String,
    /// The standard error of the launcher and all ranks.
    pub stderr: String,
    /// When the first launcher was started.
    pub started: SystemTime,
    /// From the launcher's start to the end of the job's last process.
    pub elapsed: Duration,
}

impl Outcome {
    /// Runs the `commands` side by side, until the last of their processes ends.
    ///
    /// At the `deadline` all are killed, which is an error of kind [`io::ErrorKind::TimedOut`] that quotes their output.
    pub fn of(commands: &mut [Command], deadline: Duration) -> io::Result<Self> {
        // Unlike pipes, files never fill up and need no threads to drain them.
        let folder = TempFolder::new()?;
        let stdout_path = folder.path().join("stdout");
        let stderr_path = folder.path().join("stderr");
        let stdout_file = File::create(&stdout_path)?;
        let stderr_file = File::create(&stderr_path)?;
        for command in commands.iter_mut() {
            command.stdout(stdout_file.try_clone()?).stderr(stderr_file.try_clone()?);
        }
        let started = SystemTime::now();
        let start = Instant::now();
        let ending = watch::run(commands, deadline);
        let elapsed = start.elapsed();
        let stdout = read_text(&stdout_path)?;
        let stderr = read_text(&stderr_path)?;
        let statuses = ending
            .map_err(|error| io::Error::new(error.kind(), format!("{error}\n{stdout}{stderr}")))?;
        Ok(Self { status: first_failure(&statuses), statuses, stdout, stderr, started, elapsed })
    }

    /// Standard output, then standard error.
    pub fn output(&self) -> String {
        let gap = if self.stdout.is_empty() || self.stdout.ends_with('\n') { "" } else { "\n" };
        format!("{}{gap}{}", self.stdout, self.stderr)
    }

    /// Panics, with the output, unless the job exited with 0.
    #[track_caller]
    pub fn assert_success(&self) {
        assert!(self.status.success(), "the job failed ({}):\n{}", self.status, self.output());
    }

    /// Panics, with the output, if the job exited with 0.
    #[track_caller]
    pub fn assert_failure(&self) {
        assert!(!self.status.success(), "the job should have failed:\n{}", self.output());
    }

    /// Panics, with the output, if UCX has logged a warning or worse.
    #[track_caller]
    pub fn assert_ucx_is_silent(&self) {
        let output = self.output();
        let has_logged =
            ["WARN", "ERROR", "FATAL"].map(|level| output.contains(&format!("UCX  {level}")));
        assert!(!has_logged.contains(&true), "UCX has complained:\n{output}");
    }

    /// Panics, with the output, unless either stream contains `text`.
    #[track_caller]
    pub fn assert_mentions(&self, text: &str) {
        let output = self.output();
        assert!(output.contains(text), "the job ({}) never said {text:?}:\n{output}", self.status);
    }
}

/// The first of these `statuses` that is a failure, or else success.
pub(crate) fn first_failure(statuses: &[ExitStatus]) -> ExitStatus {
    statuses.iter().copied().find(|status| !status.success()).unwrap_or_default()
}

fn read_text(path: &Path) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
}
