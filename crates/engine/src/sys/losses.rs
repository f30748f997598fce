//! Data that has been lost where no call could return an error, such as a message that was never received.
//!
//! A loss makes the job end in failure. It doesn't end the job early, since the ranks may be doing work that is sound.

use std::sync::OnceLock;

use allcomm_types::Error;

use super::output::warn;

/// One rank's record of losses. It keeps the first, as one mistake in a loop can make millions.
#[derive(Debug)]
pub(crate) struct Losses {
    /// Among all the job's ranks.
    rank: usize,
    first: OnceLock<Error>,
}

impl Losses {
    pub fn of_rank(rank: usize) -> Self {
        Self { rank, first: OnceLock::new() }
    }

    /// Records a loss, and prints it if it is the first.
    #[cold]
    pub fn add(&self, loss: Error) {
        let loss = loss.during(format_args!("data was lost on rank {}", self.rank));
        if self.first.set(loss.clone()).is_ok() {
            warn(&format!("the job will fail: {loss}"));
        }
    }

    /// Records the `error` of a request that the program has dropped, and so can't hear of.
    #[cold]
    pub fn add_dropped(&self, error: &Error) {
        self.add(error.clone().during("a request that was dropped failed"));
    }

    pub fn first(&self) -> Option<&Error> {
        self.first.get()
    }
}
