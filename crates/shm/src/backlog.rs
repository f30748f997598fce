//! Where a rank puts its [eager calls](crate::eager) while its ring is full and another rank has stalled.
//!
//! The backlogs of a node are one sparse file in memory. It is read and written by system calls and never mapped, so it takes no
//! address space, and no memory until it is used. Each rank writes only its own region: a table of [`Entry`]s, indexed by the call's
//! number, and then the payloads, one after the other.

use std::fs::File;
use std::os::unix::fs::FileExt;

use allcomm_types::{Error, Result};
use bytemuck::{Pod, Zeroable};
use rustix::fs::{FallocateFlags, fallocate};

use crate::segment::Segment;

/// The most calls in a rank's backlog, and the most bytes of their payloads.
const MAX_CALLS: u64 = 1 << 20;
const MAX_BYTES: u64 = 16 << 20;

const TABLE: u64 = MAX_CALLS * size_of::<Entry>() as u64;
const REGION: u64 = TABLE + MAX_BYTES;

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
    /// The numbers of the first and the last call in this rank's backlog, unless that is empty.
    calls: Option<(u64, u64)>,
    /// The bytes of their payloads.
    bytes: u64,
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
        Self { file: segment.into_file().into(), rank, calls: None, bytes: 0, payloads }
    }

    pub(crate) fn has_room(&self, number: u64, len: usize) -> bool {
        let has_entry = self.calls.is_none_or(|(first, _)| number - first < MAX_CALLS);
        has_entry && self.bytes + len as u64 <= MAX_BYTES
    }

    fn place_of(rank: usize, number: u64) -> u64 {
        rank as u64 * REGION + number % MAX_CALLS * size_of::<Entry>() as u64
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
        let at = self.rank as u64 * REGION + TABLE + self.bytes;
        let entry = Entry { header, chain, len: len as u32, at };
        let payload = room_in(&mut self.payloads[self.rank], len);
        self.file.write_all_at(payload, at).map_err(failed)?;
        let place = Self::place_of(self.rank, number);
        self.file.write_all_at(bytemuck::bytes_of(&entry), place).map_err(failed)?;
        let first = self.calls.map_or(number, |(first, _)| first);
        self.calls = Some((first, number));
        self.bytes += len as u64;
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

    /// Empties this rank's backlog and frees its memory, if all its calls are before that `number`.
    pub(crate) fn clear_before(&mut self, number: u64) {
        if self.calls.take_if(|&mut (_, last)| last < number).is_some() {
            self.bytes = 0;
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
