//! The check's own traffic, over plain MPI. `allcomm::init` has started MPI, and ends it.

use std::hash::{DefaultHasher, Hash, Hasher};

use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Root, Source};

/// A hash that is the same in every process of one binary.
pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Every rank's `value`, in rank order.
pub fn all_gather(value: u64) -> Vec<u64> {
    let world = SimpleCommunicator::world();
    let mut values = vec![0; world.size() as usize];
    world.all_gather_into(&value, &mut values[..]);
    values
}

/// The first rank on which `claim` is false.
pub fn first_to_deny(claim: bool) -> Option<usize> {
    all_gather(claim.into()).iter().position(|&holds| holds == 0)
}

/// Rank 0's `values`. All ranks pass as many.
pub fn broadcast(values: &[u64]) -> Vec<u64> {
    let mut values = values.to_vec();
    SimpleCommunicator::world().process_at_rank(0).broadcast_into(&mut values[..]);
    values
}

pub fn barrier() {
    SimpleCommunicator::world().barrier();
}

pub fn send_signal(to: usize) {
    SimpleCommunicator::world().process_at_rank(to as i32).send(&0u8);
}

/// The sender of a signal that has arrived, if one has.
pub fn waiting_signal() -> Option<usize> {
    let status = SimpleCommunicator::world().any_process().immediate_probe()?;
    Some(status.source_rank() as usize)
}

pub fn receive_signal() {
    SimpleCommunicator::world().any_process().receive::<u8>();
}
