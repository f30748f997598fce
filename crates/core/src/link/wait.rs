//! How a rank waits for others: spin, then yield, then sleep; warn, then give up.

use std::thread;
use std::time::{Duration, Instant};

use allcomm_shm::Node;
use allcomm_types::{Error, ErrorKind, Result};

use super::mailbox::EVERYONE;
use super::{Farewell, Link, registry};
use crate::disagreement::RankList;
use crate::mpi::runtime;
use crate::record::History;

/// Polls before the first yield, about 10 us. A rank that shares its core yields at once: there
/// the peer that it waits for can't run until it does.
const SPINS: u32 = 256;

/// A wait for a GPU spins this many times longer, as the driver's own would: it needs no other
/// rank's CPU, and a turn through MPI and the scheduler delays noticing its end.
const GPU_PATIENCE: u64 = 32;

/// A rank that shares its core reads its mail only every so many turns, because Open MPI yields
/// too when it finds nothing to do.
const TURNS_PER_POLL: u64 = 16;

/// After this long a rank sleeps between polls, for a sixty-fourth of the wait so far and at most
/// [`MAX_NAP`], which lengthens no wait by more than 2%.
const SLEEP_AFTER: Duration = Duration::from_millis(20);
const MAX_NAP: Duration = Duration::from_millis(1);

/// How often to ask the kernel whether an awaited process has died.
const LIVENESS_PERIOD: Duration = Duration::from_millis(200);

/// A longer gap between two turns means that this rank was itself suspended, and doesn't count.
const MAX_GAP: Duration = Duration::from_secs(1);

/// How long the others get to answer a roll call, at most.
const ROLL_CALL: Duration = Duration::from_secs(2);

/// Whom a wait is for.
#[derive(Clone, Copy)]
pub(crate) enum Awaited<'a> {
    /// The ranks of this node that have not taken their step.
    Node(&'a Node),
    /// A rank that may in turn be waiting for others.
    Relay(usize),
    /// Ranks that only the library in use knows.
    Unknown,
}

/// The waits of one call.
pub(crate) struct Waiter<'a> {
    link: &'a Link,
    history: &'a History,
    /// The rank of each of this node's processes.
    neighbours: &'a [usize],
    shares_core: bool,
    clock: Option<Clock>,
}

struct Clock {
    last: Instant,
    waited: Duration,
    next_liveness_check: Duration,
    warned: bool,
    roll_called: bool,
}

impl<'a> Waiter<'a> {
    #[inline]
    pub fn new(
        link: &'a Link,
        history: &'a History,
        neighbours: &'a [usize],
        shares_core: bool,
    ) -> Self {
        Self { link, history, neighbours, shares_core, clock: None }
    }

    /// Polls `done` until it returns true.
    #[inline]
    pub fn until(
        &mut self,
        awaited: Awaited,
        mut done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let patience = if matches!(awaited, Awaited::Unknown) { GPU_PATIENCE } else { 1 };
        let spins = u64::from(allcomm_shm::Wait::spins(self)) * patience;
        for poll in 0u64.. {
            if done()? {
                break;
            }
            if let Some(turn) = poll.checked_sub(spins) {
                self.pause(turn, awaited)?;
            }
        }
        Ok(())
    }

    /// One turn of a wait. The others are told of an error before it is returned, since what the
    /// caller does next, such as aborting NCCL, would show them only the consequence.
    #[cold]
    fn pause(&mut self, turn: u64, awaited: Awaited) -> Result<()> {
        if turn == 0 {
            self.clock = None;
        }
        if !self.shares_core || turn % TURNS_PER_POLL == TURNS_PER_POLL - 1 {
            self.look_around(awaited).inspect_err(|error| {
                self.link.leave(Farewell::failing(
                    self.link.comm.rank(),
                    self.history.number(),
                    error,
                ));
            })?;
        }
        match self.clock.as_ref().map(|clock| clock.waited) {
            Some(waited) if waited > SLEEP_AFTER => thread::sleep((waited / 64).min(MAX_NAP)),
            _ => thread::yield_now(),
        }
        Ok(())
    }

    fn look_around(&mut self, awaited: Awaited) -> Result<()> {
        let now = Instant::now();
        let clock = self.clock.get_or_insert(Clock {
            last: now,
            waited: Duration::ZERO,
            next_liveness_check: LIVENESS_PERIOD,
            warned: false,
            roll_called: false,
        });
        clock.waited += (now - clock.last).min(MAX_GAP);
        clock.last = now;
        let mut lost = None;
        if let (Awaited::Node(node), true) = (awaited, clock.waited >= clock.next_liveness_check) {
            clock.next_liveness_check += LIVENESS_PERIOD;
            lost = node.lost().map(|local| self.neighbours[local]);
        }
        // This also keeps the program's own MPI transfers moving, which a peer may be waiting for.
        let mut mailbox = self.link.mailbox();
        mailbox.poll(&self.link.comm, true)?;
        if let Some(news) = mailbox.bad_news(self.history.number()) {
            return Err(news.clone());
        }
        drop(mailbox);
        if let Some(rank) = lost {
            registry::doom();
            return Err(Error::new(
                ErrorKind::PeerLeft,
                format!("the process of rank {rank} has died"),
            )
            .blaming([rank]));
        }
        self.keep_deadlines(awaited)
    }

    fn keep_deadlines(&mut self, awaited: Awaited) -> Result<()> {
        let (comm, clock) = (&self.link.comm, self.clock.as_mut().expect("the clock is running"));
        let limits = comm.watch().limits();
        let warning = limits
            .warn_after
            .filter(|&after| !clock.warned && limits.timeout.is_none_or(|end| after < end));
        let Some(limit) = warning.or(limits.timeout) else { return Ok(()) };
        let sees_all = matches!(awaited, Awaited::Node(node) if node.size() == comm.size());
        let asks = !sees_all && comm.size() <= EVERYONE;
        if asks && !clock.roll_called && clock.waited >= limit - ROLL_CALL.min(limit / 2) {
            clock.roll_called = true;
            return self.link.mailbox().call_roll(comm);
        }
        if clock.waited < limit {
            return Ok(());
        }
        (clock.warned, clock.roll_called) = (true, false);
        let mut absent = if asks { self.link.mailbox().silent(comm) } else { Vec::new() };
        if absent.is_empty() {
            match awaited {
                Awaited::Node(node) => {
                    absent.extend(node.absent().map(|local| self.neighbours[local]))
                }
                Awaited::Relay(rank) => absent.push(rank),
                Awaited::Unknown => {}
            }
        }
        let whom = if absent.is_empty() {
            "the other ranks".into()
        } else {
            RankList(&absent).to_string()
        };
        let whom = format!(
            "{whom}, whose last calls on this communicator were: {}",
            self.history.earlier()
        );
        if warning.is_none() {
            let message =
                format!("gave up after {limit:?} (ALLCOMM_TIMEOUT) of waiting for {whom}");
            return Err(Error::new(ErrorKind::Timeout, message).blaming(absent));
        }
        // One voice is enough: that of the first rank that is waiting.
        if !(sees_all || asks) || (0..comm.rank()).all(|rank| absent.contains(&rank)) {
            let (rank, call) = (comm.rank(), self.history.current());
            runtime::warn(&format!("{call}: rank {rank} has waited {limit:?} for {whom}"));
        }
        Ok(())
    }
}

impl allcomm_shm::Wait for Waiter<'_> {
    #[inline]
    fn spins(&self) -> u32 {
        if self.shares_core { 0 } else { SPINS }
    }

    fn idle(&mut self, turn: u64, node: &Node) -> Result<()> {
        self.pause(turn, Awaited::Node(node))
    }
}
