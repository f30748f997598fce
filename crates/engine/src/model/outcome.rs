//! The two ways in which a collective call ends early.

use allcomm_types::Error;

#[derive(Debug)]
pub(crate) enum Stop {
    /// All ranks stop at the same point, with no buffer touched. The communicator still works.
    Refused(Error),
    /// This rank stops alone, so the ranks are out of step for good.
    Broken(Error),
}

pub(crate) type Outcome<T> = Result<T, Stop>;

// Assuming the worst is always safe.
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
