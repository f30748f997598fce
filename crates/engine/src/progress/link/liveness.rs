//! Looking for the ranks that have died without a close notice, and asking the others whether they are waiting too.

use allcomm_types::{Result, lock};

use super::Link;
use crate::progress::leaving::peers::{ProbeScope, Waiting};

/// The watchdog's ticks between two [inquiries](Link::inquire) of a rank that is waiting, and of one that only tests
/// between other work. An inquiry takes about 10 us for each process of the node.
const WAITER_PERIOD: u32 = 2;
const TESTER_PERIOD: u32 = 20;

impl Link {
    /// Now and then looks for the ends of ranks that no notice would tell this one of. The next poll acts on them.
    ///
    /// It is for a rank that is `waiting` or testing for the `peer`, or with `None` for anybody.
    #[inline]
    pub fn inquire(&mut self, peer: Option<usize>, waiting: Waiting) -> Result<()> {
        let now = self.alarm.ticks();
        if waiting == Waiting::ForMessage {
            self.last_long_wait = Some(now);
        }
        let period = if waiting == Waiting::Not { TESTER_PERIOD } else { WAITER_PERIOD };
        if now.wrapping_sub(self.last_inquiry) < period || self.has_left() {
            return Ok(());
        }
        self.last_inquiry = now;
        self.find_dead_on_node();
        if peer.is_none() {
            self.contact_possible_senders()?;
        }
        Ok(())
    }

    /// How to answer a liveness probe. A wait for a message counts only once it is long, and then whichever thread reads
    /// the probe.
    #[inline]
    pub(super) fn or_recent_wait(&self, waiting: Waiting) -> Waiting {
        let is_recent = |tick| self.alarm.ticks().wrapping_sub(tick) <= 1;
        if waiting == Waiting::InCollective {
            Waiting::InCollective
        } else if self.last_long_wait.is_some_and(is_recent) {
            Waiting::ForMessage
        } else {
            Waiting::Not
        }
    }

    /// Notes the deaths that the transport has seen since the last look.
    pub(super) fn note_lost_ranks(&mut self) {
        let comm = &self.messages.outbox.comm;
        if comm.capabilities.reports_deaths {
            let lost = comm.transport.lost_ranks(self.known_losses);
            self.known_losses += lost.len();
            self.dead_ranks.extend(lost.into_iter().filter_map(|in_job| comm.rank_of(in_job)));
        }
    }

    /// Asks the operating system about the node's processes, unless the transport reports deaths itself.
    #[cold]
    fn find_dead_on_node(&mut self) {
        if !self.comm().capabilities.reports_deaths {
            let is_silent = |rank: usize| !self.peers.notices.contains_key(&rank);
            self.dead_ranks.extend(self.inbox.dead_ranks(is_silent));
        }
    }

    /// In a large communicator, has the ranks whose ends would end a wait for anybody send their notices here.
    #[cold]
    fn contact_possible_senders(&mut self) -> Result<()> {
        let comm = self.comm().clone();
        if let Some(process) = comm.shared_process() {
            // Threads that return an error have left in order by then, and so have told only their audiences.
            let failures = lock(&process.failures).clone();
            for failure in failures {
                self.contact(comm.rank_of(failure.rank))?;
            }
        }
        if self.peers.has_only_strangers_left() {
            for rank in 0..comm.size() {
                self.contact(Some(rank))?;
            }
        }
        Ok(())
    }

    /// Forgets the answers to earlier liveness probes.
    pub fn begin_probe(&mut self) {
        self.peers.begin_probe();
    }

    /// Asks the [`silent`](Self::silent) ranks within `reach` whether they are `waiting` too.
    pub fn probe(&mut self, reach: ProbeScope, waiting: Waiting) -> Result<()> {
        self.peers.probe(&mut self.messages, &self.attachment, reach, waiting)
    }

    /// The ranks within `reach` that have neither answered the latest probe nor left.
    pub fn silent(&self, reach: ProbeScope) -> Vec<usize> {
        self.peers.silent(self.comm(), &self.attachment, reach)
    }
}
