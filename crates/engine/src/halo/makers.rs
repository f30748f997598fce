//! Keeping threads that share a grid from making halos that the ranks could mix up.
//!
//! Making a halo is a collective call, and ranks pair those by their order. If two threads of each rank make halos, that order
//! is left to chance. Halos that differ are then found out, since the ranks compare their calls. Equal ones would not be, and
//! one thread's halo on this rank could end up exchanging with the other thread's on the next. So of all threads, only the
//! first to ask a grid for a certain halo may ask for it again. The same goes for the communicators along its axes.

use std::sync::Mutex;
use std::thread::{self, ThreadId};

use allcomm_types::{Error, Result, lock};
use rustc_hash::FxHashMap;

/// The threads that have made a grid's halos.
#[derive(Debug, Default)]
pub(super) struct Makers {
    /// The first thread to ask for each halo, by a digest of the arguments that ranks compare.
    first: Mutex<FxHashMap<u64, ThreadId>>,
}

impl Makers {
    /// Fails if another thread of this `rank` has asked for the thing whose `arguments` have that digest. The error calls such
    /// `things` by that name.
    pub fn claim(&self, things: &str, arguments: u64, rank: usize) -> Result<()> {
        let this_thread = thread::current().id();
        if *lock(&self.first).entry(arguments).or_insert(this_thread) == this_thread {
            return Ok(());
        }
        let message = format!(
            "two threads of rank {rank} have asked one grid for equal {things}, which the other ranks could pair either way \
             round; make both on one thread, or give each thread a grid of its own on a duplicate"
        );
        Err(Error::invalid(message).blaming([rank]))
    }
}
