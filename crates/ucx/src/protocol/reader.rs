//! Takes messages off the wire.

use std::ops::Range;
use std::sync::Arc;

use allcomm_device::driver::Direction;
use allcomm_types::{Result, zeroed_vec};

use crate::model::frame::Frame;
use crate::model::header::{self, FrameInfo, Limits, PREFIX_BYTES, malformed};
use crate::protocol::staging::{self, PACKET, PIECE};
use crate::transport::channel::{Channel, RawBuffer, Tag};

/// Reads one message after the other. After an error, it is not known where the next starts.
pub(crate) struct Reader {
    channel: Arc<Channel>,
    limits: Limits,
    /// The packet that was received last.
    packet: Vec<u8>,
    /// The bytes of that which have yet to be read.
    unread: Range<usize>,
}

impl Reader {
    pub fn new(channel: Arc<Channel>, limits: Limits) -> Self {
        Self { channel, limits, packet: vec![0; PACKET], unread: 0..0 }
    }

    /// Returns what the next header says of its frames, or `None` if the peer is closing.
    pub async fn read_header(&mut self) -> Result<Option<Vec<FrameInfo>>> {
        let mut prefix = [0; PREFIX_BYTES];
        let limits = self.limits;
        self.read_exactly(&mut prefix).await?;
        let Some(count) = header::parse_prefix(&prefix, limits)? else { return Ok(None) };
        let mut table = zeroed_vec(header::table_bytes(count))?;
        self.read_exactly(&mut table).await?;
        header::parse_table(&table, count, limits).map(Some)
    }

    /// Reads the rest of a message into `frames`, which fit it, or with none skips it.
    pub async fn read_frames(
        &mut self,
        infos: &[FrameInfo],
        mut frames: Option<&mut [Frame]>,
    ) -> Result<()> {
        for (index, &info) in infos.iter().enumerate() {
            if info.size == 0 {
                continue;
            }
            let frame = frames.as_mut().map(|frames| &mut frames[index]);
            match frame {
                _ if staging::is_inline(info) => self.read_inline(info.size, frame).await?,
                Some(frame) => self.read_pieces(frame).await?,
                None => self.skip_pieces(info.size).await?,
            }
        }
        Ok(())
    }

    /// Reads `size` bytes from the packets into `frame`, or with none skips them.
    async fn read_inline(&mut self, size: usize, frame: Option<&mut Frame>) -> Result<()> {
        match frame {
            Some(frame) if !frame.is_on_device() => self.read_exactly(frame.as_mut_slice()?).await,
            Some(frame) => {
                let mut bytes = vec![0; size];
                self.read_exactly(&mut bytes).await?;
                staging::fill(&self.channel, frame, &bytes).await
            }
            None => self.read_exactly(&mut vec![0; size]).await,
        }
    }

    /// Fills `bytes` from the packets.
    async fn read_exactly(&mut self, mut bytes: &mut [u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.unread.is_empty() {
                let room = RawBuffer::host(self.packet.as_mut_ptr(), PACKET);
                // SAFETY: the packet has `PACKET` bytes, and `self` stays borrowed until the transfer ends.
                let len = unsafe { self.channel.receive(Tag::Packet, room) }.await?;
                self.unread = 0..len.min(PACKET);
            }
            let len = self.unread.len().min(bytes.len());
            let taken = bytes.split_off_mut(..len).expect("it is that long");
            taken.copy_from_slice(&self.packet[self.unread.start..][..len]);
            self.unread.start += len;
        }
        Ok(())
    }

    /// # Safety
    /// The piece stays valid and otherwise unused until this ends, or the worker is dropped.
    async unsafe fn read_piece(&self, piece: RawBuffer) -> Result<()> {
        // SAFETY: the caller lends the piece for the whole transfer.
        let len = unsafe { self.channel.receive(Tag::Piece, piece) }.await?;
        if len != piece.len {
            return Err(malformed(format!("a piece of {} bytes has only {len}", piece.len)));
        }
        Ok(())
    }

    async fn read_pieces(&self, frame: &mut Frame) -> Result<()> {
        let channel = &*self.channel;
        let Some(mut slots) = staging::prepare(channel, frame).await? else {
            for piece in staging::pieces(frame) {
                // SAFETY: the piece is part of the frame, which stays borrowed until the transfer ends.
                unsafe { self.read_piece(piece) }.await?;
            }
            return Ok(());
        };
        for (index, piece) in staging::pieces(frame).enumerate() {
            let slot = slots.slot(channel, index, piece.len).await?;
            // SAFETY: the slot outlives the transfer, and its last copy is done.
            unsafe { self.read_piece(slot) }.await?;
            // SAFETY: the piece is part of the frame, which outlives the slots, and UCX has done with the slot.
            unsafe { slots.copy(index, piece, Direction::Up) }?;
        }
        slots.finish(channel).await
    }

    async fn skip_pieces(&self, len: usize) -> Result<()> {
        let mut scratch = zeroed_vec::<u8>(len.min(PIECE))?;
        for at in (0..len).step_by(PIECE) {
            let room = RawBuffer::host(scratch.as_mut_ptr(), PIECE.min(len - at));
            // SAFETY: the scratch memory is long enough for any piece, and outlives the transfer.
            unsafe { self.read_piece(room) }.await?;
        }
        Ok(())
    }
}
