//! Puts messages on the wire.

use std::sync::Arc;

use allcomm_device::driver::Direction;
use allcomm_types::Result;

use crate::model::frame::Frame;
use crate::model::header::{self, FrameInfo};
use crate::protocol::staging::{self, PACKET, SLOTS};
use crate::transport::channel::{Channel, RawBuffer, SendMode, Tag};

/// UCX keeps whatever arrives unasked. So each time a sender has sent this many bytes, it waits until the
/// peer has asked for them, which bounds what a slow reader's UCX holds.
const WINDOW: usize = 4 << 20;

/// What the peer's UCX spends on keeping a transfer, however short: a whole receive buffer.
const OVERHEAD: usize = 8 << 10;

/// Writes one message after the other.
pub(crate) struct Writer {
    channel: Arc<Channel>,
    /// Headers and inline frames that have yet to be sent.
    pending: Vec<u8>,
    /// The bytes that have been sent in this [`WINDOW`].
    unacknowledged: usize,
}

impl Writer {
    pub fn new(channel: Arc<Channel>) -> Self {
        Self { channel, pending: Vec::new(), unacknowledged: 0 }
    }

    /// Writes a message. The frames must be kept until this ends, or the worker is dropped.
    pub async fn write(&mut self, frames: &[Frame]) -> Result<()> {
        let info = |frame: &Frame| FrameInfo { on_device: frame.is_on_device(), size: frame.len() };
        header::encode_message(frames.iter().map(info), &mut self.pending);
        for frame in frames.iter().filter(|frame| !frame.is_empty()) {
            if staging::is_inline(info(frame)) {
                self.pending.extend(frame.as_slice::<u8>()?);
                if self.pending.len() >= WINDOW {
                    self.flush().await?;
                }
            } else {
                self.flush().await?;
                self.write_pieces(frame).await?;
            }
        }
        self.flush().await
    }

    /// Says that no more is coming, and waits until the peer's UCX has it all.
    pub async fn close(&mut self) -> Result<()> {
        header::encode_closing(&mut self.pending);
        self.unacknowledged = 0;
        self.flush().await?;
        // SAFETY: UCX touches no memory for an empty buffer.
        unsafe { self.channel.send(Tag::CloseNotice, RawBuffer::EMPTY, SendMode::Synchronous) }
            .await
    }

    /// # Safety
    /// The bytes stay valid and unchanged until this ends, or the worker is dropped.
    async unsafe fn send(&mut self, tag: Tag, bytes: RawBuffer) -> Result<()> {
        self.unacknowledged += bytes.len.max(OVERHEAD);
        let mut mode = SendMode::Standard;
        if self.unacknowledged > WINDOW {
            self.unacknowledged = 0;
            mode = SendMode::Synchronous;
        }
        // SAFETY: the caller keeps the bytes for the whole transfer.
        unsafe { self.channel.send(tag, bytes, mode) }.await
    }

    /// Sends what is pending, in packets.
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
        let Some(mut slots) = staging::prepare(&self.channel, frame).await? else {
            for piece in staging::pieces(frame) {
                // SAFETY: the piece is part of the frame, which is kept until the transfer ends.
                unsafe { self.send(Tag::Piece, piece) }.await?;
            }
            return Ok(());
        };
        let mut to_download = staging::pieces(frame).enumerate();
        for (index, piece) in staging::pieces(frame).enumerate() {
            // Both slots are free at first, and later the one whose piece was sent last.
            let free_slots = if index == 0 { SLOTS } else { 1 };
            for (later_index, later_piece) in to_download.by_ref().take(free_slots) {
                // SAFETY: the piece is part of the frame, which outlives the slots, and its slot is free.
                unsafe { slots.copy(later_index, later_piece, Direction::Down) }?;
            }
            let slot = slots.slot(&self.channel, index, piece.len).await?;
            // SAFETY: the slot outlives the transfer, and is refilled only after it.
            unsafe { self.send(Tag::Piece, slot) }.await?;
        }
        Ok(())
    }
}
