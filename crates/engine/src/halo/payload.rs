//! One direction of an edge: how far its payload has got, and the buffer that the payload may pass through.

use std::collections::VecDeque;
use std::ops::Range;

use allcomm_shm::duplex::Duplex;
use allcomm_shm::shelves::Preface;
use allcomm_types::{Error, HostScratch, Result};

use super::header::ExchangeHeader;
use super::lane::Lane;
use crate::transport::comm::{Comm, tags};
use crate::transport::interface::Transfer;

/// The most bytes of cells in a record. It is the ring's maximum. Records of 16 KiB were 10% slower on faces of 32 KiB.
const RECORD_BYTES: usize = 32 << 10;

/// The most bytes in a cell. Any record has room for one such cell.
pub(super) const MAX_CELL: usize = RECORD_BYTES / 2;

/// The most bytes in a piece. The buffer for a lane with no duplex takes at least this much address space.
const PIECE_BYTES: usize = 512 << 10;

/// A payload of at least so many bytes is *long*: in a duplex it begins with a preface, and may then lie on a shelf. That is
/// twice what a ring holds, so the neighbour has seen any offer of shelves by the time that the payload has gone.
const LONG_BYTES: usize = 512 << 10;

/// The payload that an edge is sending or receiving. Its lengths and positions count the cells of all fields.
#[derive(Default)]
pub(super) struct Payload {
    /// Room for a header and then the cells.
    buffer: HostScratch,
    pub cell_size: usize,
    pub len: usize,
    /// The number of cells that have gone or come.
    pub moved: usize,
    pub is_over: bool,
    /// Whether a record has gone or come, so that any others go through the ring.
    pub has_begun: bool,
    /// The pieces that are under way, oldest first.
    transfers: VecDeque<Transfer>,
}

impl Payload {
    /// Makes room for so many `bytes` of cells. The payload must not be under way.
    pub fn reserve(&mut self, bytes: usize, lane: &Lane) -> Result<()> {
        let mut room = bytes.saturating_add(ExchangeHeader::SIZE);
        let mut pieces = 0;
        if lane.duplex.is_none() {
            // Every receive has room for a whole piece, so a neighbour that is in another exchange can't overrun it.
            pieces = room.div_ceil(PIECE_BYTES);
            room = pieces.saturating_mul(PIECE_BYTES);
        }
        let failed = |error| Error::io("allocating a halo's buffers", error);
        self.buffer.try_reserve(room).map_err(failed)?;
        self.transfers.try_reserve(pieces).map_err(failed)
    }

    /// Begins a payload of `len` cells, for which room has been [reserved](Self::reserve).
    #[inline]
    pub fn reset(&mut self, len: usize, cell_size: usize) {
        self.len = len;
        self.cell_size = cell_size;
        self.moved = 0;
        self.is_over = false;
        self.has_begun = false;
    }

    /// The start of the buffer, where the header lies.
    #[inline]
    pub fn start(&mut self) -> *mut u8 {
        self.buffer.as_mut_ptr()
    }

    /// Where the cell at `position` lies in the buffer.
    #[inline]
    pub fn cell(&mut self, position: usize) -> *mut u8 {
        self.start().wrapping_add(ExchangeHeader::SIZE + position * self.cell_size)
    }

    /// The bytes of the header and all cells.
    #[inline]
    pub fn bytes(&self) -> usize {
        ExchangeHeader::SIZE + self.len * self.cell_size
    }

    /// Whether it is [long](LONG_BYTES).
    #[inline]
    pub fn is_long(&self) -> bool {
        self.len * self.cell_size >= LONG_BYTES
    }

    /// Whether its next record in a duplex is a preface, which has no cells.
    #[inline]
    pub fn is_at_preface(&self) -> bool {
        !self.has_begun && self.is_long()
    }

    /// Whether all of it goes in its first record, through a duplex's mailbox.
    #[inline]
    pub fn fits_first_record(&self) -> bool {
        ExchangeHeader::SIZE + self.len * self.cell_size <= Duplex::MAX_FIRST
    }

    /// The positions of the cells in the next record. Both ends cut a payload alike.
    #[inline]
    pub fn next_record(&self) -> Range<usize> {
        let room =
            if self.has_begun { RECORD_BYTES } else { Duplex::MAX_FIRST - ExchangeHeader::SIZE };
        if (self.len - self.moved) * self.cell_size <= room {
            self.moved..self.len
        } else {
            self.moved..self.moved + room / self.cell_size
        }
    }

    /// Notes that the cells of a `record` have gone or come.
    #[inline]
    pub fn note_record(&mut self, record: &Range<usize>) {
        self.moved = record.end;
        self.is_over = record.end == self.len;
        self.has_begun = true;
    }

    /// Notes that its `preface` has gone or come, and with that any cells that are on a shelf.
    pub fn note_preface(&mut self, preface: Preface) {
        self.note_record(&(0..if preface.is_shelved() { self.len } else { 0 }));
    }

    /// Starts to receive all pieces into the buffer.
    ///
    /// # Safety
    /// Room has been reserved for a lane with no duplex, and the buffer is left alone until the pieces have come.
    pub unsafe fn receive_pieces(&mut self, from: usize, comm: &Comm) -> Result<()> {
        for offset in (0..self.bytes()).step_by(PIECE_BYTES) {
            let dst = self.start().wrapping_add(offset);
            // SAFETY: the caller has reserved whole pieces, no rank sends a longer one, and `withdraw` keeps the buffer for
            // as long as the transport holds it.
            let transfer = unsafe { comm.receive(Some(from), tags::HALO, dst, PIECE_BYTES) }?;
            self.transfers.push_back(transfer);
        }
        Ok(())
    }

    /// Starts to send all pieces from the buffer.
    ///
    /// # Safety
    /// The buffer holds the header and all cells, and is left alone until the pieces have gone.
    pub unsafe fn send_pieces(&mut self, to: usize, comm: &Comm) -> Result<()> {
        let bytes = self.bytes();
        for offset in (0..bytes).step_by(PIECE_BYTES) {
            let src = self.start().wrapping_add(offset);
            let len = PIECE_BYTES.min(bytes - offset);
            // SAFETY: the caller has filled the buffer and won't change it, and `withdraw` keeps it for as long as the
            // transport holds it.
            let transfer = unsafe { comm.send(to, tags::HALO, src, len) }?;
            self.transfers.push_back(transfer);
        }
        Ok(())
    }

    /// Tests the oldest piece under way, and returns whether it has completed.
    pub fn test_piece(&mut self) -> Result<bool> {
        let Some(oldest) = self.transfers.front_mut() else { return Ok(false) };
        if !oldest.test()? {
            return Ok(false);
        }
        self.transfers.pop_front();
        self.is_over = self.transfers.is_empty();
        Ok(true)
    }

    /// Drops the pieces under way. If the transport won't let go of the buffer, it gets to keep it.
    pub fn withdraw(&mut self) {
        if let Some(held) = self.transfers.iter().find(|transfer| !transfer.withdraws_on_drop()) {
            held.keep_aside(Box::new(std::mem::take(&mut self.buffer)));
        }
        self.transfers.clear();
    }
}

impl Drop for Payload {
    fn drop(&mut self) {
        self.withdraw();
    }
}
