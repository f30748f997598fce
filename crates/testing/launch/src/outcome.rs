//! What a finished job left behind, and assertions on it.

use std::process::ExitStatus;
use std::time::{Duration, SystemTime};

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

    /// Panics, with the output, unless either stream contains `text`.
    #[track_caller]
    pub fn assert_mentions(&self, text: &str) {
        let output = self.output();
        assert!(output.contains(text), "the job ({}) never said {text:?}:\n{output}", self.status);
    }
}
