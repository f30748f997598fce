//! How a collective call ends: what it has moved, or in which of two ways it has stopped early.

use allcomm_types::Error;

use super::route::Route;

/// What a call has moved, for the statistics.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Moved {
    pub route: Route,
    /// The bytes that this rank has sent or those that it has received, whichever are more.
    pub bytes: usize,
}

/// Why a call has ended early, and what that means for its communicator.
#[derive(Debug)]
pub(crate) enum Stop {
    /// All ranks stop at the same point, with no buffer touched. The communicator still works.
    Refused(Error),
    /// This rank stops alone, so the ranks are out of step for good.
    Broken(Error),
}

/// The result of a step inside a call.
pub(crate) type Outcome<T> = Result<T, Stop>;

// An error that is not known to be on all ranks counts as this rank's alone, since assuming the worst is always safe.
impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Broken(error)
    }
}

/// Which of those two ways an error that the program gets has taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Severity {
    /// The other ranks may go on.
    Refused,
    /// A rank has left, or the communicator has ended.
    Broken,
}
