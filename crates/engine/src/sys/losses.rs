//! Data that has been lost where no call could return an error, such as a message that was never received.
//!
//! A loss makes the job end in failure. It doesn't end the job early, since the ranks may be doing work that is sound.

use std::sync::{Mutex, OnceLock, Weak};

use allcomm_types::{Error, lock};

use super::output::warn;

/// What keeps the errors of requests until the program asks for them.
pub(crate) trait ErrorKeeper: Send + Sync {
    fn unreported(&self) -> Option<Error>;
}

/// One rank's record of losses. It keeps the first, as one mistake in a loop can make millions.
#[derive(Debug)]
pub(crate) struct Losses {
    /// This rank's number in the whole job.
    rank: usize,
    first: OnceLock<Error>,
    /// The keepers whose requests have outlived their communicators.
    keepers: Mutex<Vec<Weak<dyn ErrorKeeper>>>,
}

impl Losses {
    pub fn of_rank(rank: usize) -> Self {
        Self { rank, first: OnceLock::new(), keepers: Mutex::default() }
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

    /// Has [`settle`](Self::settle) look at the `keeper`, unless all its requests have been dropped by then.
    pub fn watch(&self, keeper: Weak<dyn ErrorKeeper>) {
        let mut keepers = lock(&self.keepers);
        keepers.retain(|other| other.strong_count() > 0);
        keepers.push(keeper);
    }

    /// At the end of the job: counts the requests that are still held as dropped, and returns the first loss.
    pub fn settle(&self) -> Option<&Error> {
        let keepers = std::mem::take(&mut *lock(&self.keepers));
        if let Some(error) = keepers.iter().find_map(|keeper| keeper.upgrade()?.unreported()) {
            self.add_dropped(&error);
        }
        self.first()
    }

    pub fn first(&self) -> Option<&Error> {
        self.first.get()
    }
}
