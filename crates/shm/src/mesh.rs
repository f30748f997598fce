//! The [rings](crate::ring) between the ranks of a node, all in one sparse segment.
//!
//! Each rank has an area with a *directory* and room for [`MAX_RINGS`] rings. It opens a ring when it first
//! writes to a rank in a *context*, which stands for a communicator. It lists the ring under a key made of
//! the two, and adds one to the reader's *doorbell*, which tells that rank to look through the directories.
//! So memory grows with the pairs that talk, and a new pair needs no handshake and no descriptor. Whichever
//! end lets go of a ring last gives its pages back.
//!
//! A long message stays where it is, and the receiver copies it once: as a thread directly, and as a process
//! through the kernel. A sender that gives up first *revokes* what it has lent through that ring.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::{slice, thread};

use allcomm_reduce::{Stores, copy, prefetch, prefetch_to_write};
use allcomm_types::{Result, lock};
use bytemuck::{Pod, Zeroable};

use crate::liveness::Process;
use crate::remote::{Remote, Sender};
use crate::ring::{Head, Tail, Words};
use crate::segment::{Segment, numa_node};

/// The most rings that one rank writes at a time, over all communicators.
const MAX_RINGS: usize = 256;

const LINE: usize = 64;

/// A ring holds eight of the longest records, so that copying in and copying out overlap.
const LINES: usize = 4096;

/// Directories and rings start on a page, of any size that Linux uses.
const PAGE: usize = 64 << 10;
const RING_STRIDE: usize = 5 * PAGE;

/// A [`Duplex`](crate::duplex::Duplex) has a slot in the rest of each ring's room.
const SLOT_LINE: usize = (LINES + RingWriter::MAX_RECORD / LINE + 2).next_multiple_of(2);
pub(crate) const SLOT_BYTES: usize = RING_STRIDE - size_of::<RingHeader>() - SLOT_LINE * LINE;
const AREA: usize = PAGE + MAX_RINGS * RING_STRIDE;

/// Apart from its neighbours by a pair of cache lines.
#[repr(C, align(128))]
struct Padded<T>(T);

#[repr(C)]
struct Directory {
    doorbell: Padded<AtomicU64>,
    /// Where its owner runs.
    numa_node: AtomicU32,
    /// Its owner, which writes this once, before the ranks confirm the mesh to each other.
    process: UnsafeCell<Process>,
    /// No ring from this index on has been used.
    used: AtomicUsize,
    /// Zero for a ring that is free.
    keys: [AtomicU64; MAX_RINGS],
}

#[repr(C)]
struct RingHeader {
    head: Padded<AtomicU64>,
    /// [`IDLE`], [`READING`] or [`REVOKED`], and the number of ends that have yet to let go.
    state: Padded<[AtomicU64; 2]>,
}

const IDLE: u64 = 0;
const READING: u64 = 1;
const REVOKED: u64 = 2;

/// One rank's handle on the rings of its node. Ranks are numbered within the node.
#[derive(Debug)]
pub struct Mesh {
    segment: Segment,
    rank: usize,
    size: usize,
    remote: Remote,
    /// Held while a ring is opened, which any of the rank's threads may do.
    opening: Mutex<()>,
}

/// Where a lent buffer is.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct RemoteBuffer {
    sender: Sender,
    address: usize,
    ring: [u32; 2],
}

/// What came of reading a [`RemoteBuffer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Borrowed {
    /// The copy is complete.
    Whole,
    /// The kernel doesn't let this process read the sender's.
    Denied,
    /// The sender has given up, and the copy is worthless.
    Revoked,
}

impl Mesh {
    /// The size of the segment for so many ranks. Little of it is ever backed by memory.
    pub fn extent(ranks: usize) -> usize {
        ranks * AREA
    }

    /// Joins the others on a fresh segment of that [extent](Self::extent).
    pub fn new(mut segment: Segment, (rank, size): (usize, usize)) -> Result<Arc<Self>> {
        assert!(rank < size && segment.size() == Self::extent(size));
        segment.reserve(rank * AREA..rank * AREA + size_of::<Directory>())?;
        segment.close_file();
        segment.hide_from_dumps();
        let remote = Remote::new(size)?;
        let mesh = Self { segment, rank, size, remote, opening: Mutex::new(()) };
        mesh.directory(rank).numa_node.store(numa_node(), Relaxed);
        // SAFETY: only this rank writes its directory's process, and none reads it until all have joined.
        unsafe { mesh.directory(rank).process.get().write(Process::this()) };
        Ok(Arc::new(mesh))
    }

    /// Whether the process of `rank` is known to have ended. It is asked only once all ranks have joined.
    pub fn has_died(&self, rank: usize) -> bool {
        // SAFETY: a process is plain integers, and is no longer written once its rank has joined.
        let process_of = |rank| unsafe { self.directory(rank).process.get().read() };
        !self.is_same_process(rank) && process_of(self.rank).outlives(process_of(rank))
    }

    #[inline]
    fn directory(&self, rank: usize) -> &Directory {
        assert!(rank < self.size);
        // SAFETY: each area starts with a directory, which starts as zeros, and holds only atomics and a cell.
        unsafe { &*self.segment.as_ptr().add(rank * AREA).cast() }
    }

    fn ring_at(&self, owner: usize, index: usize) -> RingAt {
        assert!(owner < self.size && index < MAX_RINGS);
        let offset = owner * AREA + PAGE + index * RING_STRIDE;
        RingAt { start: self.segment.as_ptr().wrapping_add(offset), offset }
    }

    /// Changes whenever a ring is opened to this rank.
    #[inline]
    pub fn doorbell(&self) -> u64 {
        self.directory(self.rank).doorbell.0.load(Acquire)
    }

    /// Opens the one ring to rank `to` in `context`, which is a hash. `None` if there is no room or memory.
    pub fn open(self: &Arc<Self>, context: u64, to: usize) -> Option<RingWriter> {
        let _opening = lock(&self.opening);
        let directory = self.directory(self.rank);
        let index = directory.keys.iter().position(|key| key.load(Acquire) == 0)?;
        let at = self.ring_at(self.rank, index);
        // A reader that polls memory of another socket pays for each miss, where a writer's stores are posted.
        match self.directory(to).numa_node.load(Relaxed) {
            node if node == numa_node() => {}
            node => _ = self.segment.prefer(at.offset..at.offset + RING_STRIDE, node),
        }
        self.segment.reserve(at.offset..at.offset + RING_STRIDE).ok()?;
        let [state, holders] = &at.header().state.0;
        for (word, value) in [
            (state, IDLE),
            (holders, 2),
            (&at.header().head.0, 0),
            (at.stamp(0), 0),
            (at.slot().0, 0),
        ] {
            word.store(value, Relaxed);
        }
        directory.keys[index].store(key(context, to), Release);
        directory.used.fetch_max(index + 1, Relaxed);
        self.directory(to).doorbell.0.fetch_add(1, Release);
        Some(RingWriter {
            ring: Ring { mesh: self.clone(), owner: self.rank, index, at },
            tail: Tail::default(),
        })
    }

    /// The ring that rank `from` has opened to this one in `context`, if it has.
    ///
    /// # Safety
    /// No earlier call has found that ring.
    pub unsafe fn find(self: &Arc<Self>, context: u64, from: usize) -> Option<RingReader> {
        let directory = self.directory(from);
        let wanted = key(context, self.rank);
        let mut keys = directory.keys.iter().take(directory.used.load(Relaxed));
        let index = keys.position(|key| key.load(Acquire) == wanted)?;
        let ring = Ring { mesh: self.clone(), owner: from, index, at: self.ring_at(from, index) };
        // The writer has reserved the pages, and this maps them here.
        let _ = self.segment.reserve(ring.at.offset..ring.at.offset + RING_STRIDE);
        Some(RingReader { ring, head: Head::default() })
    }

    /// Copies the first `len` bytes of a lent buffer.
    ///
    /// # Safety
    /// It came through a ring that this rank still holds, is that long, and has not been reported as read.
    /// `len` bytes can be written at `dst`.
    pub unsafe fn read(&self, buffer: RemoteBuffer, dst: *mut u8, len: usize) -> Borrowed {
        let [owner, index] = buffer.ring.map(|number| number as usize);
        let at = self.ring_at(owner, index);
        let src = std::ptr::with_exposed_provenance(buffer.address);
        let state = &at.header().state.0[0];
        if state.compare_exchange(IDLE, READING, Acquire, Relaxed).is_err() {
            return Borrowed::Revoked;
        }
        // SAFETY: the caller's promise, and a sender in this process waits while the state is `READING`.
        let is_whole = unsafe {
            if self.is_same_process(owner) {
                copy(src, dst, len, Stores::Cached);
                true
            } else {
                self.remote.read((owner, buffer.sender), src, dst, len)
            }
        };
        match state.compare_exchange(READING, IDLE, AcqRel, Relaxed) {
            Err(_) => Borrowed::Revoked,
            Ok(_) if is_whole => Borrowed::Whole,
            Ok(_) => Borrowed::Denied,
        }
    }

    fn is_same_process(&self, rank: usize) -> bool {
        self.segment.is_private() || rank == self.rank
    }
}

fn key(context: u64, to: usize) -> u64 {
    (context ^ to as u64) << 1 | 1
}

/// The memory of a ring, valid while its mesh is.
#[derive(Debug)]
struct RingAt {
    start: *mut u8,
    offset: usize,
}

// SAFETY: it is an address in a mapping that all threads share.
unsafe impl Send for RingAt {}

impl RingAt {
    #[inline]
    fn header(&self) -> &RingHeader {
        // SAFETY: a ring starts with its header, which holds only atomics.
        unsafe { &*self.start.cast() }
    }

    #[inline]
    fn line(&self, line: usize) -> *mut u8 {
        self.start.wrapping_add(size_of::<RingHeader>() + line * LINE)
    }

    #[inline]
    fn stamp(&self, line: usize) -> &AtomicU64 {
        // SAFETY: the line is in the ring, and the protocol never races this word with a plain write.
        unsafe { AtomicU64::from_ptr(self.line(line % LINES).cast()) }
    }

    /// The slot's first word, and the address of the rest.
    #[inline]
    fn slot(&self) -> (&AtomicU64, *mut u8) {
        // SAFETY: the slot is in the ring's room, and its first word is only used as an atomic.
        (
            unsafe { AtomicU64::from_ptr(self.line(SLOT_LINE).cast()) },
            self.line(SLOT_LINE).wrapping_add(8),
        )
    }
}

impl Words for RingAt {
    const LINES: u64 = LINES as u64;

    #[inline]
    fn load_stamp(&self, line: usize, order: Ordering) -> u64 {
        self.stamp(line).load(order)
    }

    #[inline]
    fn store_stamp(&self, line: usize, value: u64, order: Ordering) {
        self.stamp(line).store(value, order);
    }

    #[inline]
    fn load_head(&self, order: Ordering) -> u64 {
        self.header().head.0.load(order)
    }

    #[inline]
    fn store_head(&self, value: u64, order: Ordering) {
        self.header().head.0.store(value, order);
    }
}

/// One end's hold on a ring.
#[derive(Debug)]
struct Ring {
    mesh: Arc<Mesh>,
    owner: usize,
    index: usize,
    at: RingAt,
}

impl Drop for Ring {
    fn drop(&mut self) {
        if self.at.header().state.0[1].fetch_sub(1, AcqRel) == 1 {
            // SAFETY: a ring starts on a page, and both ends have let go of it.
            unsafe { self.mesh.segment.release(self.at.offset..self.at.offset + RING_STRIDE) };
            self.mesh.directory(self.owner).keys[self.index].store(0, Release);
        }
    }
}

/// The writing end of a ring.
#[derive(Debug)]
pub struct RingWriter {
    ring: Ring,
    tail: Tail,
}

impl RingWriter {
    /// The most bytes in a record: 32 KiB, and room for a header.
    pub const MAX_RECORD: usize = (32 << 10) + 2 * LINE - 8;

    /// Writes a record made of `parts`. Returns false if there is no room yet.
    #[inline]
    pub fn write<const N: usize>(&mut self, parts: [&[u8]; N]) -> bool {
        self.write_with(parts.iter().map(|part| part.len()).sum(), |start| {
            parts.iter().filter(|part| !part.is_empty()).fold(start, |dst, part| {
                // SAFETY: the record has room for all parts.
                unsafe { dst.copy_from_nonoverlapping(part.as_ptr(), part.len()) };
                dst.wrapping_add(part.len())
            });
        })
    }

    /// Has `fill` write a record's `len` bytes in place, from 8 bytes into a cache line. Returns false if there
    /// is no room yet.
    #[inline]
    pub fn write_with(&mut self, len: usize, fill: impl FnOnce(*mut u8)) -> bool {
        assert!(len <= Self::MAX_RECORD);
        let at = &self.ring.at;
        let lines = (8 + len).div_ceil(LINE);
        self.tail.write(at, lines as u64, |line| {
            // Stores would ask for their lines a few at a time. This makes a halo of 512 B faces a third faster.
            prefetch_to_write(at.line(line + 1), (lines - 1) * LINE);
            fill(at.line(line).wrapping_add(8));
            // A next record as long as this one looks at that line before it can be published.
            prefetch(at.line((line + 2 * lines) % LINES));
        })
    }

    /// Starts taking the lines for a next record of `len` bytes out of the reader's cache, all but the one that it polls.
    /// For a writer with time to spare: it makes the next message of 8 to 32 KiB a fifth faster.
    #[inline]
    pub fn prepare(&self, len: usize) {
        prefetch_to_write(self.ring.at.line(self.tail.line::<RingAt>() + 1), len / LINE * LINE);
    }

    #[inline]
    pub(crate) fn slot(&self) -> (&AtomicU64, *mut u8) {
        self.ring.at.slot()
    }

    /// What the reader needs to [read](Mesh::read) the memory at `address`.
    pub fn lend(&self, address: *const u8) -> RemoteBuffer {
        let Ring { mesh, owner, index, .. } = &self.ring;
        let sender = mesh.remote.sender();
        let address = address.expose_provenance();
        RemoteBuffer { sender, address, ring: [*owner as u32, *index as u32] }
    }

    /// Takes back all that has been lent. A thread that is reading finishes first. Another process may be
    /// stopped, so it isn't waited for: the kernel makes its read harmless, and it finds out afterwards.
    #[cold]
    pub fn revoke(&self, reader: usize) {
        let state = &self.ring.at.header().state.0[0];
        while self.ring.mesh.is_same_process(reader)
            && state.compare_exchange(IDLE, REVOKED, AcqRel, Acquire) == Err(READING)
        {
            thread::yield_now();
        }
        state.swap(REVOKED, AcqRel);
    }
}

/// The reading end of a ring.
#[derive(Debug)]
pub struct RingReader {
    ring: Ring,
    head: Head,
}

impl RingReader {
    #[inline]
    pub(crate) fn slot(&self) -> (&AtomicU64, *mut u8) {
        self.ring.at.slot()
    }

    /// Gives `take` the next record, if there is one, with up to a line of other bytes behind it.
    #[inline]
    pub fn read<T>(&mut self, take: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let at = &self.ring.at;
        self.head.read(at, |line, lines| {
            // SAFETY: the writer leaves the record's lines alone until they are freed.
            take(unsafe { slice::from_raw_parts(at.line(line).add(8), lines as usize * LINE - 8) })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> [Arc<Mesh>; 2] {
        let segment = Segment::private(Mesh::extent(2)).unwrap();
        [0, 1].map(|rank| Mesh::new(segment.alias(), (rank, 2)).unwrap())
    }

    #[test]
    fn records_of_any_length_arrive_whole_even_if_their_data_looks_like_stamps() {
        let [a, b] = pair();
        let mut random = fastrand::Rng::with_seed(5);
        let mut writer = a.open(7 << 20, 1).unwrap();
        // SAFETY: it is found once.
        let mut reader = unsafe { b.find(7 << 20, 0) }.unwrap();
        let mut sent = std::collections::VecDeque::new();
        let mut position = 0;
        for _ in 0..5000 {
            let words =
                random.usize(..=[4, 40, RingWriter::MAX_RECORD / 8][random.clone().usize(..3)]);
            let next_lap = |word| crate::ring::stamp(position + (word + 1) / 8 + LINES as u64, 1);
            let record = Vec::from_iter((0..words as u64).map(next_lap));
            let record = bytemuck::cast_slice::<_, u8>(&record).to_vec();
            if writer.write([&record]) {
                position += (8 + record.len()).div_ceil(LINE) as u64;
                sent.push_back(record);
            }
            for _ in 0..random.usize(..4) {
                let expected = sent.pop_front();
                let found = reader.read(|found| found.starts_with(expected.as_ref().unwrap()));
                assert_eq!(found, expected.map(|_| true));
            }
        }
        assert!(position > 20 * LINES as u64);
    }

    #[test]
    fn a_ring_is_free_once_both_ends_have_let_go() {
        let [a, b] = pair();
        let mut writers =
            Vec::from_iter((1..=MAX_RINGS as u64).map(|n| a.open(n << 20, 1).unwrap()));
        writers.clear();
        assert!(a.open(1 << 40, 1).is_none() && b.doorbell() == MAX_RINGS as u64);
        // SAFETY: it is found once.
        drop(unsafe { b.find(9 << 20, 0) }.unwrap());
        assert!(a.open(1 << 40, 1).is_some());
    }

    #[test]
    fn a_revoked_buffer_is_not_read() {
        let [a, b] = pair();
        let src = [7u8; 4];
        let mut dst = [0u8; 4];
        let writer = a.open(1 << 20, 1).unwrap();
        // SAFETY: both are four bytes long, and the ring is held.
        let read =
            |dst: &mut [u8]| unsafe { b.read(writer.lend(src.as_ptr()), dst.as_mut_ptr(), 4) };
        assert_eq!((read(&mut dst), dst), (Borrowed::Whole, src));
        writer.revoke(1);
        dst.fill(0);
        assert_eq!((read(&mut dst), dst), (Borrowed::Revoked, [0; 4]));
    }
}
