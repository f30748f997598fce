//! Waiting for other ranks' records: for the data in them, or for the room that they free.

use std::time::{Duration, Instant};

use allcomm_types::Error;
use allcomm_types::trace::{Phase, Timer};

use super::area::Areas;
use super::backlog::EagerBacklog;
use super::protocol::{has_published, last_published};
use super::state::{EagerWait, Need, RecordId};
use crate::node::{Header, Node, Wait};

/// A rank has stalled if it publishes nothing between two looks this far apart. One that is only
/// slow holds the others back, which keeps their calls in the ring.
const STALL: Duration = Duration::from_millis(5);

/// Why an eager call ends the node's use.
#[derive(Debug)]
pub enum Halt {
    /// The wait has failed, or there is no memory.
    Failed(Error),
    /// Another rank's calls are not this one's. If the two headers match, an earlier call didn't.
    Differed {
        /// The other rank.
        rank: usize,
        /// The header of one of its calls.
        theirs: Header,
        /// The header of this rank's call in the same place.
        ours: Header,
    },
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Where a wait for room lets a rank put its next call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Room {
    SharedMemory,
    Backlog,
}

impl Node {
    #[inline]
    pub(super) fn areas(&self) -> Areas {
        let start = self.segment().as_ptr().wrapping_add(self.eager.first_area);
        // SAFETY: the node's segment has an area for each rank from that page on, which only this
        // module uses. The node's own methods use the result, so the segment stays mapped.
        unsafe { Areas::new(start, self.size()) }
    }

    pub(super) fn backlog(&mut self) -> &mut EagerBacklog {
        self.eager.backlog.as_mut().expect("all ranks have one if any has used it")
    }

    #[inline]
    fn is_published(&self, record: RecordId) -> bool {
        has_published(&self.areas(), record.rank, record.number)
    }

    /// Whether this rank is waiting in an eager call, and not in a step.
    pub(crate) fn is_in_eager_wait(&self) -> bool {
        self.eager.awaited.is_some()
    }

    /// Whether this rank is waiting in an eager call for a record that `rank` has yet to publish.
    pub(crate) fn awaits_record_of(&self, rank: usize) -> bool {
        let Some(EagerWait { record, .. }) = self.eager.awaited else { return false };
        record.rank == rank && !self.is_published(record)
    }

    /// Whether this rank is waiting for a sender's data in an eager call.
    pub fn awaits_data(&self) -> bool {
        matches!(self.eager.awaited, Some(EagerWait { need: Need::Data, .. }))
    }

    /// Waits for all ranks to have published record `number`, which makes room for the next call.
    /// That has this `header`, and a payload of `len` bytes. If a rank has stalled, the call goes
    /// in the backlog instead, as long as there is room there.
    pub(super) fn await_room(
        &mut self,
        number: u64,
        len: usize,
        header: &Header,
        wait: &mut impl Wait,
    ) -> Result<Room, Halt> {
        for rank in 0..self.size() {
            let record = RecordId { rank, number };
            if self.is_published(record) {
                continue;
            }
            let is_still_stalled = self.eager.overdue.is_some_and(|due| !self.is_published(due));
            if is_still_stalled && self.backlog_takes(len) {
                return Ok(Room::Backlog);
            }
            self.await_record(record, Need::Room { len }, header, wait)?;
            if !self.is_published(record) {
                return Ok(Room::Backlog);
            }
        }
        Ok(Room::SharedMemory)
    }

    /// Whether the backlog has room for the next call, with its payload of `len` bytes.
    fn backlog_takes(&mut self, len: usize) -> bool {
        let next = self.eager.cursor.next();
        let Some(backlog) = &self.eager.backlog else { return false };
        if !backlog.has_room(next, len) {
            let slowest = (0..self.size()).map(|rank| last_published(&self.areas(), rank)).min();
            self.backlog().reclaim(slowest.expect("a node has ranks"));
        }
        self.backlog().has_room(next, len)
    }

    /// Waits, in a call with that `header`, until `record` is published. A wait for room also ends if
    /// the record's rank has stalled, and the backlog takes the call.
    pub(super) fn await_record(
        &mut self,
        record: RecordId,
        need: Need,
        header: &Header,
        wait: &mut impl Wait,
    ) -> Result<(), Halt> {
        let _timer = Timer::of(Phase::Waiting);
        let rank = record.rank;
        let mut spins = wait.spins();
        let mut turn = 0;
        let mut looked_at = None;
        let mut last_seen = None;
        self.eager.awaited = Some(EagerWait { record, need });
        while !self.is_published(record) {
            if spins > 0 {
                spins -= 1;
                std::hint::spin_loop();
                continue;
            }
            // A rank that has gone into a step without publishing the record would wait there for ever.
            if let Some(theirs) = self.next_header(rank)
                && !self.is_published(record)
            {
                return Err(Halt::Differed { rank, theirs, ours: *header });
            }
            if let Need::Room { len } = need
                && looked_at.get_or_insert_with(Instant::now).elapsed() >= STALL
            {
                let last = last_published(&self.areas(), rank);
                if last_seen == Some(last) && self.backlog_takes(len) {
                    self.eager.overdue = Some(RecordId { rank, number: last + 1 });
                    break;
                }
                last_seen = Some(last);
                looked_at = None;
            }
            wait.idle(turn, self)?;
            turn += 1;
        }
        self.eager.awaited = None;
        Ok(())
    }
}
