//! One edge's part in an exchange: sending its payload through the lane, and receiving the neighbour's.
//!
//! Cells are packed straight into a lane's duplex, and unpacked straight from it, while the caller's fields are at hand.
//! Otherwise they go through the edge's buffers, and so does everything in a lane that has no duplex.

use allcomm_shm::duplex::Duplex;
use allcomm_types::{Error, ErrorKind, Result};

use super::fields::{Destination, EdgeCells};
use super::header::ExchangeHeader;
use super::lane::Lane;
use super::payload::Payload;
use crate::transport::comm::Comm;

const HEADER_BYTES: usize = ExchangeHeader::SIZE;

/// How far one edge has got in its halo's latest exchange.
pub(super) struct EdgeState {
    /// The index of the edge's lane among the communicator's.
    pub lane: usize,
    /// The exchange's sequence number in that lane.
    pub sequence: u32,
    pub outgoing: Payload,
    pub incoming: Payload,
    /// The number of incoming cells that have reached the fields. The rest of those that have come are in the buffer.
    pub delivered: usize,
    /// Whether the neighbour's latest header has [offered copies](ExchangeHeader::offers_copies).
    pub has_offer: bool,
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
        if lane.duplex.is_none() {
            // SAFETY: the caller has reserved the room, and `receive` reads only the pieces that have come.
            unsafe { self.incoming.receive_pieces(lane.peer, comm) }?;
        }
        Ok(())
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
    /// The `cells` are those of the outgoing payload and can be read. Without them, [`pack_rest`](Self::pack_rest) has run.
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
        let is_first = record.start == 0;
        if !duplex.write_with(is_first, HEADER_BYTES + bytes, fill) {
            return Ok(false);
        }
        outgoing.note_record(&record);
        if outgoing.is_over {
            lane.sequence_to_write = self.sequence.wrapping_add(1);
        }
        Ok(true)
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
        let peer = lane.peer;
        let mut check = |theirs: ExchangeHeader| {
            self.has_offer = theirs.offers_copies();
            if header.matches(theirs) {
                Ok(())
            } else {
                Err(out_of_step(peer, theirs, comm.rank, header))
            }
        };
        let incoming = &mut self.incoming;
        let has_piece = lane.duplex.is_none() && !incoming.is_over && incoming.test_piece()?;
        if has_piece {
            // SAFETY: pieces are tested in order, so the first has come, and it begins with an aligned header.
            check(unsafe { incoming.start().cast::<ExchangeHeader>().read() })?;
            if incoming.is_over {
                incoming.moved = incoming.len;
            }
        }
        if let Some(destination) = destination {
            let due = self.delivered..incoming.moved.min(destination.limit);
            if !due.is_empty() {
                self.delivered = due.end;
                let buffered = incoming.cell(due.start);
                // SAFETY: the caller lends the cells, and the values that have come and not been delivered are in the buffer.
                unsafe { destination.deliver(due, buffered) };
            }
        }

        let Some(duplex) = &mut lane.duplex else { return Ok(has_piece) };
        if incoming.is_over || lane.sequence_to_read != self.sequence {
            return Ok(false);
        }
        let record = incoming.next_record();
        let destination = match destination {
            Some(destination) if record.end <= destination.limit => Some(destination),
            Some(destination) if destination.leaves_early_records => return Ok(false),
            _ => None,
        };
        let bytes = record.len() * incoming.cell_size;
        let buffered = incoming.cell(record.start);
        let take = |contents: &[u8]| -> Result<()> {
            check(bytemuck::pod_read_unaligned(&contents[..HEADER_BYTES]))?;
            let src = contents[HEADER_BYTES..][..bytes].as_ptr();
            match destination {
                // SAFETY: the caller lends the cells, and the slice has a value for each.
                Some(destination) => unsafe { destination.deliver(record.clone(), src) },
                // SAFETY: `begin` has required room in the buffer for the whole payload, and the slice has that many bytes.
                None => unsafe { src.copy_to_nonoverlapping(buffered, bytes) },
            }
            Ok(())
        };
        let is_first = record.start == 0;
        let Some(taken) = duplex.read(is_first, HEADER_BYTES + bytes, take) else {
            return Ok(false);
        };
        taken?;
        if destination.is_some() {
            self.delivered = record.end;
        }
        incoming.note_record(&record);
        if incoming.is_over {
            lane.sequence_to_read = self.sequence.wrapping_add(1);
        }
        Ok(true)
    }

    /// The duplex in whose mailbox this edge is to read next, if it is.
    #[inline]
    pub fn awaited_mailbox<'a>(&self, lane: &'a Lane) -> Option<&'a Duplex> {
        let is_next = lane.sequence_to_read == self.sequence && self.incoming.moved == 0;
        lane.duplex.as_ref().filter(|_| is_next)
    }

    /// The bytes of the next record that it will receive.
    #[inline]
    pub fn next_record_bytes(&self) -> usize {
        HEADER_BYTES + self.incoming.next_record().len() * self.incoming.cell_size
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.outgoing.is_over && self.incoming.is_over
    }
}

#[cold]
fn out_of_step(peer: usize, theirs: ExchangeHeader, rank: usize, ours: ExchangeHeader) -> Error {
    let message = format!(
        "rank {peer} {theirs}, but rank {rank} {ours}; neighbours must make the same exchanges in the same order"
    );
    Error::new(ErrorKind::Mismatch, message).blaming([peer])
}
