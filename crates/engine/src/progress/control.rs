//! A communicator's control state: it reads the packets, and knows who has left and who is waiting.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use allcomm_types::{Error, ErrorKind, Result, lock};

use super::alarm::Alarm;
use super::notice::Notice;
use super::peers::{Peers, Waiting};
use crate::p2p::messages::{Messages, Started};
use crate::p2p::wire::End;
use crate::transport::channel::Inbox;
use crate::transport::comm::Comm;
use crate::transport::packet::Packet;

/// The most packets read in one poll, so that a flood can't keep a rank from its own call.
const BATCH: usize = 1024;

/// The watchdog's ticks between two [inquiries](Control::inquire) of a rank that is waiting, and of one that only tests
/// between other work. One takes about 10 us for each process of the node.
const WAITER_PERIOD: u32 = 2;
const TESTER_PERIOD: u32 = 20;

/// What may still be on its way when all ranks have left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Remains {
    Nothing,
    /// The transfers of calls that were cut short. Every rank knows that there may be some.
    Strays,
    /// Some ranks can't tell, because one has died, or left a halo's exchange unanswered.
    Unknown,
}

#[derive(Debug)]
pub(crate) struct Control {
    pub inbox: Inbox,
    pub messages: Messages,
    /// Whether the job has it on its list of links to poll.
    pub(super) is_registered: bool,
    /// Whether the ranks' waits go in the statistics at the end.
    pub reports_waits: bool,
    peers: Peers,
    gave_up: Arc<OnceLock<Error>>,
    /// The communicator may have been freed, and MPI finalized.
    is_shut: bool,
    /// The messages that were waiting for a receive when this rank left.
    left_behind: Option<String>,
    /// How many of the job's lost processes have been looked at.
    lost: usize,
    /// The ranks whose processes have ended, while their last packets may be unread.
    ended: Vec<usize>,
    alarm: Arc<Alarm>,
    /// The ticks at the last whole poll, at the last inquiry, and in the last long wait for a message.
    polled_at: u32,
    inquired_at: u32,
    waited_at: Option<u32>,
    /// How many polls have read all that had arrived.
    whole_polls: u64,
}

impl Control {
    pub(super) fn new(
        inbox: Inbox,
        messages: Messages,
        gave_up: Arc<OnceLock<Error>>,
        alarm: Arc<Alarm>,
    ) -> Self {
        Self {
            peers: Peers::new(&messages.outbox.comm),
            inbox,
            messages,
            is_registered: false,
            reports_waits: false,
            gave_up,
            is_shut: false,
            left_behind: None,
            lost: 0,
            ended: Vec::new(),
            polled_at: alarm.ticks(),
            inquired_at: alarm.ticks(),
            waited_at: None,
            whole_polls: 0,
            alarm,
        }
    }

    fn comm(&self) -> &Comm {
        &self.messages.outbox.comm
    }

    /// Comes before a send to `peer`, or a wait for a message from it.
    #[inline]
    pub fn contact(&mut self, peer: Option<usize>) -> Result<()> {
        peer.map_or(Ok(()), |peer| self.peers.contact(&mut self.messages, peer))
    }

    /// Polls if that was last done before the watchdog's last tick. A short send waits for nothing, so without this a
    /// rank that only sends would never hear that its receiver has left.
    #[inline]
    pub fn catch_up(&mut self) -> Result<()> {
        if self.polled_at == self.alarm.ticks() { Ok(()) } else { self.poll(false).map(drop) }
    }

    /// Now and then looks for ends that no notice would tell this rank of, for one that is `waiting` or testing for
    /// the `peer`, or for anybody. The next poll acts on them.
    #[inline]
    pub fn inquire(&mut self, peer: Option<usize>, waiting: Waiting) -> Result<()> {
        let now = self.alarm.ticks();
        if waiting == Waiting::ForMessage {
            self.waited_at = Some(now);
        }
        let period = if waiting == Waiting::Not { TESTER_PERIOD } else { WAITER_PERIOD };
        if now.wrapping_sub(self.inquired_at) < period || self.has_left() {
            return Ok(());
        }
        self.inquired_at = now;
        self.find_dead();
        if peer.is_none() { self.contact_possible_senders() } else { Ok(()) }
    }

    #[cold]
    fn find_dead(&mut self) {
        // A socket that closes tells of a death by itself.
        if self.comm().switch().is_none() {
            let is_silent = |rank: usize| !self.peers.notices.contains_key(&rank);
            self.ended.extend(self.inbox.dead_ranks(is_silent));
        }
    }

    /// In a large communicator, has the ranks whose ends would end a wait for anybody send their notices here.
    #[cold]
    fn contact_possible_senders(&mut self) -> Result<()> {
        let comm = self.messages.outbox.comm.clone();
        // Threads that return an error have left in order by then, and so have told only their audiences.
        let failed = comm.fabric().map(|fabric| lock(&fabric.failures).clone());
        for (failed, _) in failed.unwrap_or_default() {
            self.contact(comm.world_ranks.iter().position(|&rank| rank == failed))?;
        }
        if self.peers.has_only_strangers_left() {
            (0..comm.size()).try_for_each(|rank| self.contact(Some(rank)))?;
        }
        Ok(())
    }

    #[inline]
    fn waiting(&self, in_collective: bool) -> Waiting {
        if in_collective {
            return Waiting::InCollective;
        }
        match self.waited_at {
            Some(tick) if self.alarm.ticks().wrapping_sub(tick) <= 1 => Waiting::ForMessage,
            _ => Waiting::Not,
        }
    }

    /// What starts a send or a receive, unless this rank has left.
    #[inline]
    pub fn open(&mut self) -> Result<&mut Messages> {
        match &self.peers.own {
            None => Ok(&mut self.messages),
            Some(own) if own.orderly => Err(self.comm().ended()),
            Some(own) => Err(self
                .gave_up
                .get()
                .unwrap_or(&own.cause)
                .clone()
                .during("the communicator no longer works")),
        }
    }

    /// Has MPI ready for a packet, if that is how one from `peer` comes.
    #[inline]
    pub fn expect_from(&mut self, peer: Option<usize>) -> Result<()> {
        let is_far = peer.is_some_and(|peer| !self.messages.outbox.is_near(peer));
        if is_far && !self.has_left() { self.inbox.post().map(drop) } else { Ok(()) }
    }

    /// Starts a receive. If it is alone, up to `spins` polls of the rings come first: a
    /// short message that arrives meanwhile is never posted or matched, which shortens the way to its answer.
    ///
    /// # Safety
    /// As for [`Messages::receive`].
    #[inline]
    pub unsafe fn receive(&mut self, end: &End, blocks: bool, spins: u32) -> Result<Started> {
        for _ in 0..if self.open()?.is_alone(end) { spins } else { 0 } {
            // SAFETY: the caller's promise.
            let take = |packet: Packet| match unsafe { self.messages.receive_from(packet, end) } {
                None => self.peers.take(&mut self.messages, packet, Waiting::Not).map(|()| None),
                outcome => Ok(outcome),
            };
            match self.inbox.read_ring(take).transpose().inspect_err(|error| self.give_up(error))? {
                Some(Some(outcome)) => return outcome.map(|len| Started::Over(Ok(len))),
                Some(None) => break,
                None => std::hint::spin_loop(),
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.messages.receive(end, blocks) }
    }

    /// Reads what has arrived, and moves what is under way. Returns whether anything happened.
    pub fn poll(&mut self, in_collective: bool) -> Result<bool> {
        if self.is_shut {
            return Ok(false);
        }
        let activity = self.messages.activity;
        self.polled_at = self.alarm.ticks();
        let lost = self.comm().lost_from(self.lost);
        self.lost += lost.len();
        self.ended.extend(lost.into_iter().flatten());
        let mut read = 0;
        while read < BATCH && self.read(true, in_collective)? {
            read += 1;
        }
        // All that the ended processes have sent has now been read.
        if read < BATCH {
            self.whole_polls += 1;
            for rank in self.ended.drain(..) {
                self.peers.note_lost(&mut self.messages, rank);
            }
        }
        let has_written = self.peers.call_roll(&mut self.messages)?;
        self.advance()?;
        Ok(read > 0 || has_written || self.messages.activity != activity)
    }

    /// How many polls have read all that had arrived, and that their thread was allowed to read.
    pub fn whole_polls(&self) -> u64 {
        self.whole_polls
    }

    /// Whether every rank has left, so that nothing more is read.
    pub fn is_shut(&self) -> bool {
        self.is_shut
    }

    /// One step of a wait for a message, in which the time to look for a second packet would add to the
    /// latency. So would asking MPI, unless the peer `is_far`. Returns whether it read one.
    #[inline]
    pub fn poll_once(&mut self, is_far: bool, in_collective: bool) -> Result<bool> {
        if self.is_shut {
            return Ok(false);
        }
        let has_read = self.read(is_far, in_collective)?;
        self.advance().map(|()| has_read)
    }

    #[inline]
    fn advance(&mut self) -> Result<()> {
        self.messages.advance()?;
        match self.messages.halos.unheard.take() {
            Some(error) if self.has_left() => self.messages.losses.add_dropped(&error),
            Some(error) => self.give_up(&error),
            None => {}
        }
        Ok(())
    }

    #[inline]
    fn read(&mut self, asks_comm: bool, in_collective: bool) -> Result<bool> {
        let waiting = self.waiting(in_collective);
        let mut take = |packet: Packet| self.peers.take(&mut self.messages, packet, waiting);
        let mut taken = self.inbox.read_ring(&mut take);
        if taken.is_none() && asks_comm {
            taken = self.inbox.read_comm(take)?;
        }
        taken.transpose().map(|taken| taken.is_some()).inspect_err(|error| self.give_up(error))
    }

    /// Ends the communicator, outside a collective.
    #[cold]
    pub fn give_up(&mut self, error: &Error) {
        self.gave_up.get_or_init(|| error.clone());
        self.leave(Notice::failing(self.comm().rank, self.comm().heartbeat.unfinished(), error));
    }

    /// Tells the others, unless it has before, that this rank makes no more calls. Never waits.
    pub fn leave(&mut self, notice: Notice) {
        if self.peers.own.is_some() {
            return;
        }
        self.left_behind = self.messages.unreceived(None);
        self.messages.leave(self.gave_up.get().unwrap_or(&notice.cause), notice.orderly);
        self.peers.leave(&mut self.messages, notice);
    }

    /// The messages that are waiting for a receive, or were when this rank left, in words.
    pub fn unreceived(&self) -> Option<String> {
        self.left_behind.clone().or_else(|| self.messages.unreceived(None))
    }

    /// How long each rank that has left in order had waited.
    pub fn waits(&self) -> Vec<(usize, Duration)> {
        let own = self.peers.own.iter().map(|own| (self.comm().rank, own));
        let all = own.chain(self.peers.notices.iter().map(|(&rank, notice)| (rank, notice)));
        all.filter(|(_, notice)| notice.orderly)
            .map(|(rank, notice)| (rank, notice.waited))
            .collect()
    }

    #[inline]
    pub fn needs_polling(&self) -> bool {
        !self.is_shut && (self.has_left() || !self.messages.is_idle())
    }

    #[inline]
    pub fn has_left(&self) -> bool {
        self.peers.own.is_some()
    }

    pub fn has_heard_from(&self, rank: usize) -> bool {
        self.peers.notices.contains_key(&rank)
    }

    pub fn has_lost(&self, rank: usize) -> bool {
        self.peers.notices.get(&rank).is_some_and(Notice::is_of_lost)
    }

    /// The error for a rank that is known to have died.
    pub fn death(&self) -> Option<&Error> {
        self.peers.notices.values().find(|notice| notice.is_of_lost()).map(|notice| &notice.cause)
    }

    /// The cause from a rank that takes no part in call `number`. A failure explains more than the
    /// departures that follow from it, so it comes first.
    pub fn cause_missing(&self, number: u64) -> Option<&Error> {
        let missing = self.peers.notices.values().filter(|notice| notice.misses <= number);
        let first = missing.min_by_key(|notice| {
            (notice.misses, notice.orderly, notice.cause.kind() == ErrorKind::PeerLeft)
        });
        self.gave_up.get().or(first.map(|notice| &notice.cause))
    }

    /// The cause from a rank that has failed, this one included, as against one that has only left.
    pub fn failure(&self) -> Option<&Error> {
        let mut notices = self.peers.own.iter().chain(self.peers.notices.values());
        let has_failed = |it: &&Notice| !it.orderly || it.cause.kind() != ErrorKind::PeerLeft;
        notices.find(has_failed).map(|notice| &notice.cause)
    }

    /// The error of a rank that is known to have given up waiting.
    pub fn timeout(&self) -> Option<&Error> {
        let mut causes =
            self.peers.own.iter().chain(self.peers.notices.values()).map(|notice| &notice.cause);
        causes.find(|cause| cause.kind() == ErrorKind::Timeout)
    }

    /// Asks its audience, or `everyone`, whether they are `waiting` too. Unless it `is_first`, only those that have yet to answer.
    pub fn probe_liveness(
        &mut self,
        is_first: bool,
        everyone: bool,
        waiting: Waiting,
    ) -> Result<()> {
        if is_first {
            self.peers.begin_probe();
        }
        self.peers.probe(&mut self.messages, everyone, waiting)
    }

    /// The ranks that have not answered.
    pub fn silent(&self, everyone: bool) -> Vec<usize> {
        self.peers.silent(&self.messages, everyone)
    }

    /// Shuts the channel if every rank has left, and then returns what may still be in flight. MPI reuses a freed
    /// communicator's context, and would hand a stray message to its successor.
    pub(super) fn shut_if_deserted(&mut self) -> Option<Remains> {
        if !self.messages.is_idle() || !self.peers.have_all_left() {
            return None;
        }
        self.inbox.shut();
        self.messages.outbox.shut();
        self.is_shut = true;
        let are_halos_level = self.messages.halos.shut();
        Some(match self.peers.is_tidy() {
            _ if self.death().is_some() => Remains::Unknown,
            true if are_halos_level => Remains::Nothing,
            true => Remains::Unknown,
            false => Remains::Strays,
        })
    }
}
