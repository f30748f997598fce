//! What keeps a rank from waiting for ever: its line to the others, apart from any collective.
//!
//! A rank that stops using a communicator, by dropping it, exiting or failing, posts a *farewell*
//! that says how many calls it completed and what error to report. A rank that is kept waiting
//! reads its mail, and gives up if a farewell falls short of the call that it is in. It then posts
//! the same news as its own farewell, so the news spreads even where a rank writes to few others.

pub(crate) mod clock;
mod deadline;
mod mailbox;
pub(crate) mod post;
pub(crate) mod progress;
pub(crate) mod registry;
mod wait;
pub(crate) mod watch;

use std::sync::{Mutex, MutexGuard, OnceLock};

pub(crate) use allcomm_types::lock;

use allcomm_types::Error;
pub(crate) use mailbox::{Farewell, Mailbox};
pub(crate) use wait::{Awaited, Waiter};

use crate::mpi::{Comm, runtime};

/// The part of a communicator that outlives it, until the other ranks have left too.
#[derive(Debug)]
pub(crate) struct Link {
    /// Freed by the [`registry`], once nothing more can arrive on it.
    pub comm: Comm,
    mailbox: Mutex<Mailbox>,
    /// What ended the communicator, if that happened outside a collective.
    pub gave_up: OnceLock<Error>,
}

impl Link {
    pub fn new(comm: Comm, chunk: Option<usize>) -> Self {
        Self { comm, mailbox: Mutex::new(Mailbox::new(chunk)), gave_up: OnceLock::new() }
    }

    /// Ends the communicator and dooms the job, from a wait for a message.
    #[cold]
    pub fn give_up(&self, error: &Error) {
        registry::doom(self.gave_up.get_or_init(|| error.clone()));
        self.leave(Farewell::failing(self.comm.rank(), self.comm.watch().number(), error));
    }

    #[inline]
    pub fn mailbox(&self) -> MutexGuard<'_, Mailbox> {
        lock(&self.mailbox)
    }

    /// Tells the others, unless it has before, that this rank makes no more calls. Never waits.
    pub fn leave(&self, farewell: Farewell) {
        let mut mailbox = self.mailbox();
        if mailbox.close(farewell) && runtime::get().allows_this_thread() {
            // If MPI fails here, the others still have their deadline.
            let _ = mailbox.poll(&self.comm, false);
        }
    }
}
