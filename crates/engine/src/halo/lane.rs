//! The way between two neighbours that all their halos share, and one edge's traffic on it.
//!
//! A halo is checked when it is made, so nothing is matched: each exchange sends one *payload* each way, even an
//! empty one, and those arrive in the order of the exchanges. A payload starts with a [`Header`], which shows a
//! neighbour that is in another exchange.
//!
//! In a node a lane is a [`Duplex`], two rings that only exchanges read. Cells are packed straight into a ring and unpacked
//! straight from it, while the caller's fields are at hand. Otherwise they go through the edge's buffers, and so
//! does all between nodes. There every receive has room for the longest piece, whatever the neighbour sends.

use std::collections::VecDeque;
use std::ops::Range;

use allcomm_shm::duplex::Duplex;
use allcomm_types::{Error, Op, Result};
use bytemuck::{Pod, Zeroable};

use super::cells::{Cells, GHOSTS, OWNED};
use crate::transport::comm::{Comm, tags};
use crate::transport::interface::Transfer;

/// The bytes of cells in a record of a ring: the most, since 16 KiB was a tenth slower for faces of 32 KiB.
const RECORD: usize = 32 << 10;

/// The most bytes in a cell, which any record has room for.
pub(crate) const MAX_CELL: usize = RECORD / 2;

/// The bytes in a transfer. Each buffer takes at least this much address space.
const PIECE: usize = 512 << 10;

const HEADER: usize = size_of::<Header>();

/// What must be equal in two neighbours' exchanges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    /// The number of the call that made the halo.
    pub halo: u32,
    pub fields: u16,
    /// Zero for an exchange, and for its reverse one more than the operator.
    action: u8,
    flags: u8,
}

impl Header {
    /// The fields are on a GPU.
    const ON_GPU: u8 = 1;
    const CAPTURED: u8 = 2;
    /// No cells follow.
    const GREETS: u8 = 4;

    pub fn new(halo: u32, fields: u16, op: Option<Op>) -> Self {
        Self { halo, fields, action: op.map_or(0, |op| op as u8 + 1), flags: 0 }
    }

    pub fn on_gpu(self, is_captured: bool) -> Self {
        Self { flags: Self::ON_GPU | if is_captured { Self::CAPTURED } else { 0 }, ..self }
    }

    pub fn as_greeting(self) -> Self {
        Self { flags: self.flags | Self::GREETS, ..self }
    }

    pub fn is_on_gpu(self) -> bool {
        self.flags & Self::ON_GPU != 0
    }

    /// The fields whose cells follow it.
    #[inline]
    pub fn carried(self) -> u16 {
        if self.flags & Self::GREETS == 0 { self.fields } else { 0 }
    }

    #[inline]
    pub fn folds(self) -> bool {
        self.action != 0
    }

    /// The kinds of cell that are sent and received.
    #[inline]
    pub fn kinds(self) -> [usize; 2] {
        if self.action == 0 { [OWNED, GHOSTS] } else { [GHOSTS, OWNED] }
    }
}

impl std::fmt::Display for Header {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match Op::ALL.get(usize::from(self.action).wrapping_sub(1)) {
            None => f.write_str("exchanges")?,
            Some(op) => write!(f, "accumulates the {op} of")?,
        }
        let place = match self.flags & (Self::ON_GPU | Self::CAPTURED) {
            0 => "",
            Self::ON_GPU => " on the GPU",
            _ => " on the GPU, into a graph",
        };
        write!(f, " {} field(s) on the halo from call {}{place}", self.fields, self.halo)
    }
}

pub(super) struct Lane {
    pub peer: usize,
    pub rings: Option<Duplex>,
    /// Counts of exchanges, which wrap: begun, written whole to the ring, and read whole from it.
    pub begun: u32,
    written: u32,
    read: u32,
    /// Once the peer has left: why, and how many exchanges it will see through, if any.
    pub end: Option<(Error, Option<u32>)>,
}

impl Lane {
    pub fn new(peer: usize) -> Self {
        Self { peer, rings: None, begun: 0, written: 0, read: 0, end: None }
    }
}

/// Some cells of the caller's fields.
#[derive(Clone, Copy)]
pub(super) enum AtHand<'a> {
    Scattered(&'a Cells, &'a [*mut u8]),
    /// One after another from this address, each of this size.
    Packed(*mut u8, usize),
}

impl AtHand<'_> {
    /// As [`Cells::copy`].
    #[inline]
    unsafe fn copy<const PACKS: bool>(self, range: Range<usize>, packed: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Scattered(cells, fields) => cells.copy::<PACKS>(fields, range, packed),
                Self::Packed(start, size) => {
                    let own = start.add(range.start * size);
                    let (src, dst) = if PACKS { (own, packed) } else { (packed, own) };
                    src.copy_to_nonoverlapping(dst, range.len() * size);
                }
            }
        }
    }
}

/// One direction of an edge. Lengths count the cells of all fields.
#[derive(Default)]
pub(super) struct Payload {
    /// Only its capacity is used: a header, and then the cells.
    buffer: Vec<u64>,
    size: usize,
    pub len: usize,
    /// The cells that have gone or come.
    moved: usize,
    pub is_over: bool,
    transfers: VecDeque<Transfer>,
}

impl Payload {
    /// Makes room for so many `bytes` of cells. It is not under way.
    pub fn reserve(&mut self, bytes: usize, lane: &Lane) -> Result<()> {
        let pieces =
            if lane.rings.is_some() { 0 } else { bytes.saturating_add(HEADER).div_ceil(PIECE) };
        let words = bytes.saturating_add(HEADER).max(pieces.saturating_mul(PIECE)).div_ceil(8);
        let room =
            self.buffer.try_reserve_exact(words).and_then(|()| self.transfers.try_reserve(pieces));
        room.map_err(|error| Error::io("allocating a halo's buffers", error))
    }

    /// There is room for `len` cells of that `size`.
    #[inline]
    pub fn reset(&mut self, len: usize, size: usize) {
        self.len = len;
        self.size = size;
        self.moved = 0;
        self.is_over = false;
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.len * self.size
    }

    /// Where cell `index` lies in the buffer.
    #[inline]
    pub fn at(&mut self, index: usize) -> *mut u8 {
        self.buffer.as_mut_ptr().cast::<u8>().wrapping_add(HEADER + index * self.size)
    }

    #[inline]
    fn next_record(&self) -> Range<usize> {
        let most = if self.moved == 0 { Duplex::MAX_FIRST - HEADER } else { RECORD };
        let fits = (self.len - self.moved) * self.size <= most;
        self.moved..if fits { self.len } else { self.moved + most / self.size }
    }

    #[inline]
    fn note_record(&mut self, record: Range<usize>, wholes: &mut u32) {
        self.moved = record.end;
        self.is_over = record.end == self.len;
        *wholes = wholes.wrapping_add(self.is_over.into());
    }

    /// Stops using the buffer, or gives it up if MPI won't.
    pub fn withdraw(&mut self) {
        if let Some(held) = self.transfers.iter().find(|it| !it.withdraws_on_drop()) {
            held.keep_aside(Box::new(std::mem::take(&mut self.buffer)));
        }
        self.transfers.clear();
    }

    /// Returns whether a transfer has ended.
    fn test(&mut self) -> Result<bool> {
        let has_ended = self.transfers.front_mut().map_or(Ok(false), |transfer| transfer.test())?;
        if has_ended {
            self.transfers.pop_front();
            self.is_over = self.transfers.is_empty();
        }
        Ok(has_ended)
    }
}

impl Drop for Payload {
    fn drop(&mut self) {
        self.withdraw();
    }
}

/// One edge's part in an exchange.
///
/// The `unsafe` methods need cells at hand that are those of the payload, in fields that can be read, and for
/// receiving written.
#[derive(Default)]
pub(super) struct Flow {
    pub lane: usize,
    /// The exchanges on the lane before this one.
    turn: u32,
    pub out: Payload,
    pub incoming: Payload,
    /// The cells that have reached the fields.
    delivered: usize,
}

impl Flow {
    pub fn on(lane: usize) -> Self {
        Self { lane, ..Self::default() }
    }

    /// Takes its turn, after its payloads have been reset, and has MPI ready for the neighbour's.
    #[inline]
    pub fn begin(&mut self, lane: &mut Lane, comm: &Comm) -> Result<()> {
        self.turn = lane.begun;
        self.delivered = 0;
        lane.begun = lane.begun.wrapping_add(1);
        if lane.rings.is_none() {
            let start = self.incoming.at(0).wrapping_sub(HEADER);
            for at in (0..HEADER + self.incoming.bytes()).step_by(PIECE) {
                // SAFETY: the buffer holds whole pieces, no piece is longer, and it is kept until they end.
                let receiving =
                    unsafe { comm.receive(Some(lane.peer), tags::HALO, start.add(at), PIECE) }?;
                self.incoming.transfers.push_back(receiving);
            }
        }
        Ok(())
    }

    /// Packs what has not gone yet into the buffer, and between nodes sends it.
    pub unsafe fn pack(
        &mut self,
        lane: &Lane,
        comm: &Comm,
        header: Header,
        cells: AtHand,
    ) -> Result<()> {
        let out = &mut self.out;
        // SAFETY: the caller's promise, and the buffer has room and is kept until the transfers end.
        unsafe {
            cells.copy::<true>(out.moved..out.len, out.at(out.moved));
            let start = out.at(0).sub(HEADER);
            let bytes = HEADER + out.bytes();
            start.cast::<Header>().write(header);
            for at in (0..bytes).step_by(PIECE).filter(|_| lane.rings.is_none()) {
                out.transfers.push_back(comm.send(
                    lane.peer,
                    tags::HALO,
                    start.add(at),
                    PIECE.min(bytes - at),
                )?);
            }
        }
        Ok(())
    }

    /// Moves one more record or transfer out if it can, and returns whether it has.
    #[inline]
    pub unsafe fn send(
        &mut self,
        lane: &mut Lane,
        header: Header,
        at_hand: Option<AtHand>,
    ) -> Result<bool> {
        let out = &mut self.out;
        let rings = match &mut lane.rings {
            _ if out.is_over => return Ok(false),
            None => return out.test(),
            Some(_) if lane.written != self.turn => return Ok(false),
            Some(rings) => rings,
        };
        let record = out.next_record();
        let bytes = record.len() * out.size;
        let packed = out.at(record.start);
        // SAFETY: the record is aligned and has room. With no cells at hand, they have been packed.
        let has_room = rings.write_with(record.start == 0, HEADER + bytes, |start| unsafe {
            start.cast::<Header>().write(header);
            match at_hand {
                Some(cells) => cells.copy::<true>(record.clone(), start.add(HEADER)),
                None => packed.copy_to_nonoverlapping(start.add(HEADER), bytes),
            }
        });
        if has_room {
            out.note_record(record, &mut lane.written);
        }
        Ok(has_room)
    }

    /// Takes one more record or transfer in if it can, and returns whether it has. The inner error is the header of
    /// a neighbour that is in another exchange.
    #[inline]
    pub unsafe fn receive(
        &mut self,
        lane: &mut Lane,
        header: Header,
        at_hand: Option<AtHand>,
    ) -> Result<Result<bool, Header>> {
        let incoming = &mut self.incoming;
        let mut has_moved = false;
        if lane.rings.is_none() && !incoming.is_over && incoming.test()? {
            // SAFETY: the first piece has come.
            let theirs = unsafe { incoming.at(0).sub(HEADER).cast::<Header>().read() };
            if theirs != header {
                return Ok(Err(theirs));
            }
            incoming.moved = if incoming.is_over { incoming.len } else { 0 };
            has_moved = true;
        }
        if let Some(cells) = at_hand.filter(|_| self.delivered < incoming.moved) {
            // SAFETY: the caller's promise, and those cells have come into the buffer.
            unsafe {
                cells.copy::<false>(self.delivered..incoming.moved, incoming.at(self.delivered));
            };
            self.delivered = incoming.moved;
        }
        let Some(rings) =
            lane.rings.as_mut().filter(|_| !incoming.is_over && lane.read == self.turn)
        else {
            return Ok(Ok(has_moved));
        };
        let record = incoming.next_record();
        let size = incoming.size;
        let take = |bytes: &[u8]| {
            let theirs = bytemuck::pod_read_unaligned(&bytes[..HEADER]);
            if theirs != header {
                return Err(theirs);
            }
            let packed = &bytes[HEADER..][..record.len() * size];
            // SAFETY: the caller's promise, the buffer has room, and the record is only read.
            unsafe {
                match at_hand {
                    Some(cells) => cells.copy::<false>(record.clone(), packed.as_ptr().cast_mut()),
                    None => incoming
                        .at(record.start)
                        .copy_from_nonoverlapping(packed.as_ptr(), packed.len()),
                }
            }
            Ok(())
        };
        Ok(rings.read(record.start == 0, HEADER + record.len() * size, take).transpose().map(
            |taken| {
                if taken.is_some() {
                    self.delivered = if at_hand.is_some() { record.end } else { self.delivered };
                    incoming.note_record(record, &mut lane.read);
                }
                taken.is_some()
            },
        ))
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.out.is_over && self.incoming.is_over
    }

    /// Why it never will be, if the neighbour has left without this exchange.
    #[inline]
    pub fn departure<'a>(&self, lane: &'a Lane) -> Option<&'a Error> {
        let (cause, begun) = lane.end.as_ref()?;
        begun.is_none_or(|begun| begun.wrapping_sub(self.turn) as i32 <= 0).then_some(cause)
    }
}
