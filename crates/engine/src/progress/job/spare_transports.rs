//! The transports of a rank's closed groups, for later groups of the same ranks.
//!
//! MPI takes several rounds of messages to make a communicator, which is most of the time of making a group. A transport
//! comes here once all ranks have left it and nothing can still arrive, which each rank finds out at a time of its own. So it
//! has a *name*, and is used again only if all the ranks offer the same name.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use allcomm_types::lock;

use crate::transport::comm::Comm;
use crate::transport::interface::Transport;

/// The most that are kept. It is enough for a duplicate, rows and columns, even if some rank is a round behind.
const MOST: usize = 8;

/// The transport of one closed group.
pub(crate) struct SpareTransport {
    pub name: u64,
    world_ranks: Arc<[u32]>,
    pub transport: Box<dyn Transport>,
}

/// A rank's spare transports.
#[derive(Default)]
pub(crate) struct SpareTransports {
    oldest_first: Mutex<Vec<SpareTransport>>,
    last_name: AtomicU64,
}

impl SpareTransports {
    /// A name that is not zero, and that this rank has never given. A group's transport gets that of its first rank.
    pub fn new_name(&self) -> u64 {
        self.last_name.fetch_add(1, Relaxed) + 1
    }

    /// Keeps the transport of `comm`, or frees it if it can't be used again.
    ///
    /// # Safety
    /// `comm` is never used again, and its transfers have been dropped. Nothing can still arrive on its transport, which
    /// allows this thread.
    pub unsafe fn keep(&self, comm: &Comm, name: u64) {
        // SAFETY: the caller gives the transport up, with no transfer left, on a thread that it allows.
        let Some(transport) = (unsafe { comm.transport.renew() }) else { return };
        let mut spares = lock(&self.oldest_first);
        spares.push(SpareTransport { name, world_ranks: comm.world_ranks.clone(), transport });
        while spares.len() > MOST {
            // SAFETY: a spare is unused, nothing can arrive on it, and all of a job's transports allow the same threads.
            unsafe { spares.remove(0).transport.free() };
        }
    }

    /// Takes the oldest spare of these `world_ranks`, which is the likeliest to be spare on the other ranks too.
    pub fn take(&self, world_ranks: impl Iterator<Item = u32> + Clone) -> Option<SpareTransport> {
        let mut spares = lock(&self.oldest_first);
        let fits =
            |spare: &SpareTransport| spare.world_ranks.iter().copied().eq(world_ranks.clone());
        let index = spares.iter().position(fits)?;
        Some(spares.remove(index))
    }

    /// Puts back a `spare` that was taken, and then not used.
    pub fn put_back(&self, spare: SpareTransport) {
        lock(&self.oldest_first).insert(0, spare);
    }
}
