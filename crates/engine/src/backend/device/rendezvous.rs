//! Threads wait here until their peers have enqueued the same step.
//!
//! They share a driver, which may make any work wait for whatever was enqueued before it: streams share hardware
//! queues, and loading a kernel or freeing memory is a barrier. So work that waits for a peer's is safe only
//! if the peer's was enqueued first, or if nothing can come between the two.

use std::sync::Arc;
use std::sync::atomic::{
    AtomicU32, AtomicUsize,
    Ordering::{Acquire, Relaxed, Release},
};

use allcomm_device::Launching;
use allcomm_device::driver::{RawStream, has_reached};
use allcomm_types::Result;

use super::backlog::Turn;
use crate::backend::segments::share_among_all_threads;
use crate::progress::team::Team;
use crate::progress::waits::waiter::Awaited;

/// Between two looks for a peer that has failed outside a collective, which a waiter doesn't notice.
const POLLS: u32 = 4096;

#[derive(Debug)]
pub(crate) struct Rendezvous(Option<Arc<Vec<Row>>>);

/// What one rank writes.
#[derive(Debug)]
#[repr(align(128))]
struct Row {
    /// The steps that it has enqueued with each other.
    counts: Vec<AtomicU32>,
    /// Those of its present call. They start as the default one.
    streams: [AtomicUsize; 2],
}

impl Rendezvous {
    /// Collective. Between processes it does nothing.
    pub fn set_up(team: Team) -> Result<Self> {
        // The padding keeps the rows out of each other's cache lines.
        let counts = || Vec::from_iter((0..team.comm().size() + 32).map(|_| AtomicU32::new(0)));
        let row = |_| Row { counts: counts(), streams: Default::default() };
        let make = || Vec::from_iter((0..team.comm().size()).map(row));
        share_among_all_threads(team, "rendezvous", make).map(Self)
    }

    pub fn is_needed(&self) -> bool {
        self.0.is_some()
    }

    /// Comes before a call's agreement.
    pub fn name_streams(&self, rank: usize, streams: [RawStream; 2]) {
        let words = self.0.iter().flat_map(|rows| rows[rank].streams.iter().zip(streams));
        // An unchanged line stays in the readers' caches.
        for (word, stream) in words.filter(|(word, stream)| word.load(Relaxed) != stream.0) {
            word.store(stream.0, Relaxed);
        }
    }

    /// Whether no other rank's work could come behind that on the streams of `rank`, as it might on the default stream.
    /// It comes after the agreement, and before the first step.
    pub fn has_own_streams(&self, rank: usize) -> bool {
        let Some(rows) = &self.0 else { return true };
        let streams = |row: &Row| row.streams.each_ref().map(|stream| stream.load(Relaxed));
        let own = streams(&rows[rank]);
        let default = RawStream::default().0;
        rows.iter().enumerate().all(|(other, row)| {
            streams(row)
                .iter()
                .all(|stream| *stream != default && (other == rank || !own.contains(stream)))
        })
    }

    /// Has `launch` enqueue kernels that wait for those of `peers`, and returns once the peers have launched theirs. So no
    /// rank goes back to the program, which may stall the driver, while a kernel waits for one that is yet to be launched.
    #[inline]
    pub fn launch_in_step(
        &self,
        team: Team,
        turn: &Turn,
        peers: impl Iterator<Item = usize> + Clone,
        launch: impl FnOnce(RawStream) -> Result<()>,
    ) -> Result<()> {
        if !self.is_needed() || turn.capture.is_some() {
            return launch(turn.stream);
        }
        let _launching = Launching::begin();
        launch(turn.stream)?;
        self.meet(team, peers)
    }

    /// Tells `peers`, and doesn't wait for them.
    pub fn arrive(&self, rank: usize, peers: impl Iterator<Item = usize>) {
        if let Some(rows) = &self.0 {
            for count in peers.map(|peer| &rows[rank].counts[peer]) {
                count.store(count.load(Relaxed).wrapping_add(1), Release);
            }
        }
    }

    pub fn meet(&self, team: Team, mut peers: impl Iterator<Item = usize> + Clone) -> Result<()> {
        let Some(rows) = &self.0 else { return Ok(()) };
        let rank = team.comm().rank;
        let mut waiter = team.waiter();
        let mut polls = 0u32;
        self.arrive(rank, peers.clone());
        peers.try_for_each(|peer| {
            let ours = rows[rank].counts[peer].load(Relaxed);
            waiter.until(Awaited::Relay(peer), || {
                polls = polls.wrapping_add(1);
                let failure = || team.member.link().failure().cloned();
                let failure = polls.is_multiple_of(POLLS).then(failure).flatten();
                match has_reached(rows[peer].counts[rank].load(Acquire), ours) {
                    true => Ok(true),
                    false => failure.map_or(Ok(false), Err),
                }
            })
        })
    }
}
