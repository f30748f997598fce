//! Where a rank puts its [eager calls](crate::eager) while its ring is full and another rank has stalled.
//!
//! The backlogs of a node are one sparse file in memory. It is read and written by system calls and never mapped, so it takes no
//! address space, and no memory until it is used. Each rank writes only its own region: a table of [`BacklogEntry`]s,
//! indexed by the call's number, and then the payloads, one after the other. Both wrap around, and overwrite the calls that the slowest rank
//! has done with.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;

use allcomm_types::{Error, Result};
use bytemuck::{Pod, Zeroable};
use rustix::fs::{FallocateFlags, fallocate};

use super::area::RECORDS;
use crate::segment::Segment;

/// The most calls in a rank's backlog.
const MAX_CALLS: u64 = 1 << 20;

/// The most bytes of payloads in a rank's backlog, if it can wait for more room.
const ROOM: u64 = 16 << 20;

/// The table has more entries than there can be calls, since a rank compares calls that it has left up to a lap of the ring behind.
const ENTRIES: u64 = MAX_CALLS + RECORDS;
const TABLE_BYTES: u64 = ENTRIES * size_of::<BacklogEntry>() as u64;

/// A payload is never split, so one that starts near the end of the room for them goes on into this many bytes more.
const MAX_PAYLOAD: u64 = 1 << 20;

/// The size of a rank's region, with so many bytes of `room` for payloads.
const fn region_bytes(room: u64) -> u64 {
    TABLE_BYTES + room + MAX_PAYLOAD
}

/// The room of payloads is taken back in batches of about this many bytes.
const BATCH_BYTES: u64 = 64 << 10;

/// A batch is a run of payloads that follow each other in a rank's backlog.
#[derive(Debug)]
struct PayloadBatch {
    last_call: u64,
    /// The bytes that the rank had written by the end of that call.
    end: u64,
}

/// The record of one call in a backlog.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct BacklogEntry {
    pub header: [u64; 3],
    pub chain: u32,
    len: u32,
    /// Where the payload is in the file.
    at: u64,
}

/// A piece of a payload, aligned as payloads in shared memory are.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(128))]
struct Line([u8; 128]);

/// One rank's handle on the backlogs of its node.
#[derive(Debug)]
pub struct EagerBacklog {
    file: File,
    rank: usize,
    /// The most bytes of payloads in each backlog.
    room: u64,
    /// The bytes of all the payloads that this rank has written.
    written: u64,
    /// The bytes of the payloads whose room has been taken back.
    freed: u64,
    /// The payloads that still take room, the oldest first.
    batches: VecDeque<PayloadBatch>,
    /// Every rank is known to have published this call.
    slowest: u64,
    /// The last call that this rank has appended, if its region has any pages.
    last_call: Option<u64>,
    /// For each rank, the payload that was last fetched from it. This rank's is also where its next payload is written.
    payloads: Vec<Vec<Line>>,
}

impl EagerBacklog {
    /// The size of the segment for so many ranks.
    pub fn extent(size: usize) -> usize {
        Self::extent_with_room(size, ROOM)
    }

    /// The same with so many bytes of `room` for each rank's payloads.
    pub(super) fn extent_with_room(size: usize, room: u64) -> usize {
        size * region_bytes(room) as usize
    }

    /// Keeps the file of a fresh `segment` of at least that extent, and gives up its mapping.
    pub fn new(segment: Segment, rank: usize, size: usize) -> Self {
        Self::with_room(segment, rank, size, ROOM)
    }

    /// The same for an [extent with that `room`](Self::extent_with_room).
    pub(super) fn with_room(segment: Segment, rank: usize, size: usize, room: u64) -> Self {
        let payloads = vec![Vec::new(); size];
        Self {
            file: segment.into_file().into(),
            rank,
            room,
            written: 0,
            freed: 0,
            batches: VecDeque::new(),
            slowest: 0,
            last_call: None,
            payloads,
        }
    }

    /// Whether call `number`, with a payload of `len` bytes, is known to fit.
    pub(super) fn has_room(&self, number: u64, len: usize) -> bool {
        number - self.slowest <= MAX_CALLS && self.written + len as u64 - self.freed <= self.room
    }

    /// Takes back the room of the calls before `slowest`, which every rank has published.
    pub(super) fn reclaim(&mut self, slowest: u64) {
        self.slowest = slowest;
        while let Some(batch) = self.batches.front()
            && batch.last_call < slowest
        {
            self.freed = batch.end;
            self.batches.pop_front();
        }
    }

    /// Returns where the region of `rank` starts in the file.
    fn region_of(&self, rank: usize) -> u64 {
        rank as u64 * region_bytes(self.room)
    }

    /// Returns where the entry of `rank`'s call `number` is in the file.
    fn place_of(&self, rank: usize, number: u64) -> u64 {
        self.region_of(rank) + number % ENTRIES * size_of::<BacklogEntry>() as u64
    }

    /// Returns where to write the payload of `len` bytes for the next [`append`](Self::append).
    pub(super) fn outbox(&mut self, len: usize) -> *mut u8 {
        room_in(&mut self.payloads[self.rank], len).as_mut_ptr()
    }

    /// Adds call `number`, for which there [is room](Self::has_room).
    pub(super) fn append(
        &mut self,
        number: u64,
        header: [u64; 3],
        chain: u32,
        len: usize,
    ) -> Result<()> {
        let failed = |error| Error::io("keeping a call for a rank that is far behind", error);
        assert!(len as u64 <= MAX_PAYLOAD);
        let at = self.region_of(self.rank) + TABLE_BYTES + self.written % self.room;
        let entry = BacklogEntry { header, chain, len: len as u32, at };
        let payload = room_in(&mut self.payloads[self.rank], len);
        self.file.write_all_at(payload, at).map_err(failed)?;
        let place = self.place_of(self.rank, number);
        self.file.write_all_at(bytemuck::bytes_of(&entry), place).map_err(failed)?;
        self.written += len as u64;
        self.last_call = Some(number);
        let batch = PayloadBatch { last_call: number, end: self.written };
        match self.batches.back_mut() {
            Some(newest) if newest.end / BATCH_BYTES == batch.end / BATCH_BYTES => *newest = batch,
            _ => self.batches.push_back(batch),
        }
        Ok(())
    }

    /// Reads call `number` of `rank`, which that rank has appended.
    pub(super) fn entry(&self, rank: usize, number: u64) -> Result<BacklogEntry> {
        let mut entry = BacklogEntry::zeroed();
        let place = self.place_of(rank, number);
        self.file.read_exact_at(bytemuck::bytes_of_mut(&mut entry), place).map_err(unreadable)?;
        Ok(entry)
    }

    /// Copies the payload of `rank`'s `entry` to where [`payload_of`](Self::payload_of) points.
    pub(super) fn fetch(&mut self, rank: usize, entry: &BacklogEntry) -> Result<()> {
        let room = room_in(&mut self.payloads[rank], entry.len as usize);
        self.file.read_exact_at(room, entry.at).map_err(unreadable)
    }

    /// Returns the payload that was last [fetched](Self::fetch) from `rank`.
    pub(super) fn payload_of(&self, rank: usize) -> *const u8 {
        self.payloads[rank].as_ptr().cast()
    }

    /// Frees the memory of this rank's backlog, if all its calls are before that `number`.
    pub(super) fn clear_before(&mut self, number: u64) {
        if self.last_call.take_if(|last| *last < number).is_some() {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            // If this fails, the pages are used again, or go with the file.
            let _ =
                fallocate(&self.file, flags, self.region_of(self.rank), region_bytes(self.room));
        }
    }
}

/// Resizes `lines` to hold `len` bytes, and returns those.
fn room_in(lines: &mut Vec<Line>, len: usize) -> &mut [u8] {
    lines.resize(len.div_ceil(size_of::<Line>()), Line::zeroed());
    &mut bytemuck::cast_slice_mut(lines)[..len]
}

fn unreadable(error: std::io::Error) -> Error {
    Error::io("reading a call of a rank that is far ahead", error)
}
