//! Threads wait here until their peers have enqueued the same step.
//!
//! They share a driver, which may make any work wait for whatever was enqueued before it: streams share hardware
//! queues, and loading a kernel or freeing memory is a barrier. So work that waits for a peer's is safe only
//! if the peer's was enqueued first, or if nothing can come between the two.

use std::sync::Arc;
use std::sync::atomic::{
    AtomicU32,
    Ordering::{Acquire, Relaxed, Release},
};

use allcomm_device::driver::has_reached;
use allcomm_types::Result;

use crate::backend::segments::share_among_all_threads;
use crate::progress::team::Team;
use crate::progress::waiter::Awaited;

/// Between two looks for a peer that has failed outside a collective, which a waiter doesn't notice.
const POLLS: u32 = 4096;

/// For each rank, the steps that it has enqueued with each other.
#[derive(Debug)]
pub(super) struct Rendezvous(Option<Arc<Vec<Vec<AtomicU32>>>>);

impl Rendezvous {
    /// Collective. Between processes it does nothing.
    pub fn set_up(team: Team) -> Result<Self> {
        // The padding keeps the rows out of each other's cache lines.
        let row = |_| Vec::from_iter((0..team.comm().size() + 32).map(|_| AtomicU32::new(0)));
        let make = || Vec::from_iter((0..team.comm().size()).map(row));
        share_among_all_threads(team, "rendezvous", make).map(Self)
    }

    pub fn is_needed(&self) -> bool {
        self.0.is_some()
    }

    /// Tells `peers`, and doesn't wait for them.
    pub fn arrive(&self, rank: usize, peers: impl Iterator<Item = usize>) {
        if let Some(counts) = &self.0 {
            for count in peers.map(|peer| &counts[rank][peer]) {
                count.store(count.load(Relaxed).wrapping_add(1), Release);
            }
        }
    }

    pub fn meet(&self, team: Team, mut peers: impl Iterator<Item = usize> + Clone) -> Result<()> {
        let Some(counts) = &self.0 else { return Ok(()) };
        let (rank, mut waiter, mut polls) = (team.comm().rank, team.waiter(), 0u32);
        self.arrive(rank, peers.clone());
        peers.try_for_each(|peer| {
            let ours = counts[rank][peer].load(Relaxed);
            waiter.until(Awaited::Relay(peer), || {
                polls = polls.wrapping_add(1);
                let failure = || team.member.link.control().failure().cloned();
                let failure = polls.is_multiple_of(POLLS).then(failure).flatten();
                match has_reached(counts[peer][rank].load(Acquire), ours) {
                    true => Ok(true),
                    false => failure.map_or(Ok(false), Err),
                }
            })
        })
    }
}
