//! Takes messages off the wire.

use std::ops::Range;
use std::sync::Arc;

use allcomm_device::driver::Direction;
use allcomm_types::{Result, zeroed_vec};

use crate::model::frame::Frame;
use crate::model::header::{self, FrameInfo, Limits, PREFIX, malformed};
use crate::protocol::staging::{self, PACKET, PIECE};
use crate::transport::channel::{Channel, RawBuffer, Tag};

/// After an error, it is not known where the next message starts.
pub(crate) struct Reader {
    channel: Arc<Channel>,
    limits: Limits,
    packet: Vec<u8>,
    unread: Range<usize>,
}

impl Reader {
    pub fn new(channel: Arc<Channel>, limits: Limits) -> Self {
        Self { channel, limits, packet: vec![0; PACKET], unread: 0..0 }
    }

    /// `None` if the peer is closing.
    pub async fn read_header(&mut self) -> Result<Option<Vec<FrameInfo>>> {
        let mut prefix = [0; PREFIX];
        let limits = self.limits;
        self.read_exactly(&mut prefix).await?;
        let Some((count, len)) = header::parse_prefix(&prefix, limits)? else { return Ok(None) };
        let mut table = zeroed_vec(len)?;
        self.read_exactly(&mut table).await?;
        header::parse_table(&table, count, limits).map(Some)
    }

    /// Reads the rest of a message into `frames`, which fit it, or with none skips it.
    pub async fn read_frames(
        &mut self,
        infos: &[FrameInfo],
        mut frames: Option<&mut [Frame]>,
    ) -> Result<()> {
        for (index, &info) in infos.iter().enumerate().filter(|(_, info)| info.size > 0) {
            match (frames.as_mut().map(|frames| &mut frames[index]), staging::is_inline(info)) {
                (Some(frame), true) if !frame.is_on_device() => {
                    self.read_exactly(frame.as_mut_slice()?).await?;
                }
                (frame, true) => {
                    let mut bytes = vec![0; info.size];
                    self.read_exactly(&mut bytes).await?;
                    if let Some(frame) = frame {
                        staging::fill(&self.channel, frame, &bytes).await?;
                    }
                }
                (Some(frame), false) => self.read_pieces(frame).await?,
                (None, false) => self.skip_pieces(info.size).await?,
            }
        }
        Ok(())
    }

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
        match unsafe { self.channel.receive(Tag::Piece, piece) }.await? {
            len if len == piece.len => Ok(()),
            len => Err(malformed(format!("a piece of {} bytes has only {len}", piece.len))),
        }
    }

    async fn read_pieces(&self, frame: &mut Frame) -> Result<()> {
        let channel = &*self.channel;
        let mut slots = staging::prepare(channel, frame).await?;
        for (index, piece) in staging::pieces(frame).enumerate() {
            // SAFETY: the frame and the slots outlive each transfer, and a slot is refilled after its copy.
            unsafe {
                let Some(slots) = &mut slots else {
                    self.read_piece(piece).await?;
                    continue;
                };
                self.read_piece(slots.slot(channel, index, piece.len).await?).await?;
                slots.copy(index, piece, Direction::Up)?;
            }
        }
        if let Some(slots) = &slots {
            slots.finish(channel).await?;
        }
        Ok(())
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
