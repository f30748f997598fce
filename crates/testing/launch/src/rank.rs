//! What a relaunched test knows of its job.

use std::env;

use crate::watch;

/// The number of the launch that a rank belongs to.
pub(crate) const LAUNCH: &str = "LAUNCH_TEST_NUMBER";
/// The folder in which each rank leaves a file once its body has returned.
pub(crate) const RECEIPTS: &str = "LAUNCH_TEST_RECEIPTS";
/// The id of the parent.
pub(crate) const PARENT: &str = "LAUNCH_TEST_PARENT";

/// Whether this process is a rank of [`Job::test`](crate::Job::test) or [`Job::test_outcome`](crate::Job::test_outcome).
///
/// Ranks also run a test's code up to their launch. Use this to keep part of it to the parent.
pub fn in_rank() -> bool {
    env::var_os(LAUNCH).is_some()
}

/// In a rank: the process id of its own job's launcher, while that lives.
pub fn launcher_id() -> Option<i32> {
    watch::line_from(env::var(PARENT).ok()?.parse().ok()?)
}
