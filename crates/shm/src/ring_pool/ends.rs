//! The two ends of a ring, and the buffers that the writer lends to the reader.

use std::slice;
use std::sync::Arc;

use allcomm_reduce::{Stores, prefetch, prefetch_to_write};
use allcomm_types::Result;
use allcomm_types::units::CACHE_LINE;
use bytemuck::{Pod, Zeroable};

use super::directory::{RingId, RingPool};
use super::ring_memory::{self, LINES, Mailbox, RingMemory, STAMP};
use crate::peer_memory::{Denied, Loan};
use crate::ring::{Head, Tail};

/// A buffer that has been lent through a ring, as its description travels to the reader.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct RemoteBuffer {
    pub(super) loan: Loan,
    ring_writer: u32,
    ring_index: u32,
}

impl RemoteBuffer {
    /// Whether it lies in a shared array that the reader has mapped, and so is read with no system call.
    pub fn is_mapped(&self) -> bool {
        self.loan.is_mapped()
    }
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

impl RingPool {
    /// Opens the one ring to rank `to` in `context`, which is a hash. It fails if there is no room or no memory.
    pub fn open(self: &Arc<Self>, context: u64, to: usize) -> Result<RingWriter> {
        let id = self.add_ring(context, to)?;
        Ok(RingWriter { ring: HeldRing::new(self, id), tail: Tail::default(), reader: to })
    }

    /// Finds the ring that rank `from` has opened to this one in `context`, if it has.
    ///
    /// # Safety
    /// No earlier call has found that ring.
    pub unsafe fn find(self: &Arc<Self>, context: u64, from: usize) -> Option<RingReader> {
        let id = self.look_up_ring(context, from)?;
        Some(RingReader { ring: HeldRing::new(self, id), head: Head::default() })
    }

    /// Copies the first `len` bytes of a lent buffer.
    ///
    /// # Safety
    /// The buffer came through a ring that this rank still holds, is that long, and has not been reported as read. `len`
    /// bytes can be written at `dst`.
    pub unsafe fn read(
        &self,
        buffer: RemoteBuffer,
        dst: *mut u8,
        len: usize,
        stores: Stores,
    ) -> Borrowed {
        let ring =
            RingId { writer: buffer.ring_writer as usize, index: buffer.ring_index as usize };
        // SAFETY: the memory is used only within this call.
        let memory = unsafe { self.memory_of(ring) };
        let Some(visit) = memory.gate().enter() else { return Borrowed::Revoked };
        let Ok(source) = self.peers.access(ring.writer, buffer.loan) else {
            return Borrowed::Revoked;
        };
        // SAFETY: the caller vouches for both lengths, and a sender in this process would wait for the visit.
        let copied = unsafe { self.peers.copy(&source, 0, dst, len, stores) };
        if !visit.end_unrevoked() {
            return Borrowed::Revoked;
        }
        match copied {
            Ok(()) => Borrowed::Whole,
            Err(Denied) => Borrowed::Denied,
        }
    }
}

/// One end's hold on a ring.
#[derive(Debug)]
struct HeldRing {
    memory: RingMemory,
    id: RingId,
    pool: Arc<RingPool>,
}

impl HeldRing {
    fn new(pool: &Arc<RingPool>, id: RingId) -> Self {
        // SAFETY: the memory is kept beside the pool, and is dropped first.
        Self { memory: unsafe { pool.memory_of(id) }, id, pool: pool.clone() }
    }
}

impl Drop for HeldRing {
    fn drop(&mut self) {
        if self.memory.let_go() {
            // SAFETY: this end was the last to let go.
            unsafe { self.pool.remove_ring(self.id) };
        }
    }
}

/// The writing end of a ring.
#[derive(Debug)]
pub struct RingWriter {
    ring: HeldRing,
    tail: Tail,
    /// The rank at the other end.
    reader: usize,
}

impl RingWriter {
    /// The most bytes in a record: 32 KiB, and room for a header.
    pub const MAX_RECORD: usize = ring_memory::MAX_RECORD;

    /// Writes a record made of `parts`. Returns false if there is no room yet.
    #[inline]
    pub fn write<const N: usize>(&mut self, parts: [&[u8]; N]) -> bool {
        let len = parts.iter().map(|part| part.len()).sum();
        self.write_with(len, |mut dst| {
            for part in parts {
                if !part.is_empty() {
                    // SAFETY: the record has room for all parts.
                    unsafe { dst.copy_from_nonoverlapping(part.as_ptr(), part.len()) };
                    dst = dst.wrapping_add(part.len());
                }
            }
        })
    }

    /// Has `fill` write a record's `len` bytes in place, from 8 bytes into a cache line. Returns false if there is no
    /// room yet.
    #[inline]
    pub fn write_with(&mut self, len: usize, fill: impl FnOnce(*mut u8)) -> bool {
        assert!(len <= Self::MAX_RECORD);
        let memory = &self.ring.memory;
        let lines = (STAMP + len).div_ceil(CACHE_LINE);
        self.tail.write(memory, lines as u64, |first_line| {
            // Stores would ask for their lines a few at a time. This makes a halo of 512 B faces a third faster.
            prefetch_to_write(memory.line(first_line + 1), (lines - 1) * CACHE_LINE);
            fill(memory.line(first_line).wrapping_add(STAMP));
            // A next record as long as this one looks at that line before it can be published.
            prefetch(memory.line((first_line + 2 * lines) % LINES));
        })
    }

    /// Starts taking the lines for a next record of `len` bytes out of the reader's cache, all but the one that it polls.
    /// A writer with time to spare calls this: it makes the next message of 8 to 32 KiB a fifth faster.
    #[inline]
    pub fn prepare(&self, len: usize) {
        let second_line = self.ring.memory.line(self.tail.line::<RingMemory>() + 1);
        prefetch_to_write(second_line, len / CACHE_LINE * CACHE_LINE);
    }

    /// Starts taking the lines that a burst of records of `len` bytes will soon reach out of the reader's cache. Otherwise
    /// the writer would wait for those of each record in turn.
    #[inline]
    pub fn prepare_burst(&self, len: usize) {
        /// The lines of short records are so far ahead, to have come by then, and to lie beyond what the reader fetches.
        const AHEAD: usize = 8;
        /// Taking more bytes would hold up a writer that sends no more.
        const MOST: usize = 8 << 10;
        let lines = (STAMP + len).div_ceil(CACHE_LINE);
        if lines > AHEAD {
            self.prepare(MOST.min(2 * len));
            return;
        }
        let first = (self.tail.line::<RingMemory>() + AHEAD) % LINES;
        prefetch_to_write(self.ring.memory.line(first), lines * CACHE_LINE);
    }

    #[inline]
    pub(crate) fn mailbox(&self) -> Mailbox<'_> {
        self.ring.memory.mailbox()
    }

    /// Lends the buffer at `address`, and returns what the reader needs to [read](RingPool::read) it.
    pub fn lend(&self, address: *const u8) -> RemoteBuffer {
        RemoteBuffer {
            loan: self.ring.pool.peers.lend(address, self.reader..self.reader + 1),
            ring_writer: self.ring.id.writer as u32,
            ring_index: self.ring.id.index as u32,
        }
    }

    /// Takes back all that has been lent. A thread that is reading finishes first. Another process may be stopped, so it
    /// isn't waited for, and finds out afterwards.
    #[cold]
    pub fn revoke_loans(&self) {
        let gate = self.ring.memory.gate();
        if self.ring.pool.peers.is_in_this_process(self.reader) {
            gate.close_after_visit();
        } else {
            gate.close_now();
        }
    }
}

/// A reader starts fetching the line that is so far ahead of the record that it takes.
const READ_AHEAD: usize = 3;

/// The reading end of a ring.
#[derive(Debug)]
pub struct RingReader {
    ring: HeldRing,
    head: Head,
}

impl RingReader {
    #[inline]
    pub(crate) fn mailbox(&self) -> Mailbox<'_> {
        self.ring.memory.mailbox()
    }

    /// Starts fetching the first line of the next record, in case that has been written.
    #[inline]
    pub fn prefetch(&self) {
        prefetch(self.ring.memory.line(self.head.line::<RingMemory>()));
    }

    /// Gives `take` the next record, if there is one, with up to a line of other bytes behind it.
    #[inline]
    pub fn read<T>(&mut self, take: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let memory = &self.ring.memory;
        self.head.read(memory, |first_line, lines| {
            // In a burst of short records, the later ones cross between the cores while this one is taken.
            for ahead in [1, READ_AHEAD] {
                prefetch(memory.line((first_line + ahead) % LINES));
            }
            let start = memory.line(first_line).wrapping_add(STAMP);
            let len = lines as usize * CACHE_LINE - STAMP;
            // SAFETY: the record's lines lie in the ring, and the writer leaves them alone until they are freed.
            take(unsafe { slice::from_raw_parts(start, len) })
        })
    }
}
