//! The shared memory of a rank's closed communicators, for later ones of the same ranks.
//!
//! Making, handing over and mapping a segment takes a hundred times as long as a duplicate of MPI's, and libraries make
//! and free those all the time.

use std::collections::VecDeque;
use std::sync::Mutex;

use allcomm_shm::{Node, Segment};
use allcomm_types::lock;

/// The most that are kept. It is enough for a library that makes a duplicate, rows and columns in each call.
const MOST: usize = 4;

/// What a node's ranks share: their slots, and among several nodes their area.
pub(crate) type NodeMemory = (Node, Option<Segment>);

/// The spare memory, the latest first, each under a hash of its ranks and settings.
#[derive(Default)]
pub(crate) struct Spares(Mutex<VecDeque<(u64, NodeMemory)>>);

impl Spares {
    pub fn keep(&self, key: u64, memory: NodeMemory) {
        let mut spares = lock(&self.0);
        spares.truncate(MOST - 1);
        spares.push_front((key, memory));
    }

    pub fn take(&self, key: u64) -> Option<NodeMemory> {
        let mut spares = lock(&self.0);
        let index = spares.iter().position(|spare| spare.0 == key)?;
        spares.remove(index).map(|spare| spare.1)
    }
}
