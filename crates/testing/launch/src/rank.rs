//! What a relaunched test knows of its job.

use std::env;

use crate::watch;

/// The variable that holds the number of the launch that a rank belongs to.
pub(crate) const LAUNCH: &str = "LAUNCH_TEST_NUMBER";
/// The variable that names the folder in which each rank leaves a file once its body has returned.
pub(crate) const RECEIPTS: &str = "LAUNCH_TEST_RECEIPTS";
/// The variable that holds the id of the parent, which is the process that started the job.
pub(crate) const PARENT: &str = "LAUNCH_TEST_PARENT";

/// Whether this process is a rank of [`Job::test`](crate::Job::test) or [`Job::test_outcome`](crate::Job::test_outcome).
///
/// Ranks also run a test's code up to their launch. Use this to keep part of it to the parent.
pub fn in_rank() -> bool {
    env::var_os(LAUNCH).is_some()
}

/// The process id of the launcher of this rank's job, while that lives.
pub fn launcher_id() -> Option<i32> {
    let parent = env::var(PARENT).ok()?.parse().ok()?;
    watch::forebear_below(parent)
}

/// The variable that numbers the processes of a job that has [no launcher](crate::Starter::Nobody).
pub(crate) const INDEX: &str = "LAUNCH_INDEX";

/// The rank of this process, by the word of whatever started it.
#[track_caller]
pub fn own_rank() -> usize {
    let names = [INDEX, "OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK"];
    let rank = names.iter().find_map(|name| env::var(name).ok()?.parse().ok());
    rank.expect("this process is no rank")
}
