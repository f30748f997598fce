//! The verdicts, and how they read.

use std::fmt;
use std::time::Duration;

/// How a pass went, or why a route's passes did not run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Every case gave the right result on every rank.
    Passed {
        /// The number of cases.
        cases: usize,
        /// How long they took on this rank, with the communicator's set-up.
        time: Duration,
    },
    /// Something went wrong, and this says what, in short.
    Failed(String),
    /// The route is not available, and this says why.
    Skipped(String),
}

#[derive(Clone, Debug)]
pub(super) struct Line {
    title: String,
    verdict: Verdict,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let title = &self.title;
        match &self.verdict {
            Verdict::Passed { cases, time } => {
                write!(f, "passed   {title:<58} {cases:>5} cases {:>6.2} s", time.as_secs_f64())
            }
            Verdict::Failed(what) => write!(f, "FAILED   {title}: {what}"),
            Verdict::Skipped(why) => write!(f, "SKIPPED  {title}: {why}"),
        }
    }
}

/// The verdicts of a check.
#[derive(Clone, Debug, Default)]
pub struct Report {
    lines: Vec<Line>,
}

impl Report {
    /// Returns the title of each pass or skipped route, and its verdict.
    pub fn verdicts(&self) -> impl Iterator<Item = (&str, &Verdict)> {
        self.lines.iter().map(|line| (line.title.as_str(), &line.verdict))
    }

    /// Tells whether nothing failed.
    pub fn succeeded(&self) -> bool {
        !self.verdicts().any(|(_, verdict)| matches!(verdict, Verdict::Failed(_)))
    }

    pub(super) fn add(&mut self, title: &dyn fmt::Display, verdict: Verdict) -> &Line {
        self.lines.push(Line { title: title.to_string(), verdict });
        &self.lines[self.lines.len() - 1]
    }

    pub(super) fn summary(&self) -> String {
        let mut passed = 0;
        let mut failed = 0;
        let mut skipped = 0;
        for line in &self.lines {
            match line.verdict {
                Verdict::Passed { .. } => passed += 1,
                Verdict::Failed(_) => failed += 1,
                Verdict::Skipped(_) => skipped += 1,
            }
        }
        format!("{passed} passed, {failed} failed, {skipped} skipped")
    }
}
