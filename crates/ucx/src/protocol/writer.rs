//! Puts messages on the wire.

use std::sync::Arc;

use allcomm_device::driver::Direction;
use allcomm_types::Result;

use crate::model::frame::Frame;
use crate::model::header::{self, FrameInfo};
use crate::protocol::staging::{self, PACKET};
use crate::transport::channel::{Channel, RawBuffer, Tag};

/// UCX keeps whatever arrives unasked. So each time a sender has sent this many bytes, it waits until the
/// peer has asked for them, which bounds what a slow reader's UCX holds.
const WINDOW: usize = 4 << 20;

/// What the peer's UCX spends on keeping a transfer, however short: a whole receive buffer.
const OVERHEAD: usize = 8 << 10;

pub(crate) struct Writer {
    channel: Arc<Channel>,
    /// Headers and inline frames that have yet to be sent.
    pending: Vec<u8>,
    unacknowledged: usize,
}

impl Writer {
    pub fn new(channel: Arc<Channel>) -> Self {
        Self { channel, pending: Vec::new(), unacknowledged: 0 }
    }

    /// The frames must be kept until this ends, or the worker is dropped.
    pub async fn write(&mut self, frames: &[Frame]) -> Result<()> {
        let info = |frame: &Frame| FrameInfo { on_device: frame.is_on_device(), size: frame.len() };
        header::encode(Some(frames.iter().map(info)), &mut self.pending);
        for frame in frames.iter().filter(|frame| !frame.is_empty()) {
            let is_inline = staging::is_inline(info(frame));
            if is_inline {
                self.pending.extend(frame.as_slice::<u8>()?);
            }
            if !is_inline || self.pending.len() >= WINDOW {
                self.flush().await?;
            }
            if !is_inline {
                self.write_pieces(frame).await?;
            }
        }
        self.flush().await
    }

    /// Says that no more is coming, and waits until the peer's UCX has it all.
    pub async fn close(&mut self) -> Result<()> {
        header::encode(None::<std::iter::Empty<_>>, &mut self.pending);
        self.unacknowledged = 0;
        self.flush().await?;
        // SAFETY: UCX touches no memory for an empty buffer.
        unsafe { self.channel.send(Tag::CloseNotice, RawBuffer::EMPTY, true) }.await
    }

    /// # Safety
    /// The bytes stay valid and unchanged until this ends, or the worker is dropped.
    async unsafe fn send(&mut self, tag: Tag, bytes: RawBuffer) -> Result<()> {
        self.unacknowledged += bytes.len.max(OVERHEAD);
        let waits = self.unacknowledged > WINDOW;
        if waits {
            self.unacknowledged = 0;
        }
        // SAFETY: the caller keeps the bytes for the whole transfer.
        unsafe { self.channel.send(tag, bytes, waits) }.await
    }

    async fn flush(&mut self) -> Result<()> {
        for at in (0..self.pending.len()).step_by(PACKET) {
            let packet =
                RawBuffer::host(self.pending[at..].as_ptr(), PACKET.min(self.pending.len() - at));
            // SAFETY: the packet lies in `pending`, which `send` leaves alone, and `self` stays borrowed.
            unsafe { self.send(Tag::Packet, packet) }.await?;
        }
        self.pending.clear();
        Ok(())
    }

    async fn write_pieces(&mut self, frame: &Frame) -> Result<()> {
        let mut slots = staging::prepare(&self.channel, frame).await?;
        let mut coming = staging::pieces(frame).enumerate();
        for (index, mut piece) in staging::pieces(frame).enumerate() {
            // SAFETY: the frame and the slots outlive each transfer, and a slot is refilled after its send.
            unsafe {
                if let Some(slots) = &mut slots {
                    for (index, piece) in coming.by_ref().take(if index == 0 { 2 } else { 1 }) {
                        slots.copy(index, piece, Direction::Down)?;
                    }
                    piece = slots.slot(&self.channel, index, piece.len).await?;
                }
                self.send(Tag::Piece, piece).await?;
            }
        }
        Ok(())
    }
}
