//! Puts messages on the wire.

use std::sync::Arc;

use allcomm_device::driver::Direction;
use allcomm_types::Result;

use crate::Frame;
use crate::header::{self, Entry};
use crate::staging::{self, PACKET, Stage};
use crate::wire::{Bytes, Tag, Wire};

/// UCX keeps whatever arrives unasked. So each time a sender has sent this many bytes, it waits until the
/// peer has asked for them, which bounds what a slow reader's UCX holds.
const WINDOW: usize = 4 << 20;

/// What the peer's UCX spends on keeping a transfer, however short: a whole receive buffer.
const OVERHEAD: usize = 8 << 10;

pub(crate) struct Writer {
    wire: Arc<Wire>,
    /// Headers and short frames that have yet to be sent.
    pending: Vec<u8>,
    unacknowledged: usize,
}

impl Writer {
    pub fn new(wire: Arc<Wire>) -> Self {
        Self { wire, pending: Vec::new(), unacknowledged: 0 }
    }

    /// The frames must be kept until this ends, or the worker is dropped.
    pub async fn write(&mut self, frames: &[Frame]) -> Result<()> {
        let entry = |frame: &Frame| Entry { on_device: frame.is_on_device(), size: frame.len() };
        header::encode(Some(frames.iter().map(entry)), &mut self.pending);
        for frame in frames.iter().filter(|frame| !frame.is_empty()) {
            let is_short = staging::is_short(entry(frame));
            if is_short {
                self.pending.extend(frame.as_slice::<u8>()?);
            }
            if !is_short || self.pending.len() >= WINDOW {
                self.flush().await?;
            }
            if !is_short {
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
        // SAFETY: there are no bytes.
        unsafe { self.wire.send(Tag::Goodbye, Bytes::host(std::ptr::dangling(), 0), true) }.await
    }

    async unsafe fn send(&mut self, tag: Tag, bytes: Bytes) -> Result<()> {
        self.unacknowledged += bytes.len.max(OVERHEAD);
        let waits = self.unacknowledged > WINDOW;
        if waits {
            self.unacknowledged = 0;
        }
        // SAFETY: the callers' promise.
        unsafe { self.wire.send(tag, bytes, waits) }.await
    }

    async fn flush(&mut self) -> Result<()> {
        for at in (0..self.pending.len()).step_by(PACKET) {
            let packet =
                Bytes::host(self.pending[at..].as_ptr(), PACKET.min(self.pending.len() - at));
            // SAFETY: `pending` is not changed meanwhile.
            unsafe { self.send(Tag::Packet, packet) }.await?;
        }
        self.pending.clear();
        Ok(())
    }

    async fn write_pieces(&mut self, frame: &Frame) -> Result<()> {
        let pieces = || staging::pieces(frame.address, frame.len(), frame.is_on_device());
        let mut stage = staging::prepare(&self.wire, frame)
            .await?
            .map(|it| Stage::new(it, frame.len()))
            .transpose()?;
        let mut coming = pieces().enumerate();
        for (index, mut piece) in pieces().enumerate() {
            // SAFETY: the frame and the stage outlive each transfer, and a slot is refilled after its send.
            unsafe {
                if let Some(stage) = &mut stage {
                    for (index, piece) in coming.by_ref().take(if index == 0 { 2 } else { 1 }) {
                        stage.copy(index, piece, Direction::Down)?;
                    }
                    piece = stage.slot(&self.wire, index, piece.len).await?;
                }
                self.send(Tag::Piece, piece).await?;
            }
        }
        Ok(())
    }
}
