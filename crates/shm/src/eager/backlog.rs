//! Where a rank puts its [eager calls](crate::eager) while its ring is full and another rank has stalled.
//!
//! The backlogs of a node are one sparse file in memory. It is read and written by system calls and never mapped, so it takes no
//! address space, and no memory until it is used. Each rank writes only its own region: a table of [`Entry`]s, indexed by the call's
//! number, and then the payloads, one after the other. Both go round, over what the slowest rank has done with.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;

use allcomm_types::{Error, Result};
use bytemuck::{Pod, Zeroable};
use rustix::fs::{FallocateFlags, fallocate};

use crate::segment::Segment;

/// The most calls in a rank's backlog, and the most bytes of their payloads.
const MAX_CALLS: u64 = 1 << 20;
const MAX_BYTES: u64 = 16 << 20;

/// The table has more entries than that, since a rank compares calls that it has left up to a lap of the ring behind.
const ENTRIES: u64 = MAX_CALLS + 128;
const TABLE: u64 = ENTRIES * size_of::<Entry>() as u64;

/// A payload is never split, so one that starts near the end of the room for them goes on into this many bytes more.
const MAX_PAYLOAD: u64 = 1 << 20;
const REGION: u64 = TABLE + MAX_BYTES + MAX_PAYLOAD;

/// The room of payloads is taken back in batches of about this many bytes.
const BATCH: u64 = 64 << 10;

/// Payloads that follow each other in a rank's backlog.
#[derive(Debug)]
struct Batch {
    last_call: u64,
    /// The bytes that the rank had written by the end of that call.
    end: u64,
}

/// One call.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Entry {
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
pub struct Backlog {
    file: File,
    rank: usize,
    /// The bytes of all the payloads that this rank has written, and of those whose room has been taken back.
    written: u64,
    freed: u64,
    /// The rest, the oldest first.
    batches: VecDeque<Batch>,
    /// Every rank is known to have published this call.
    slowest: u64,
    /// The last call that this rank has appended, if its region has any pages.
    last_call: Option<u64>,
    /// The rank that was last found to have stalled, and the first call that it had yet to publish.
    pub(crate) stalled: Option<(usize, u64)>,
    /// For each rank, the payload that was last fetched from it. This rank's is also where its next payload is written.
    payloads: Vec<Vec<Line>>,
}

impl Backlog {
    /// The size of the segment for so many ranks.
    pub fn extent(size: usize) -> usize {
        size * REGION as usize
    }

    /// Keeps the file of a fresh `segment` of that extent, and gives up its mapping.
    pub fn new(segment: Segment, rank: usize) -> Self {
        let payloads = vec![Vec::new(); segment.size() / REGION as usize];
        Self {
            file: segment.into_file().into(),
            rank,
            written: 0,
            freed: 0,
            batches: VecDeque::new(),
            slowest: 0,
            last_call: None,
            stalled: None,
            payloads,
        }
    }

    pub(crate) fn has_room(&self, number: u64, len: usize) -> bool {
        number - self.slowest <= MAX_CALLS && self.written + len as u64 - self.freed <= MAX_BYTES
    }

    /// Takes back the room of the calls before `slowest`, which every rank has published.
    pub(crate) fn reclaim(&mut self, slowest: u64) {
        self.slowest = slowest;
        while let Some(batch) = self.batches.front().filter(|batch| batch.last_call < slowest) {
            self.freed = batch.end;
            self.batches.pop_front();
        }
    }

    fn place_of(rank: usize, number: u64) -> u64 {
        rank as u64 * REGION + number % ENTRIES * size_of::<Entry>() as u64
    }

    /// Where to write the payload of `len` bytes for the next [`append`](Self::append).
    pub(crate) fn outbox(&mut self, len: usize) -> *mut u8 {
        room_in(&mut self.payloads[self.rank], len).as_mut_ptr()
    }

    /// Adds call `number`, for which there [is room](Self::has_room).
    pub(crate) fn append(
        &mut self,
        number: u64,
        header: [u64; 3],
        chain: u32,
        len: usize,
    ) -> Result<()> {
        let failed = |error| Error::io("keeping a call for a rank that is far behind", error);
        assert!(len as u64 <= MAX_PAYLOAD);
        let at = self.rank as u64 * REGION + TABLE + self.written % MAX_BYTES;
        let entry = Entry { header, chain, len: len as u32, at };
        let payload = room_in(&mut self.payloads[self.rank], len);
        self.file.write_all_at(payload, at).map_err(failed)?;
        let place = Self::place_of(self.rank, number);
        self.file.write_all_at(bytemuck::bytes_of(&entry), place).map_err(failed)?;
        self.written += len as u64;
        self.last_call = Some(number);
        let batch = Batch { last_call: number, end: self.written };
        match self.batches.back_mut() {
            Some(newest) if newest.end / BATCH == batch.end / BATCH => *newest = batch,
            _ => self.batches.push_back(batch),
        }
        Ok(())
    }

    /// Call `number` of `rank`, which that rank has appended.
    pub(crate) fn entry(&self, rank: usize, number: u64) -> Result<Entry> {
        let mut entry = Entry::zeroed();
        let place = Self::place_of(rank, number);
        self.file.read_exact_at(bytemuck::bytes_of_mut(&mut entry), place).map_err(unreadable)?;
        Ok(entry)
    }

    /// Copies the payload of `rank`'s `entry` to where [`payload_of`](Self::payload_of) points.
    pub(crate) fn fetch(&mut self, rank: usize, entry: &Entry) -> Result<()> {
        let room = room_in(&mut self.payloads[rank], entry.len as usize);
        self.file.read_exact_at(room, entry.at).map_err(unreadable)
    }

    pub(crate) fn payload_of(&self, rank: usize) -> *const u8 {
        self.payloads[rank].as_ptr().cast()
    }

    /// Frees the memory of this rank's backlog, if all its calls are before that `number`.
    pub(crate) fn clear_before(&mut self, number: u64) {
        if self.last_call.take_if(|last| *last < number).is_some() {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            // If this fails, the pages are used again, or go with the file.
            let _ = fallocate(&self.file, flags, self.rank as u64 * REGION, REGION);
        }
    }
}

fn room_in(lines: &mut Vec<Line>, len: usize) -> &mut [u8] {
    lines.resize(len.div_ceil(size_of::<Line>()), Line::zeroed());
    &mut bytemuck::cast_slice_mut(lines)[..len]
}

fn unreadable(error: std::io::Error) -> Error {
    Error::io("reading a call of a rank that is far ahead", error)
}
