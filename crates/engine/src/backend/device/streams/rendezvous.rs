//! Ranks that are threads *line up* here: each waits, on the host, until its peers have enqueued the same step.
//!
//! Threads share a driver, which may make any work wait for whatever was enqueued before it: streams share hardware
//! queues, and loading a kernel or freeing memory is a barrier. So work that waits for a peer's is safe only
//! if the peer's was enqueued first, or if nothing can come between the two.

use std::sync::Arc;
use std::sync::atomic::{
    AtomicU32, AtomicUsize,
    Ordering::{Acquire, Relaxed, Release},
};

use allcomm_device::driver::{RawStream, has_reached};
use allcomm_types::Result;

use crate::backend::segments::share_among_all_threads;
use crate::progress::team::Team;
use crate::progress::waits::waiter::Awaited;

/// The polls between two looks for a peer that has failed outside a collective, which a waiter doesn't notice.
const POLLS_PER_FAILURE_CHECK: u32 = 4096;

/// The unused counts that keep one rank's out of the cache lines of the next one's: 128 bytes.
const PADDING: usize = 32;

/// Where the ranks line up. Between processes it does nothing.
#[derive(Debug, Default)]
pub(crate) struct Rendezvous {
    /// There is a row for each rank, if they are threads.
    rows: Option<Arc<Vec<Row>>>,
}

/// What one rank writes.
#[derive(Debug)]
#[repr(align(128))]
struct Row {
    /// The number of steps that it has enqueued with each other rank.
    counts: Vec<AtomicU32>,
    /// The streams of its present call's source and destination. They start as the default one.
    streams: [AtomicUsize; 2],
}

impl Row {
    fn new(ranks: usize) -> Self {
        let counts = (0..ranks + PADDING).map(|_| AtomicU32::new(0)).collect();
        Self { counts, streams: Default::default() }
    }

    fn streams(&self) -> [RawStream; 2] {
        self.streams.each_ref().map(|stream| RawStream(stream.load(Relaxed)))
    }
}

impl Rendezvous {
    /// Collective.
    pub fn set_up(team: Team) -> Result<Self> {
        let ranks = team.comm().size();
        let make_rows = || Vec::from_iter((0..ranks).map(|_| Row::new(ranks)));
        Ok(Self { rows: share_among_all_threads(team, "rendezvous", make_rows)? })
    }

    pub fn is_needed(&self) -> bool {
        self.rows.is_some()
    }

    /// Shows the other ranks the `streams` of the call that `rank` is about to agree on.
    pub fn publish_streams(&self, rank: usize, streams: [RawStream; 2]) {
        let Some(rows) = &self.rows else { return };
        for (word, stream) in rows[rank].streams.iter().zip(streams) {
            // An unchanged line stays in the readers' caches.
            if word.load(Relaxed) != stream.0 {
                word.store(stream.0, Relaxed);
            }
        }
    }

    /// Whether no other rank's work could come behind that on the streams of `rank`, as it might on the default stream.
    /// It is asked after the agreement, and before the first step.
    pub fn has_own_streams(&self, rank: usize) -> bool {
        let Some(rows) = &self.rows else { return true };
        let own = rows[rank].streams();
        for (other, row) in rows.iter().enumerate() {
            for stream in row.streams() {
                if stream == RawStream::default() || (other != rank && own.contains(&stream)) {
                    return false;
                }
            }
        }
        true
    }

    /// Tells `peers` that `rank` has enqueued its step, and doesn't wait for them.
    pub fn arrive(&self, rank: usize, peers: impl Iterator<Item = usize>) {
        let Some(rows) = &self.rows else { return };
        for peer in peers {
            let count = &rows[rank].counts[peer];
            count.store(count.load(Relaxed).wrapping_add(1), Release);
        }
    }

    /// [Arrives](Self::arrive), and waits until `peers` have too.
    pub fn line_up(&self, team: Team, peers: impl Iterator<Item = usize> + Clone) -> Result<()> {
        let Some(rows) = &self.rows else { return Ok(()) };
        let rank = team.comm().rank;
        let mut waiter = team.waiter();
        let mut polls = 0u32;
        self.arrive(rank, peers.clone());
        for peer in peers {
            let ours = rows[rank].counts[peer].load(Relaxed);
            waiter.until(Awaited::Relay(peer), || {
                polls = polls.wrapping_add(1);
                // The failure is read first, so that a peer which arrived before it failed still counts.
                let mut failure = None;
                if polls.is_multiple_of(POLLS_PER_FAILURE_CHECK) {
                    failure = team.member.link().any_rank_failure().cloned();
                }
                if has_reached(rows[peer].counts[rank].load(Acquire), ours) {
                    return Ok(true);
                }
                failure.map_or(Ok(false), Err)
            })?;
        }
        Ok(())
    }
}
