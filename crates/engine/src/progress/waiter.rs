//! How a rank waits for others in a collective, when it warns, and when it gives up.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allcomm_shm::Node;
use allcomm_types::trace::{Phase, Timer};
use allcomm_types::{Error, ErrorKind, Result};

use super::clock::{Clock, SPINS, serves_mpi_program};
use super::deadline::{Deadline, Overdue, speaks};
use super::member::Member;
use super::notice::Notice;
use crate::model::call::Collective;
use crate::model::history::History;
use crate::model::mismatch::RankList;
use crate::sys::output::warn;
use crate::transport::comm::InFlight;

/// A wait for a GPU spins this many times longer, as the driver's own would: it needs no other
/// rank's CPU, and a turn through MPI and the scheduler delays noticing its end.
const GPU_PATIENCE: u64 = 32;

/// A rank that shares its core reads its packets only every so many turns, because Open MPI yields
/// too when it finds nothing to do.
const TURNS_PER_POLL: u64 = 16;

/// How often to ask the kernel whether an awaited process has died.
const LIVENESS_PERIOD: Duration = Duration::from_millis(200);

/// Why an MPI program may hang with us, and not without.
pub(crate) const SENDS_AFTERWARDS: &str = "if an absent rank is waiting for a message that this one sends after the call, the \
    program is wrong by the MPI standard, which lets any collective wait for all ranks; send first, or use the non-blocking collective";

/// Whom a wait is for.
#[derive(Clone, Copy)]
pub(crate) enum Awaited<'a> {
    /// The ranks of this node that have not taken their step.
    Node(&'a Node),
    /// A rank that may in turn be waiting for others.
    Relay(usize),
    /// Ranks that only the library in use knows.
    Unknown,
    /// Work in a stream, whose watch keeps the deadline. The ranks that it waits for need not be in any call.
    Stream,
}

/// The waits of one call.
pub(crate) struct Waiter<'a> {
    member: &'a Member,
    history: &'a History,
    shares_core: bool,
    /// The most polls before a wait starts to yield.
    most_spins: u64,
    clock: Clock,
    /// How much of the wait the program has spent under a deadline of its own.
    excused: Duration,
    next_liveness_check: Duration,
    has_seen_loss: bool,
}

impl<'a> Waiter<'a> {
    #[inline]
    pub fn new(member: &'a Member, history: &'a History) -> Self {
        let shares_core = member.shares_core();
        let clock = Clock::default();
        Self {
            member,
            history,
            shares_core,
            most_spins: u64::MAX,
            clock,
            excused: Duration::ZERO,
            next_liveness_check: LIVENESS_PERIOD,
            has_seen_loss: false,
        }
    }

    /// For waits on a thread that may need this rank's CPU.
    #[inline]
    pub fn spinning_at_most(self, polls: u64) -> Self {
        Self { most_spins: polls, ..self }
    }

    #[inline]
    pub fn member(&self) -> &'a Member {
        self.member
    }

    /// Waits for the transfers of `flight`, whose peers these are.
    #[inline]
    pub fn finish<T: Send + 'static>(
        &mut self,
        flight: &mut InFlight<T>,
        peers: [usize; 2],
    ) -> Result<()> {
        for (index, peer) in peers.into_iter().enumerate() {
            self.until(Awaited::Relay(peer), || {
                Ok(flight.first_unfinished()?.is_none_or(|first| first > index))
            })?;
        }
        Ok(())
    }

    /// The same where all are with one `peer`.
    #[inline]
    pub fn finish_with<T: Send + 'static>(
        &mut self,
        flight: &mut InFlight<T>,
        peer: usize,
    ) -> Result<()> {
        self.until(Awaited::Relay(peer), || Ok(flight.first_unfinished()?.is_none()))
    }

    /// Whether `rank` is heard to leave `within` that time.
    #[cold]
    pub fn hears_from(&self, rank: usize, within: Duration) -> bool {
        let link = &self.member.link;
        let mut clock = Clock::default();
        while clock.waited < within
            && link.control().poll(false).is_ok()
            && !link.control().has_heard_from(rank)
        {
            clock.rest();
            clock.tick();
        }
        link.control().has_heard_from(rank)
    }

    /// Polls `done` until it returns true.
    #[inline]
    pub fn until(
        &mut self,
        awaited: Awaited,
        mut done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let (patience, _timer) = match awaited {
            Awaited::Unknown | Awaited::Stream => (GPU_PATIENCE, Timer::of(Phase::Network)),
            _ => (1, Timer::of(Phase::Waiting)),
        };
        let spins = (u64::from(allcomm_shm::Wait::spins(self)) * patience).min(self.most_spins);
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
            self.clock = Clock::default();
            self.next_liveness_check = LIVENESS_PERIOD;
            self.excused = Duration::ZERO;
            self.has_seen_loss = false;
        }
        if !self.shares_core
            || turn % TURNS_PER_POLL == TURNS_PER_POLL - 1
            || self.clock.is_napping()
        {
            self.look_around(awaited).inspect_err(|error| self.member.fail(error))?;
        }
        self.clock.rest();
        Ok(())
    }

    fn look_around(&mut self, awaited: Awaited) -> Result<()> {
        let Member { job, link, topology, .. } = self.member;
        self.clock.tick();
        let mut lost = None;
        if let (Awaited::Node(node), true) =
            (awaited, self.clock.waited >= self.next_liveness_check)
        {
            self.next_liveness_check += LIVENESS_PERIOD;
            lost = node.lost().map(|local| topology.node_ranks()[local]);
        }
        // This also keeps the program's own MPI transfers moving, which a peer may be waiting for.
        let mut control = link.control();
        // A rank that waits for its own stream may be the one that others wait for, so it answers no liveness probe.
        let moved = control.poll(!matches!(awaited, Awaited::Stream))?;
        if let Some(cause) = control.cause_missing(self.history.number()) {
            return Err(cause.clone());
        }
        if job.progress() | moved {
            self.clock.stir();
        }
        // What it sent before its end has had one more look since.
        if let Awaited::Relay(rank) = awaited
            && control.has_lost(rank)
            && std::mem::replace(&mut self.has_seen_loss, true)
        {
            lost = Some(rank);
        }
        drop(control);
        self.clock.check_signals()?;
        if let Some(rank) = lost {
            let error = Notice::of_lost(rank).cause;
            job.fail(&error);
            return Err(error);
        }
        if matches!(awaited, Awaited::Stream) { Ok(()) } else { self.keep_deadlines(awaited) }
    }

    fn keep_deadlines(&mut self, awaited: Awaited) -> Result<()> {
        let comm = self.member.comm();
        let clock = &mut self.clock;
        if self.member.patience.load(Relaxed) > 0 {
            self.excused = clock.waited;
            clock.deadline = Deadline::default();
        }
        let sees_all = matches!(awaited, Awaited::Node(node) if node.size() == comm.size());
        let link = (!sees_all).then_some(&*self.member.link);
        let Some(Overdue { limit, is_final, silent }) = clock.deadline.check(
            comm.heartbeat.call_limits(),
            clock.waited - self.excused,
            link,
        )?
        else {
            return Ok(());
        };
        let knows_all = sees_all || silent.is_some();
        let mut absent = silent.clone().unwrap_or_default();
        if absent.is_empty() {
            match awaited {
                Awaited::Node(node) => absent
                    .extend(node.absent().map(|local| self.member.topology.node_ranks()[local])),
                Awaited::Relay(rank) => absent.push(rank),
                Awaited::Unknown | Awaited::Stream => {}
            }
        }
        let mut whom = match absent[..] {
            [] if knows_all => "a transfer that every rank has entered; a GPU is still busy with \
                                earlier work, or the network has stalled"
                .into(),
            [] => format!("the other ranks, {}", self.own_calls()),
            _ => format!("{}, {}", RankList(&absent), self.own_calls()),
        };
        let control = self.member.link.control();
        if let Some(&sender) = absent.iter().find(|&&rank| control.messages.is_blocking(rank)) {
            let messages = control.messages.unreceived(Some(sender)).unwrap_or_default();
            whom +=
                &format!("; rank {sender} is waiting for rank {} to receive {messages}", comm.rank);
        }
        if self.mpi_might_not_wait(awaited) {
            whom += &format!("; {SENDS_AFTERWARDS}");
        }
        if is_final {
            let message =
                format!("gave up after {limit:?} (ALLCOMM_TIMEOUT) of waiting for {whom}");
            return Err(Error::new(ErrorKind::Timeout, message).blaming(absent));
        }
        if !knows_all || speaks(comm, silent.as_ref().unwrap_or(&absent)) {
            let rank = comm.rank;
            let call = self.history.current();
            let legend = self.member.legend(&absent);
            warn(&format!("{call}: rank {rank} has waited {limit:?} for {whom}{legend}"));
        }
        Ok(())
    }

    /// Whether the program's own MPI might have let this rank go on without the others.
    fn mpi_might_not_wait(&self, awaited: Awaited) -> bool {
        use Collective::*;
        let needs_all = matches!(
            self.history.collective(),
            Init | Barrier | AllReduce | AllGather | AllToAll | ReduceScatter
        );
        let needs_data = matches!(awaited, Awaited::Node(node) if node.awaits_data());
        serves_mpi_program() && !needs_all && !needs_data
    }

    /// This rank's earlier calls. Those of an absent rank are not known, and may be fewer or others.
    fn own_calls(&self) -> String {
        let rank = self.member.comm().rank;
        format!("after rank {rank}'s own calls on this communicator: {}", self.history.earlier())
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
