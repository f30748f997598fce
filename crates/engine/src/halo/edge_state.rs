//! One edge's part in an exchange: sending its payload through the lane, and receiving the neighbour's.
//!
//! Cells are packed straight into a lane's duplex, and unpacked straight from it, while the caller's fields are at hand.
//! Otherwise they go through the edge's buffers, and so does everything in a lane that has no duplex.
//!
//! A long payload whose caller leaves would be copied once more that way, from the buffer to the duplex. So it is packed on a
//! shelf in shared memory, if the neighbour has accepted those, and is unpacked from there.

use allcomm_shm::duplex::Duplex;
use allcomm_shm::shelves::{Preface, ShelfReader, ShelfWriter};
use allcomm_types::{Error, ErrorKind, Result};
use bytemuck::{Pod, Zeroable};

use super::fields::{Destination, EdgeCells};
use super::header::ExchangeHeader;
use super::lane::Lane;
use super::payload::Payload;
use crate::transport::comm::Comm;

const HEADER_BYTES: usize = ExchangeHeader::SIZE;

/// The first record of a long payload.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PrefaceRecord {
    header: ExchangeHeader,
    preface: Preface,
}

/// How far one edge has got in its halo's latest exchange.
pub(super) struct EdgeState {
    /// The index of the edge's lane among the communicator's.
    pub lane: usize,
    /// The exchange's sequence number in that lane.
    pub sequence: u32,
    pub outgoing: Payload,
    pub incoming: Payload,
    /// The number of incoming cells that have reached the fields. The rest of those that have come are in the buffer, or on
    /// a shelf.
    pub delivered: usize,
    /// Whether the neighbour's latest header has [offered copies](ExchangeHeader::offers_copies).
    pub has_offer: bool,
    /// The preface of the outgoing payload, if that is long.
    preface: Preface,
    own_shelves: ShelfWriter,
    their_shelves: ShelfReader,
}

impl EdgeState {
    pub fn new(lane: usize) -> Self {
        Self {
            lane,
            sequence: 0,
            outgoing: Payload::default(),
            incoming: Payload::default(),
            delivered: 0,
            has_offer: false,
            preface: Preface::default(),
            own_shelves: ShelfWriter::default(),
            their_shelves: ShelfReader::default(),
        }
    }

    /// Takes the lane's next sequence number, and if it has no duplex, starts to receive the neighbour's payload.
    ///
    /// # Safety
    /// Both payloads have been reset, to lengths for which room has been reserved.
    #[inline]
    pub unsafe fn begin(&mut self, lane: &mut Lane, comm: &Comm) -> Result<()> {
        self.sequence = lane.next_sequence();
        self.delivered = 0;
        self.preface = Preface::default();
        if lane.duplex.is_none() {
            // SAFETY: the caller has reserved the room, and `receive` reads only the pieces that have come.
            unsafe { self.incoming.receive_pieces(lane.peer, comm) }?;
        }
        Ok(())
    }

    /// Packs a long payload on a shelf if it can, and returns whether it has.
    ///
    /// # Safety
    /// The exchange has begun in a lane with a duplex, and has sent nothing. The `cells` are those of the outgoing payload and
    /// can be read.
    #[inline]
    pub unsafe fn try_shelve(&mut self, cells: EdgeCells) -> bool {
        let outgoing = &self.outgoing;
        if !outgoing.is_long() {
            return false;
        }
        let (preface, shelf) = self.own_shelves.next(outgoing.len * outgoing.cell_size);
        self.preface = preface;
        let Some(shelf) = shelf else { return false };
        // SAFETY: the caller lends the cells, and the shelf has room for them. It was last filled at least two exchanges ago.
        // The last exchange is over, so the neighbour had begun it, and is done with all before it.
        unsafe { cells.pack(0..outgoing.len, shelf) };
        true
    }

    /// Packs the cells that have yet to go into the buffer, and if the lane has no duplex, starts to send them.
    ///
    /// # Safety
    /// The exchange has begun, this is its first such call, and `cells` are those of the outgoing payload and can be read.
    pub unsafe fn pack_rest(
        &mut self,
        lane: &Lane,
        comm: &Comm,
        header: ExchangeHeader,
        cells: EdgeCells,
    ) -> Result<()> {
        let outgoing = &mut self.outgoing;
        // SAFETY: the caller lends the cells, and `begin` has required room for them all.
        unsafe { cells.pack(outgoing.moved..outgoing.len, outgoing.cell(outgoing.moved)) };
        if lane.duplex.is_none() {
            // SAFETY: the buffer is aligned, and begins with room for a header.
            unsafe { outgoing.start().cast::<ExchangeHeader>().write(header) };
            // SAFETY: with no duplex no cell had gone, so all are now packed. Nothing writes them until the exchange is over.
            unsafe { outgoing.send_pieces(lane.peer, comm) }?;
        }
        Ok(())
    }

    /// Sends one more record if it can, or tests one piece. Returns whether the payload has moved on.
    ///
    /// # Safety
    /// The `cells` are those of the outgoing payload and can be read. Without them, the payload is on a shelf, or
    /// [`pack_rest`](Self::pack_rest) has run.
    #[inline]
    pub unsafe fn send(
        &mut self,
        lane: &mut Lane,
        header: ExchangeHeader,
        cells: Option<EdgeCells>,
    ) -> Result<bool> {
        let outgoing = &mut self.outgoing;
        if outgoing.is_over {
            return Ok(false);
        }
        let Some(duplex) = &mut lane.duplex else { return outgoing.test_piece() };
        if lane.sequence_to_write != self.sequence {
            return Ok(false);
        }
        let has_sent = if outgoing.is_at_preface() {
            self.send_preface(duplex, header)
        } else {
            // SAFETY: the caller lends the cells, or has had them packed. They are in the buffer then, since a payload on a
            // shelf is over with its preface.
            unsafe { self.send_record(duplex, header, cells) }
        };
        if self.outgoing.is_over {
            lane.sequence_to_write = self.sequence.wrapping_add(1);
        }
        Ok(has_sent)
    }

    fn send_preface(&mut self, duplex: &mut Duplex, header: ExchangeHeader) -> bool {
        let record = PrefaceRecord { header, preface: self.preface };
        // SAFETY: the duplex hands over an aligned record of that size.
        let fill = |start: *mut u8| unsafe { start.cast::<PrefaceRecord>().write(record) };
        let has_sent = duplex.write_with(true, size_of::<PrefaceRecord>(), fill);
        if has_sent {
            self.outgoing.note_preface(self.preface);
        }
        has_sent
    }

    /// # Safety
    /// The `cells` are those of the outgoing payload and can be read. Without them, those that are left are in the buffer.
    #[inline]
    unsafe fn send_record(
        &mut self,
        duplex: &mut Duplex,
        header: ExchangeHeader,
        cells: Option<EdgeCells>,
    ) -> bool {
        let outgoing = &mut self.outgoing;
        let record = outgoing.next_record();
        let bytes = record.len() * outgoing.cell_size;
        let buffered = outgoing.cell(record.start);
        let fill = |start: *mut u8| {
            // SAFETY: the duplex hands over an aligned record with room for a header and these cells.
            unsafe { start.cast::<ExchangeHeader>().write(header) };
            let dst = start.wrapping_add(HEADER_BYTES);
            match cells {
                // SAFETY: the caller lends the cells, and the record has room for them.
                Some(cells) => unsafe { cells.pack(record.clone(), dst) },
                // SAFETY: the caller has had the cells packed into the buffer, and the record has room for them.
                None => unsafe { buffered.copy_to_nonoverlapping(dst, bytes) },
            }
        };
        let has_sent = duplex.write_with(!outgoing.has_begun, HEADER_BYTES + bytes, fill);
        if has_sent {
            outgoing.note_record(&record);
        }
        has_sent
    }

    /// Receives one more record if it can, or tests one piece. Returns whether the payload has moved on.
    ///
    /// With a `destination`, all that has come so far is delivered, up to its limit. It fails if the neighbour's header is not
    /// this `header`.
    ///
    /// # Safety
    /// The exchange has begun, and the `destination` has the incoming payload's cells, which can be read and written, and
    /// have the type of any reduction.
    #[inline]
    pub unsafe fn receive(
        &mut self,
        lane: &mut Lane,
        comm: &Comm,
        header: ExchangeHeader,
        destination: Option<Destination>,
    ) -> Result<bool> {
        let expected = Expected { header, peer: lane.peer, rank: comm.rank };
        let mut has_moved = false;
        if !self.incoming.is_over {
            has_moved = match &mut lane.duplex {
                None => self.receive_piece(expected)?,
                Some(_) if lane.sequence_to_read != self.sequence => false,
                Some(duplex) if self.incoming.is_at_preface() => {
                    self.receive_preface(duplex, expected)?
                }
                // SAFETY: the caller has begun the exchange, and lends the destination.
                Some(duplex) => unsafe { self.receive_record(duplex, expected, destination) }?,
            };
            if self.incoming.is_over {
                lane.sequence_to_read = self.sequence.wrapping_add(1);
            }
        }
        if let Some(destination) = destination {
            // SAFETY: the caller has begun the exchange, and lends the destination.
            unsafe { self.deliver_kept(destination) };
        }
        Ok(has_moved)
    }

    fn receive_piece(&mut self, expected: Expected) -> Result<bool> {
        let incoming = &mut self.incoming;
        if !incoming.test_piece()? {
            return Ok(false);
        }
        // SAFETY: pieces are tested in order, so the first has come, and it begins with an aligned header.
        let header = unsafe { incoming.start().cast::<ExchangeHeader>().read() };
        expected.check(header)?;
        self.has_offer = header.offers_copies();
        if incoming.is_over {
            incoming.moved = incoming.len;
        }
        Ok(true)
    }

    fn receive_preface(&mut self, duplex: &mut Duplex, expected: Expected) -> Result<bool> {
        let record = duplex.read(true, size_of::<PrefaceRecord>(), bytemuck::pod_read_unaligned);
        let Some(PrefaceRecord { header, preface }) = record else { return Ok(false) };
        expected.check(header)?;
        self.their_shelves.note(preface, self.incoming.len * self.incoming.cell_size);
        self.incoming.note_preface(preface);
        Ok(true)
    }

    /// # Safety
    /// The exchange has begun, and the `destination` is as [`receive`](Self::receive) needs it.
    #[inline]
    unsafe fn receive_record(
        &mut self,
        duplex: &mut Duplex,
        expected: Expected,
        destination: Option<Destination>,
    ) -> Result<bool> {
        let record = self.incoming.next_record();
        let destination = match destination {
            Some(destination) if record.end <= destination.limit => {
                // SAFETY: the caller has begun the exchange, and lends the destination.
                unsafe { self.deliver_kept(destination) };
                Some(destination)
            }
            Some(destination) if destination.leaves_early_records => return Ok(false),
            _ => None,
        };
        let incoming = &mut self.incoming;
        let bytes = record.len() * incoming.cell_size;
        let buffered = incoming.cell(record.start);
        let take = |contents: &[u8]| -> Result<()> {
            let header = bytemuck::pod_read_unaligned(&contents[..HEADER_BYTES]);
            expected.check(header)?;
            self.has_offer = header.offers_copies();
            let src = contents[HEADER_BYTES..][..bytes].as_ptr();
            match destination {
                // SAFETY: the caller lends the cells, and the slice has a value for each.
                Some(destination) => unsafe { destination.deliver(record.clone(), src) },
                // SAFETY: `begin` has required room in the buffer for the whole payload, and the slice has that many bytes.
                None => unsafe { src.copy_to_nonoverlapping(buffered, bytes) },
            }
            Ok(())
        };
        let Some(taken) = duplex.read(!incoming.has_begun, HEADER_BYTES + bytes, take) else {
            return Ok(false);
        };
        taken?;
        if destination.is_some() {
            self.delivered = record.end;
        }
        incoming.note_record(&record);
        Ok(true)
    }

    /// Delivers the values that are in the buffer or on a shelf, up to the `destination`'s limit.
    ///
    /// # Safety
    /// The exchange has begun, and the `destination` is as [`receive`](Self::receive) needs it.
    #[inline]
    unsafe fn deliver_kept(&mut self, destination: Destination) {
        let incoming = &mut self.incoming;
        let due = self.delivered..incoming.moved.min(destination.limit);
        if due.is_empty() {
            return;
        }
        self.delivered = due.end;
        // The latest preface is of an earlier payload, unless this one is long.
        let values = match self.their_shelves.latest().filter(|_| incoming.is_long()) {
            Some(shelf) => shelf.wrapping_add(due.start * incoming.cell_size),
            None => incoming.cell(due.start),
        };
        // SAFETY: the caller lends the cells, and the values that have come and not been delivered are there. The neighbour
        // leaves a shelf alone until this rank has begun the halo's next exchange.
        unsafe { destination.deliver(due, values) };
    }

    /// The duplex in whose mailbox all of the incoming payload is to come, if this edge reads there next.
    #[inline]
    pub fn awaited_mailbox<'a>(&self, lane: &'a Lane) -> Option<&'a Duplex> {
        let is_next = lane.sequence_to_read == self.sequence && self.incoming.fits_first_record();
        lane.duplex.as_ref().filter(|_| is_next)
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.outgoing.is_over && self.incoming.is_over
    }
}

/// The header that `rank` expects from `peer`.
#[derive(Clone, Copy)]
struct Expected {
    header: ExchangeHeader,
    peer: usize,
    rank: usize,
}

impl Expected {
    #[inline]
    fn check(self, theirs: ExchangeHeader) -> Result<()> {
        if self.header.matches(theirs) { Ok(()) } else { Err(self.out_of_step(theirs)) }
    }

    #[cold]
    fn out_of_step(self, theirs: ExchangeHeader) -> Error {
        let Self { header: ours, peer, rank } = self;
        let message = format!(
            "rank {peer} {theirs}, but rank {rank} {ours}; neighbours must make the same exchanges in the same order"
        );
        Error::new(ErrorKind::Mismatch, message).blaming([peer])
    }
}
