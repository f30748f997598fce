//! How a rank waits for others in a collective, when it warns, and when it gives up.

use std::time::Duration;

use allcomm_shm::Node;
use allcomm_types::trace::{Phase, Span};
use allcomm_types::{Error, ErrorKind, Result};

use super::clock::{Clock, SPINS};
use super::deadline::{Overdue, speaks};
use super::{Farewell, Link, progress, registry};
use crate::disagreement::RankList;
use crate::mpi::runtime;
use crate::record::History;

/// A wait for a GPU spins this many times longer, as the driver's own would: it needs no other
/// rank's CPU, and a turn through MPI and the scheduler delays noticing its end.
const GPU_PATIENCE: u64 = 32;

/// A rank that shares its core reads its mail only every so many turns, because Open MPI yields
/// too when it finds nothing to do.
const TURNS_PER_POLL: u64 = 16;

/// How often to ask the kernel whether an awaited process has died.
const LIVENESS_PERIOD: Duration = Duration::from_millis(200);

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
    clock: Clock,
    next_liveness_check: Duration,
}

impl<'a> Waiter<'a> {
    #[inline]
    pub fn new(
        link: &'a Link,
        history: &'a History,
        neighbours: &'a [usize],
        shares_core: bool,
    ) -> Self {
        Self {
            link,
            history,
            neighbours,
            shares_core,
            clock: Clock::default(),
            next_liveness_check: LIVENESS_PERIOD,
        }
    }

    /// Polls `done` until it returns true.
    #[inline]
    pub fn until(
        &mut self,
        awaited: Awaited,
        mut done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let (patience, _span) = match awaited {
            Awaited::Unknown => (GPU_PATIENCE, Span::of(Phase::Network)),
            _ => (1, Span::of(Phase::Waiting)),
        };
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
            (self.clock, self.next_liveness_check) = (Clock::default(), LIVENESS_PERIOD);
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
        self.clock.rest();
        Ok(())
    }

    fn look_around(&mut self, awaited: Awaited) -> Result<()> {
        self.clock.tick();
        let mut lost = None;
        if let (Awaited::Node(node), true) =
            (awaited, self.clock.waited >= self.next_liveness_check)
        {
            self.next_liveness_check += LIVENESS_PERIOD;
            lost = node.lost().map(|local| self.neighbours[local]);
        }
        // This also keeps the program's own MPI transfers moving, which a peer may be waiting for.
        let mut mailbox = self.link.mailbox();
        mailbox.poll(&self.link.comm, true)?;
        if let Some(news) = mailbox.bad_news(self.history.number()) {
            return Err(news.clone());
        }
        progress::drive();
        drop(mailbox);
        if let Some(rank) = lost {
            let message = format!("the process of rank {rank} has died");
            let error = Error::new(ErrorKind::PeerLeft, message).blaming([rank]);
            registry::doom(&error);
            return Err(error);
        }
        self.keep_deadlines(awaited)
    }

    fn keep_deadlines(&mut self, awaited: Awaited) -> Result<()> {
        let (comm, clock) = (&self.link.comm, &mut self.clock);
        let sees_all = matches!(awaited, Awaited::Node(node) if node.size() == comm.size());
        let link = (!sees_all).then_some(self.link);
        let Some(Overdue { limit, is_final, silent }) =
            clock.deadline.check(comm.watch().limits(), clock.waited, link)?
        else {
            return Ok(());
        };
        let knows_all = sees_all || silent.is_some();
        let mut absent = silent.unwrap_or_default();
        if absent.is_empty() {
            match awaited {
                Awaited::Node(node) => {
                    absent.extend(node.absent().map(|local| self.neighbours[local]))
                }
                Awaited::Relay(rank) => absent.push(rank),
                Awaited::Unknown => {}
            }
        }
        let last_calls =
            format!("last calls on this communicator were: {}", self.history.earlier());
        let whom = match absent[..] {
            [] if knows_all => "a transfer that every rank has entered; a GPU is still busy with \
                                earlier work, or the network has stalled"
                .into(),
            [] => format!("the other ranks, whose {last_calls}"),
            _ => format!("{}, whose {last_calls}", RankList(&absent)),
        };
        if is_final {
            let message =
                format!("gave up after {limit:?} (ALLCOMM_TIMEOUT) of waiting for {whom}");
            return Err(Error::new(ErrorKind::Timeout, message).blaming(absent));
        }
        if !knows_all || speaks(comm.rank(), &absent) {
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
