//! The ring of an MPI program's non-blocking calls.
//!
//! MPI lets a rank start such a call and then wait in any other, where we can't run. So the start must be the rank's whole
//! part. It publishes a record with its input, in a ring that is laid out like that of the [eager calls](super::protocol). A
//! rank *finishes* a call by reading all ranks' records, which it does in the order of the calls, and whenever it likes.
//!
//! Each rank has a word with the number of the last call that it has finished (release). A writer may use a slot again once
//! all those words have passed the slot's last call (acquire). A start can't wait for that, so if the ring is full the record
//! goes in the backlog at once.

use std::sync::atomic::Ordering::{Acquire, Release};

use allcomm_reduce::prefetch_to_write;
use allcomm_types::units::CACHE_LINE;
use allcomm_types::{Error, ErrorKind, Result};

use super::area::{
    AREA_BYTES, Areas, FIRST_SEGMENT, MAX_INLINE, OWN_PREFETCH_DISTANCE, RECORDS,
    RING_AND_WORD_BYTES, inline_payload_at,
};
use super::backlog::EagerBacklog;
use super::protocol::{Words, has_published, is_in_ring, slot_of};
use crate::node::Header;
use crate::segment::{MAX_PAGE, Segment};

/// Every rank reads every record, so a difference needs no chain to show.
const NO_CHAIN: u32 = 0;

/// The bytes of payloads in a rank's backlog. A start can't wait for room, so this is more than any program should need.
const BACKLOG_ROOM: u64 = 256 << 20;

/// One rank's handle on the rings of its node.
#[derive(Debug)]
pub struct StartedRing {
    areas: Segment,
    backlog: EagerBacklog,
    rank: usize,
    size: usize,
    /// The number of the last call that this rank has published. Calls are numbered from 1.
    published: u64,
    /// The number of the last call that this rank has finished.
    finished: u64,
    /// Every rank is known to have finished the call with this number.
    finished_by_all: u64,
    /// Whether the slots for long payloads have their pages.
    has_payload_pages: bool,
}

/// One rank's record of a call, which can be read until this rank [finishes](StartedRing::finish) the call.
#[derive(Clone, Copy, Debug)]
pub struct StartedRecord {
    /// What the rank says about its call.
    pub header: Header,
    /// Its input.
    pub payload: *const u8,
}

impl StartedRing {
    /// The most bytes in a payload. Each record has a slot of this size.
    pub const MAX_PAYLOAD: usize = (AREA_BYTES - FIRST_SEGMENT) / RECORDS as usize;

    /// The size of the segment for so many ranks. It has the backlogs, and then the rings.
    pub fn extent(size: usize) -> usize {
        Self::first_area(size) + size * AREA_BYTES
    }

    fn first_area(size: usize) -> usize {
        EagerBacklog::extent_with_room(size, BACKLOG_ROOM).next_multiple_of(MAX_PAGE)
    }

    /// Joins the other ranks on a fresh `segment` of that [extent](Self::extent).
    pub fn new(segment: Segment, rank: usize, size: usize) -> Result<Self> {
        assert!(rank < size);
        let areas = segment.map_part(Self::first_area(size)..Self::extent(size))?;
        areas.reserve(rank * AREA_BYTES..rank * AREA_BYTES + RING_AND_WORD_BYTES)?;
        Ok(Self {
            areas,
            backlog: EagerBacklog::with_room(segment, rank, size, BACKLOG_ROOM),
            rank,
            size,
            published: 0,
            finished: 0,
            finished_by_all: 0,
            has_payload_pages: false,
        })
    }

    #[inline]
    fn areas(&self) -> Areas {
        // SAFETY: the segment starts on a page, has an area for each rank, and is used only here. Only this handle's methods
        // use the result, so it stays mapped.
        unsafe { Areas::new(self.areas.as_ptr(), self.size) }
    }

    /// Publishes a call without waiting, and returns its number.
    ///
    /// # Safety
    /// `len` bytes can be read at `payload`.
    #[inline]
    pub unsafe fn publish(
        &mut self,
        header: Header,
        payload: *const u8,
        len: usize,
    ) -> Result<u64> {
        assert!(len <= Self::MAX_PAYLOAD);
        let number = self.published + 1;
        if !self.has_slot(number) {
            self.learn_what_is_finished();
        }
        let areas = self.areas();
        if self.has_slot(number) {
            let payload_at = self.place_of_payload(number, len)?;
            let record = areas.record(self.rank, number);
            // SAFETY: all ranks have finished the last call that had this slot, so nobody reads it before it is published.
            // It has room for the payload, which the caller lets us read.
            unsafe {
                payload.copy_to_nonoverlapping(areas.address(self.rank, payload_at), len);
                (*record).payload_at = payload_at as u32;
                (*record).header = header;
            }
            areas.store_number(self.rank, slot_of::<Areas>(number), number, Release);
            let later = areas.record(self.rank, number + OWN_PREFETCH_DISTANCE);
            prefetch_to_write(later.cast(), CACHE_LINE);
        } else {
            if !self.backlog.has_room(number, len) {
                return Err(self.overflow());
            }
            // SAFETY: the outbox has room for the payload, which the caller lets us read.
            unsafe { payload.copy_to_nonoverlapping(self.backlog.outbox(len), len) };
            self.backlog.append(number, header, NO_CHAIN, len)?;
            areas.store_last_in_backlog(self.rank, number, Release);
        }
        self.published = number;
        Ok(number)
    }

    #[inline]
    fn has_slot(&self, number: u64) -> bool {
        number - self.finished_by_all <= RECORDS
    }

    /// Reads all ranks' words, and takes back the room of the calls that all have finished.
    #[cold]
    fn learn_what_is_finished(&mut self) {
        let areas = self.areas();
        let finished = (0..self.size).map(|rank| areas.last_finished(rank).load(Acquire));
        self.finished_by_all = finished.min().expect("a node has ranks");
        self.backlog.reclaim(self.finished_by_all + 1);
        self.backlog.clear_before(self.finished_by_all + 1);
    }

    /// The offset in this rank's area for the payload of call `number`, which has `len` bytes.
    #[inline]
    fn place_of_payload(&mut self, number: u64, len: usize) -> Result<usize> {
        if len <= MAX_INLINE {
            return Ok(inline_payload_at(number));
        }
        if !self.has_payload_pages {
            let area = self.rank * AREA_BYTES;
            self.areas.reserve(area + FIRST_SEGMENT..area + AREA_BYTES)?;
            self.has_payload_pages = true;
        }
        Ok(FIRST_SEGMENT + slot_of::<Areas>(number) * Self::MAX_PAYLOAD)
    }

    #[cold]
    fn overflow(&self) -> Error {
        let under_way = self.published - self.finished_by_all;
        let message = format!(
            "{under_way} non-blocking collectives are under way on one communicator, and there is no room for more; \
             the program must wait for them sooner"
        );
        Error::new(ErrorKind::OutOfMemory, message)
    }

    /// The ranks that have yet to publish call `number`.
    #[inline]
    pub fn absent(&self, number: u64) -> impl Iterator<Item = usize> {
        let areas = self.areas();
        (0..self.size).filter(move |&rank| !has_published(&areas, rank, number))
    }

    /// Whether call `number` is the next that this rank finishes, and all ranks have published it.
    #[inline]
    pub fn can_finish(&self, number: u64) -> bool {
        // Looking at all ranks, rather than stopping at the first, lets the cache misses overlap.
        number == self.finished + 1 && self.absent(number).count() == 0
    }

    /// The record of `rank` for the next call that this rank finishes.
    ///
    /// # Safety
    /// This rank [can finish](Self::can_finish) that call.
    #[inline]
    pub unsafe fn record_of(&mut self, rank: usize) -> Result<StartedRecord> {
        let number = self.finished + 1;
        let areas = self.areas();
        if is_in_ring(&areas, rank, number) {
            // SAFETY: the record is published, and stays as it is until this rank has finished the call.
            let record = unsafe { &*areas.record(rank, number) };
            let payload = areas.address(rank, record.payload_at as usize);
            return Ok(StartedRecord { header: record.header, payload });
        }
        let entry = self.backlog.entry(rank, number)?;
        self.backlog.fetch(rank, &entry)?;
        Ok(StartedRecord { header: entry.header, payload: self.backlog.payload_of(rank) })
    }

    /// Gives up reading the records of the oldest call that this rank has not finished.
    #[inline]
    pub fn finish(&mut self) {
        self.finished += 1;
        self.areas().last_finished(self.rank).store(self.finished, Release);
    }
}
