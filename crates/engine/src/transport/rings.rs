//! A communicator's place in its node's pool of rings.

use std::sync::Arc;

use allcomm_shm::{RingPool, RingWriter};

use crate::model::topology::Topology;
use crate::sys::output::warn_once;

#[derive(Debug)]
pub(crate) struct Rings {
    pub pool: Arc<RingPool>,
    topology: Arc<Topology>,
    /// The pool's number for each of the communicator's ranks on this node.
    places: Box<[usize]>,
}

impl Rings {
    /// The rings of the communicator that made the pool.
    pub fn new(pool: Arc<RingPool>, topology: Arc<Topology>) -> Self {
        Self { pool, places: (0..topology.node_ranks().len()).collect(), topology }
    }

    /// The rings of the group of `members`, whose `topology` that is.
    pub fn of_group(&self, members: &[usize], topology: Arc<Topology>) -> Self {
        let places =
            topology.node_ranks().iter().filter_map(|&rank| self.place(members[rank])).collect();
        Self { pool: self.pool.clone(), topology, places }
    }

    /// Opens the ring in `context` to the rank that has that `place` in the pool. If it can't, it says so, once in a process.
    pub fn open(&self, context: u64, place: usize) -> Option<RingWriter> {
        match self.pool.open(context, place) {
            Ok(writer) => Some(writer),
            Err(error) => {
                warn_once!(
                    "some messages and halos inside a node take a slower way: {error}; each rank that a \
                     communicator sends to takes a ring, so drop the communicators that are no longer needed"
                );
                None
            }
        }
    }

    /// `rank`'s number on this node, if it is here.
    #[inline]
    pub fn local_rank(&self, rank: usize) -> Option<usize> {
        (self.topology.node_of(rank) == self.topology.node())
            .then(|| self.topology.local_rank_of(rank))
    }

    /// The pool's number for `rank`.
    pub fn place(&self, rank: usize) -> Option<usize> {
        Some(self.places[self.local_rank(rank)?])
    }

    /// The ranks of this node whose processes have ended, among those that are `suspected`.
    pub fn dead_ranks(&self, suspected: impl Fn(usize) -> bool) -> Vec<usize> {
        let ranks = self.topology.node_ranks().iter().zip(&self.places);
        let dead = ranks.filter(|&(&rank, &place)| suspected(rank) && self.pool.has_died(place));
        dead.map(|(&rank, _)| rank).collect()
    }

    /// The pool's number for each local rank.
    pub fn places(&self) -> &[usize] {
        &self.places
    }
}
