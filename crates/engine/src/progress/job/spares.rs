//! The shared memory of a rank's closed communicators, for later ones of the same ranks.
//!
//! Making, handing over and mapping a segment takes a hundred times as long as a duplicate of MPI's, and libraries make
//! and free those all the time.

use std::collections::VecDeque;
use std::sync::Mutex;

use allcomm_shm::NodeMemory;
use allcomm_types::lock;

/// The most that are kept. It is enough for a library that makes a duplicate, rows and columns in each call.
const MOST: usize = 4;

/// The memory of one closed communicator.
struct Spare {
    /// A hash of the communicator's ranks and settings.
    key: u64,
    memory: NodeMemory,
}

/// A rank's spare memory, the latest first.
#[derive(Default)]
pub(crate) struct Spares(Mutex<VecDeque<Spare>>);

impl Spares {
    pub fn keep(&self, key: u64, memory: NodeMemory) {
        let mut spares = lock(&self.0);
        spares.truncate(MOST - 1);
        spares.push_front(Spare { key, memory });
    }

    pub fn take(&self, key: u64) -> Option<NodeMemory> {
        let mut spares = lock(&self.0);
        let index = spares.iter().position(|spare| spare.key == key)?;
        spares.remove(index).map(|spare| spare.memory)
    }
}
