//! How frames travel. Headers and short host frames are *inline*: they are joined, and cut into *packets*.
//! Any other frame is cut into *pieces*. Unless UCX takes a GPU's memory, each piece of a device frame is
//! *staged*: it passes through a *slot* of pinned memory.

use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use allcomm_device::driver::Direction;
use allcomm_device::{CopyStream, Event, PinnedArray, Stream};
use allcomm_types::Result;

use crate::model::frame::Frame;
use crate::model::header::FrameInfo;
use crate::transport::channel::{Channel, RawBuffer};

/// A host frame of up to this many bytes travels in the packets, right after the header.
const MAX_INLINE: usize = 4096;

/// Whether a frame travels in packets, and not in pieces. Both ends must decide alike.
pub(crate) fn is_inline(frame: FrameInfo) -> bool {
    !frame.on_device && frame.size <= MAX_INLINE
}

/// The most bytes in a packet, which fits the buffers of UCX's TCP transport.
pub(crate) const PACKET: usize = 7168;

/// The most bytes in a piece. Both ends cut alike, because either may have to stage.
pub(crate) const PIECE: usize = 4 << 20;

/// A staged frame has two slots, so that one piece is on the bus while another is on the network.
pub(crate) const SLOTS: usize = 2;

pub(crate) fn pieces(frame: &Frame) -> impl Iterator<Item = RawBuffer> + use<> {
    let address = frame.address;
    let len = frame.len();
    let on_device = frame.is_on_device();
    (0..len).step_by(PIECE).map(move |at| RawBuffer {
        address: address + at,
        len: PIECE.min(len - at),
        on_device,
    })
}

/// Waits for the GPU without blocking the thread.
async fn wait_for(channel: &Channel, is_done: impl Fn() -> Result<bool>) -> Result<()> {
    poll_fn(|_| match is_done() {
        Ok(false) => {
            channel.awaits_gpu.store(true, Relaxed);
            Poll::Pending
        }
        done => Poll::Ready(done.map(drop)),
    })
    .await
}

/// Returns the slots for a frame that must be staged. For one that UCX takes as it is, this waits for its stream.
pub(crate) async fn prepare(channel: &Channel, frame: &Frame) -> Result<Option<Staging>> {
    let Some(stream) = &frame.stream else { return Ok(None) };
    if channel.direct.as_ref() != Some(stream.device()) {
        return Staging::new(stream, frame.len()).map(Some);
    }
    let event = Event::new(stream.device())?;
    event.record(stream)?;
    wait_for(channel, || event.is_done()).await?;
    // UCX must not be handed the result of enqueued work that has failed.
    stream.device().ledger().check(&[stream.raw()])?;
    Ok(None)
}

/// Overwrites a frame of at most one piece with as many `bytes`, after its stream's earlier work.
pub(crate) async fn fill(channel: &Channel, frame: &mut Frame, bytes: &[u8]) -> Result<()> {
    let len = frame.len();
    if len == 0 {
        return Ok(());
    }
    let Some(stream) = &frame.stream else {
        frame.as_mut_slice()?.copy_from_slice(bytes);
        return Ok(());
    };
    let mut staging = Staging::new(stream, len)?;
    staging.slots[0].copy_from_slice(bytes);
    let whole = RawBuffer { address: frame.address, len, on_device: true };
    // SAFETY: the piece is the whole frame, which outlives the slots, and UCX never sees them.
    unsafe { staging.copy(0, whole, Direction::Up) }?;
    staging.finish(channel).await
}

/// The slots of one frame, which its pieces use in turn, and the copies between the two.
pub(crate) struct Staging {
    copies: CopyStream<SLOTS>,
    slots: [PinnedArray<u8>; SLOTS],
}

impl Staging {
    /// Makes the slots for a frame of `len` bytes on `stream`.
    fn new(stream: &Stream, len: usize) -> Result<Self> {
        let slot =
            |len: usize| PinnedArray::uninitialized(stream.device().pinned_pool(), len.min(PIECE));
        let slots = [slot(len)?, slot(len.saturating_sub(PIECE))?];
        Ok(Self { copies: CopyStream::new(stream.clone())?, slots })
    }

    /// Returns the slot of piece `index`, once its last copy is done.
    pub async fn slot(&mut self, channel: &Channel, index: usize, len: usize) -> Result<RawBuffer> {
        wait_for(channel, || self.copies.is_done(index)).await?;
        Ok(RawBuffer::host(self.slots[index % SLOTS].as_mut_ptr(), len))
    }

    /// Waits for every copy.
    pub async fn finish(&self, channel: &Channel) -> Result<()> {
        for slot in 0..SLOTS {
            wait_for(channel, || self.copies.is_done(slot)).await?;
        }
        Ok(())
    }

    /// Enqueues the copy between piece `index` and its slot.
    ///
    /// # Safety
    /// The piece is part of a frame on this stream that outlives `self`, and UCX is not using the slot.
    pub unsafe fn copy(
        &mut self,
        index: usize,
        piece: RawBuffer,
        direction: Direction,
    ) -> Result<()> {
        let slot = self.slots[index % SLOTS][..piece.len].as_mut_ptr();
        let there = piece.address as *mut u8;
        let (src, dst) = if direction == Direction::Down { (there, slot) } else { (slot, there) };
        // SAFETY: both ranges have `piece.len` bytes, the caller keeps UCX out of the slot and the frame
        // alive, and dropping `self` waits for the copy.
        unsafe { self.copies.copy(index, direction, src, dst, piece.len) }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        for slot in 0..SLOTS {
            // A stream that fails has no work left.
            let _ = self.copies.wait(slot);
        }
    }
}
