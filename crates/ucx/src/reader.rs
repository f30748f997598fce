//! Takes messages off the wire.

use std::ops::Range;
use std::sync::Arc;

use allcomm_device::driver::Direction;
use allcomm_types::{Result, zeroed_vec};

use crate::frame::Frame;
use crate::header::{self, Entry, Limits, OPENING, malformed};
use crate::staging::{self, PACKET, PIECE, Stage};
use crate::wire::{Bytes, Tag, Wire};

/// After an error, it is not known where the next message starts.
pub(crate) struct Reader {
    wire: Arc<Wire>,
    limits: Limits,
    packet: Vec<u8>,
    unread: Range<usize>,
}

impl Reader {
    pub fn new(wire: Arc<Wire>, limits: Limits) -> Self {
        Self { wire, limits, packet: vec![0; PACKET], unread: 0..0 }
    }

    /// `None` if the peer is closing.
    pub async fn read_header(&mut self) -> Result<Option<Vec<Entry>>> {
        let (mut opening, limits) = ([0; OPENING], self.limits);
        self.read_exactly(&mut opening).await?;
        let Some((count, len)) = header::parse_opening(&opening, limits)? else { return Ok(None) };
        let mut table = zeroed_vec(len)?;
        self.read_exactly(&mut table).await?;
        header::parse_table(&table, count, limits).map(Some)
    }

    /// Reads the rest of a message into `frames`, which fit it, or with none skips it.
    pub async fn read_frames(
        &mut self,
        entries: &[Entry],
        mut frames: Option<&mut [Frame]>,
    ) -> Result<()> {
        for (index, &entry) in entries.iter().enumerate().filter(|(_, entry)| entry.size > 0) {
            match (frames.as_mut().map(|frames| &mut frames[index]), staging::is_short(entry)) {
                (Some(frame), true) if !frame.is_on_device() => {
                    self.read_exactly(frame.as_mut_slice()?).await?
                }
                (frame, true) => {
                    let mut bytes = vec![0; entry.size];
                    self.read_exactly(&mut bytes).await?;
                    if let Some(frame) = frame {
                        staging::fill(&self.wire, frame, &bytes).await?;
                    }
                }
                (Some(frame), false) => self.read_pieces(frame).await?,
                (None, false) => self.skip_pieces(entry.size).await?,
            }
        }
        Ok(())
    }

    async fn read_exactly(&mut self, mut bytes: &mut [u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.unread.is_empty() {
                let room = Bytes::host(self.packet.as_mut_ptr(), PACKET);
                // SAFETY: the packet is not touched meanwhile.
                self.unread = 0..unsafe { self.wire.receive(Tag::Packet, room) }.await?.min(PACKET);
            }
            let len = self.unread.len().min(bytes.len());
            let taken = bytes.split_off_mut(..len).expect("it is that long");
            taken.copy_from_slice(&self.packet[self.unread.start..][..len]);
            self.unread.start += len;
        }
        Ok(())
    }

    async unsafe fn read_piece(&self, piece: Bytes) -> Result<()> {
        // SAFETY: the callers' promise.
        match unsafe { self.wire.receive(Tag::Piece, piece) }.await? {
            len if len == piece.len => Ok(()),
            len => Err(malformed(format!("a piece of {} bytes has only {len}", piece.len))),
        }
    }

    async fn read_pieces(&self, frame: &mut Frame) -> Result<()> {
        let (wire, len) = (&*self.wire, frame.len());
        let mut stage =
            staging::prepare(wire, frame).await?.map(|it| Stage::new(it, len)).transpose()?;
        for (index, piece) in staging::pieces(frame.address, len, frame.is_on_device()).enumerate()
        {
            // SAFETY: the frame and the stage outlive each transfer, and a slot is refilled after its copy.
            unsafe {
                let Some(stage) = &mut stage else {
                    self.read_piece(piece).await?;
                    continue;
                };
                self.read_piece(stage.slot(wire, index, piece.len).await?).await?;
                stage.copy(index, piece, Direction::Up)?;
            }
        }
        if let Some(stage) = &mut stage {
            stage.slot(wire, 0, 0).await?;
            stage.slot(wire, 1, 0).await?;
        }
        Ok(())
    }

    async fn skip_pieces(&self, len: usize) -> Result<()> {
        let mut scratch = zeroed_vec::<u8>(len.min(PIECE))?;
        for piece in staging::pieces(0, len, false) {
            let room = Bytes::host(scratch.as_mut_ptr(), piece.len);
            // SAFETY: the scratch memory is long enough for any piece, and outlives the transfer.
            unsafe { self.read_piece(room) }.await?;
        }
        Ok(())
    }
}
