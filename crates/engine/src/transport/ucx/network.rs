//! One rank's connections to the rest of its job, which all its communicators share.

use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use allcomm_types::lock;

use super::lifeline::Lifeline;
use super::session::Session;
use super::tags::Tags;

/// How long another rank's watcher gets to answer a control message. One that takes longer has been stopped.
pub(crate) const ANSWER_TIME: Duration = Duration::from_secs(2);

/// The pause between two looks for such an answer is at least this long, and at least this fraction of the wait so far.
const ANSWER_PAUSE: Duration = Duration::from_micros(100);
const BACK_OFF_DIVISOR: u32 = 64;

/// How long after the first ring the second comes.
const FIRST_REPEAT: Duration = Duration::from_millis(2);

/// What `allcomm info` says of the network.
#[derive(Debug)]
pub(crate) struct Description {
    pub transport: String,
    pub interface: String,
}

/// A rank that this one is no longer connected to.
#[derive(Debug)]
struct Loss {
    rank: usize,
    /// What has happened, unless the rank's process has simply ended.
    reason: Option<String>,
}

#[derive(Debug)]
pub(crate) struct UcxNetwork {
    /// This is `None` once the network has been closed.
    session: Mutex<Option<Session>>,
    pub(super) tags: Tags,
    /// One for each of the job's ranks but this one.
    pub(super) lifelines: Vec<Option<Lifeline>>,
    /// In the order noticed.
    losses: Mutex<Vec<Loss>>,
    pub(super) description: Description,
}

impl UcxNetwork {
    /// Takes over a `session` that is connected to all ranks.
    pub fn new(
        session: Session,
        lifelines: Vec<Option<Lifeline>>,
        description: Description,
    ) -> Self {
        Self {
            tags: session.tags,
            session: Mutex::new(Some(session)),
            lifelines,
            losses: Mutex::default(),
            description,
        }
    }

    #[inline]
    pub(super) fn session(&self) -> MutexGuard<'_, Option<Session>> {
        lock(&self.session)
    }

    /// Reads what has arrived, and answers control messages.
    pub fn serve(&self) {
        if let Some(session) = &mut *self.session() {
            session.serve();
        }
    }

    /// The ranks that have been lost, leaving out the first `known`.
    pub(super) fn lost_ranks(&self, known: usize) -> Vec<u32> {
        lock(&self.losses)[known..].iter().map(|loss| loss.rank as u32).collect()
    }

    pub(super) fn has_lost(&self, rank: usize) -> bool {
        lock(&self.losses).iter().any(|loss| loss.rank == rank)
    }

    pub(super) fn why_lost(&self, rank: usize) -> Option<String> {
        lock(&self.losses).iter().find(|loss| loss.rank == rank)?.reason.clone()
    }

    /// Ends both connections to another `rank`, for good. The first `reason` counts.
    pub(super) fn lose(&self, rank: usize, reason: Option<String>) {
        let Some(lifeline) = &self.lifelines[rank] else { return };
        let mut session = self.session();
        let Some(session) = &mut *session else { return };
        // Whatever the rank has sent is read before the engine hears of its end.
        session.serve();
        session.disconnect(rank);
        let mut losses = lock(&self.losses);
        if losses.iter().all(|loss| loss.rank != rank) {
            losses.push(Loss { rank, reason });
        }
        lifeline.cut();
    }

    /// Serves the session until it `is_done`, and wakes the watchers of the `awaited` ranks meanwhile. Returns whether that
    /// has happened within the `limit`. A closed network has nothing to wait for.
    pub(super) fn wait(
        &self,
        limit: Duration,
        awaited: &[usize],
        mut is_done: impl FnMut(&mut Session) -> bool,
    ) -> bool {
        let start = Instant::now();
        let mut next_ring = Duration::ZERO;
        loop {
            let mut guard = self.session();
            let Some(session) = &mut *guard else { return true };
            let has_moved = session.serve();
            if is_done(session) {
                return true;
            }
            drop(guard);
            let waited = start.elapsed();
            if waited > limit {
                return false;
            }
            // A ring may overtake the message that it is about, so it is repeated, less and less often.
            if waited >= next_ring {
                next_ring = (2 * waited).max(FIRST_REPEAT);
                for lifeline in awaited.iter().filter_map(|&rank| self.lifelines[rank].as_ref()) {
                    lifeline.ring();
                }
            }
            if !has_moved {
                thread::sleep(ANSWER_PAUSE.max(waited / BACK_OFF_DIVISOR));
            }
        }
    }

    /// Sends a fence to every other rank.
    pub fn send_fences(&self) {
        if let Some(session) = &mut *self.session() {
            session.send_fences();
        }
    }

    /// Waits up to `limit` for the fences to be answered. Returns the ranks that may still lack some of what this one has
    /// sent, and have not been lost.
    pub fn await_fences(&self, limit: Duration) -> Vec<usize> {
        let unanswered = |session: &mut Session| {
            let mut ranks = session.unanswered_fences();
            ranks.retain(|&rank| !self.has_lost(rank));
            ranks
        };
        let look = || self.session().as_mut().map_or_else(Vec::new, unanswered);
        self.wait(limit, &look(), |session| unanswered(session).is_empty());
        look()
    }

    /// Ends all connections at once, and has the engine take every other rank for lost, for that `reason`.
    pub(super) fn abandon(&self, reason: &str) {
        for rank in 0..self.lifelines.len() {
            self.lose(rank, Some(reason.into()));
        }
        self.close();
    }

    /// Ends all connections. What has not been [fenced](Self::await_fences) may be lost.
    pub fn close(&self) {
        // The lock is held meanwhile, so whoever finds the session gone knows that UCX has let go of all memory.
        *self.session() = None;
        for lifeline in self.lifelines.iter().flatten() {
            lifeline.cut();
        }
    }
}
