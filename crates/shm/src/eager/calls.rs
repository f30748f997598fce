//! Publishing an eager call and receiving another rank's, by the [protocol](super::protocol).
//!
//! A record holds a *chain*: a hash of all its rank's eager calls so far. Whoever reads a record
//! compares that with its own. So a difference that no receiver has met is found within a lap of the
//! ring, at the next [step](crate::steps), or when the last rank signs off.

use std::ops::Range;

use allcomm_reduce::{prefetch, prefetch_to_write};
use allcomm_types::Error;
use allcomm_types::units::CACHE_LINE;

use super::area::{
    AREA_BYTES, Areas, FIRST_SEGMENT, MAX_INLINE, OWN_PREFETCH_DISTANCE, RECORDS,
    RING_AND_WORD_BYTES, inline_payload_at,
};
use super::backlog::EagerBacklog;
use super::protocol::{SEGMENT_BYTES, SegmentUse, is_in_ring};
use super::state::{Need, RecordId};
use super::waits::Halt;
use super::waits::Room;
use crate::node::{Header, Node, Wait};

/// How many calls ahead a rank asks for the cache line of a sender's record.
const SENDER_PREFETCH_DISTANCE: u64 = 3;

/// After a payload of up to this many bytes, a rank asks for the cache lines that a like one would take next.
const MAX_PREFETCHED: usize = 2 << 10;

/// Whether the count of a call, which is the middle word of its header, is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CountRule {
    /// It is, and the chain covers it.
    Equal,
    /// Each rank has its own, and the chain leaves it out.
    MayDiffer,
}

/// What a sender has published in an eager call.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    /// The middle word of its header.
    pub count: u64,
    /// Its payload, which can be read until the receiver publishes again.
    pub payload: *const u8,
}

/// What ranks compare of a record, whether that is in a ring or in a backlog.
#[derive(Clone, Copy)]
struct Summary {
    chain: u32,
    header: Header,
}

impl Node {
    /// The most bytes in an eager call's payload.
    pub const MAX_EAGER: usize = SEGMENT_BYTES;

    /// Returns a hash of this rank's eager calls, or zero before the first.
    #[inline]
    pub fn chain(&self) -> u64 {
        self.eager.chain
    }

    /// Lets this rank run further ahead than its ring allows. All ranks pass one file, before their
    /// first eager call.
    pub fn use_backlog(&mut self, backlog: EagerBacklog) {
        self.eager.backlog = Some(Box::new(backlog));
    }

    /// Begins an eager call, and has `fill` write its payload of `len` bytes.
    #[inline(always)]
    pub fn publish(
        &mut self,
        header: &Header,
        counts: CountRule,
        len: usize,
        fill: impl FnOnce(*mut u8) -> Result<(), Error>,
        wait: &mut impl Wait,
    ) -> Result<(), Halt> {
        let rank = self.rank();
        let number = self.eager.cursor.next();
        let has_slot = self.eager.cursor.has_slot()
            || self.enter_next_half(len, header, wait)? == Room::SharedMemory;
        // This is the payload's offset in the rank's area, or `None` if the call goes in the backlog.
        let payload_at = if !has_slot {
            None
        } else if len <= MAX_INLINE {
            Some(inline_payload_at(number))
        } else {
            self.place_in_segment(len, header, wait)?
        };
        let payload = match payload_at {
            Some(offset) => self.areas().address(rank, offset),
            None => self.backlog().outbox(len),
        };
        fill(payload)?;
        self.eager.chain = extend_chain(self.eager.chain, header, counts);
        self.eager.header = *header;
        let Some(payload_at) = payload_at else { return self.publish_in_backlog(len) };

        let areas = self.areas();
        let record = areas.record(rank, number);
        // SAFETY: the slot is this rank's, and the cursor has it only once all ranks have done with
        // the record of a lap ago. So nobody reads these fields before they are published.
        unsafe {
            (*record).chain = self.own_summary().chain;
            (*record).payload_at = payload_at as u32;
            (*record).header = *header;
        }
        self.eager.cursor.publish(&areas, rank);
        prefetch_to_write(areas.record(rank, number + OWN_PREFETCH_DISTANCE).cast(), CACHE_LINE);
        Ok(())
    }

    #[cold]
    fn publish_in_backlog(&mut self, len: usize) -> Result<(), Halt> {
        let number = self.eager.cursor.next();
        let Summary { chain, header } = self.own_summary();
        self.backlog().append(number, header, chain, len)?;
        let areas = self.areas();
        let rank = self.rank();
        self.eager.cursor.publish_in_backlog(&areas, rank);
        Ok(())
    }

    /// Waits for the half of the ring that the next record belongs in, unless that record, with its
    /// payload of `len` bytes, goes in the backlog. It also compares all ranks' chains.
    #[cold]
    fn enter_next_half(
        &mut self,
        len: usize,
        header: &Header,
        wait: &mut impl Wait,
    ) -> Result<Room, Halt> {
        let half = self.eager.cursor.next_half::<Areas>();
        if let Some(earlier) = half.awaits {
            if self.await_room(earlier, len, header, wait)? == Room::Backlog {
                return Ok(Room::Backlog);
            }
            if half.may_read_awaited {
                let ours = self.summary_of(self.rank(), earlier)?;
                for rank in 0..self.size() {
                    compare(rank, self.summary_of(rank, earlier)?, ours)?;
                }
            }
            // No rank compares a record from more than half a lap before its own last.
            if let Some(backlog) = &mut self.eager.backlog {
                backlog.clear_before(earlier.saturating_sub(RECORDS / 2));
            }
        } else {
            self.reserve_in_own_area(0..RING_AND_WORD_BYTES)?;
        }
        self.eager.cursor.enter(half);
        Ok(Room::SharedMemory)
    }

    /// Finds room in a segment for a payload of `len` bytes. Returns its offset in this rank's area,
    /// or `None` if the call goes in the backlog.
    fn place_in_segment(
        &mut self,
        len: usize,
        header: &Header,
        wait: &mut impl Wait,
    ) -> Result<Option<usize>, Halt> {
        let place = self.eager.cursor.next_place(len);
        let offset = FIRST_SEGMENT + place.offset;
        match place.segment {
            SegmentUse::Continued => {}
            SegmentUse::First => self.reserve_in_own_area(offset..offset + SEGMENT_BYTES)?,
            SegmentUse::Repeated { awaits } => {
                if self.await_room(awaits, len, header, wait)? == Room::Backlog {
                    return Ok(None);
                }
            }
        }
        self.eager.cursor.occupy(place);
        if len <= MAX_PREFETCHED {
            let next = FIRST_SEGMENT + self.eager.cursor.next_place(len).offset;
            prefetch_to_write(self.areas().address(self.rank(), next), len);
        }
        Ok(Some(offset))
    }

    /// Has the system give pages to a `range` of this rank's area, before its first use.
    fn reserve_in_own_area(&self, range: Range<usize>) -> Result<(), Error> {
        let area = self.eager.first_area + self.rank() * AREA_BYTES;
        self.segment().reserve(area + range.start..area + range.end)
    }

    /// Returns the summary of this rank's latest record.
    #[inline]
    fn own_summary(&self) -> Summary {
        Summary { chain: (self.eager.chain >> 32) as u32, header: self.eager.header }
    }

    /// Returns the summary of a record that `rank` has published, and may not yet overwrite.
    fn summary_of(&mut self, rank: usize, number: u64) -> Result<Summary, Error> {
        let areas = self.areas();
        if is_in_ring(&areas, rank, number) {
            // SAFETY: the record is published, and stays as it is until this rank publishes again.
            let record = unsafe { &*areas.record(rank, number) };
            return Ok(Summary { chain: record.chain, header: record.header });
        }
        let entry = self.backlog().entry(rank, number)?;
        Ok(Summary { chain: entry.chain, header: entry.header })
    }

    /// Waits for `rank`'s record of the call that this rank has just published.
    #[inline(always)]
    pub fn receive_from(&mut self, rank: usize, wait: &mut impl Wait) -> Result<Received, Halt> {
        let areas = self.areas();
        let number = self.eager.cursor.published();
        if is_in_ring(&areas, rank, number) {
            // Only a sender that is ahead is prefetched from. This would slow one that has yet to write the line.
            prefetch(areas.record(rank, number + SENDER_PREFETCH_DISTANCE).cast());
        } else {
            let header = self.eager.header;
            self.await_record(RecordId { rank, number }, Need::Data, &header, wait)?;
            if !is_in_ring(&areas, rank, number) {
                return self.receive_from_backlog(rank);
            }
        }
        // SAFETY: the record is published, and stays as it is until this rank publishes again.
        let record = unsafe { &*areas.record(rank, number) };
        let theirs = Summary { chain: record.chain, header: record.header };
        compare(rank, theirs, self.own_summary())?;
        let [_, count, _] = theirs.header;
        Ok(Received { count, payload: areas.address(rank, record.payload_at as usize) })
    }

    #[cold]
    fn receive_from_backlog(&mut self, rank: usize) -> Result<Received, Halt> {
        let number = self.eager.cursor.published();
        let entry = self.backlog().entry(rank, number)?;
        compare(rank, Summary { chain: entry.chain, header: entry.header }, self.own_summary())?;
        self.backlog().fetch(rank, &entry)?;
        let [_, count, _] = entry.header;
        Ok(Received { count, payload: self.backlog().payload_of(rank) })
    }

    /// Returns `rank`'s payload again, once it has been [received](Self::receive_from).
    #[inline]
    pub fn payload_of(&self, rank: usize) -> *const u8 {
        let areas = self.areas();
        let number = self.eager.cursor.published();
        if !is_in_ring(&areas, rank, number) {
            return self.eager.backlog.as_ref().expect("it has been received").payload_of(rank);
        }
        // SAFETY: the record is published, and stays as it is until this rank publishes again.
        let offset = unsafe { (*areas.record(rank, number)).payload_at };
        areas.address(rank, offset as usize)
    }

    /// Starts fetching `rank`'s record, so that the cache misses for several senders overlap.
    #[inline]
    pub fn expect_from(&self, rank: usize) {
        prefetch(self.areas().record(rank, self.eager.cursor.published()).cast());
    }
}

/// Returns the hash of the calls in `chain` and of one more, which has that `header`.
#[inline(always)]
fn extend_chain(chain: u64, header: &Header, counts: CountRule) -> u64 {
    /// This is 2^64 divided by the golden ratio, which spreads each bit over the higher ones.
    const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
    /// This brings the high bits, which are the best mixed, back down.
    const ROTATION: u32 = 29;

    let [first, count, last] = *header;
    let common_count = if counts == CountRule::Equal { count } else { 0 };
    let mut chain = chain | 1;
    for word in [first, common_count, last] {
        chain = (chain.rotate_left(ROTATION) ^ word).wrapping_mul(MULTIPLIER);
    }
    chain
}

/// Compares `rank`'s record with this rank's of the same number. Their counts may differ.
#[inline(always)]
fn compare(rank: usize, theirs: Summary, ours: Summary) -> Result<(), Halt> {
    let [their_first, _, their_last] = theirs.header;
    let [our_first, _, our_last] = ours.header;
    if theirs.chain == ours.chain && their_first == our_first && their_last == our_last {
        Ok(())
    } else {
        Err(Halt::Differed { rank, theirs: theirs.header, ours: ours.header })
    }
}
