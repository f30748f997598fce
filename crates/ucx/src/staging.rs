//! How a frame is cut into pieces, and the pinned memory that a device frame's pass through.

use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use allcomm_device::driver::Direction;
use allcomm_device::{Event, PinnedArray, Stream};
use allcomm_types::Result;

use crate::Frame;
use crate::header::Entry;
use crate::wire::{Bytes, Wire};

/// A host frame of up to this many bytes travels in the packets, right after the header.
const SHORT: usize = 4096;

/// Whether a frame travels in packets, and not in pieces. Both ends must decide alike.
pub(crate) fn is_short(frame: Entry) -> bool {
    !frame.on_device && frame.size <= SHORT
}

/// The most bytes in a packet, which fits the buffers of UCX's TCP transport.
pub(crate) const PACKET: usize = 7168;

/// Both ends cut alike, because either may have to stage.
pub(crate) const PIECE: usize = 4 << 20;

pub(crate) fn pieces(address: usize, len: usize, on_device: bool) -> impl Iterator<Item = Bytes> {
    (0..len).step_by(PIECE).map(move |at| Bytes {
        address: address + at,
        len: PIECE.min(len - at),
        on_device,
    })
}

/// Waits for a mark without blocking the thread.
pub(crate) async fn reach(wire: &Wire, mark: &Event) -> Result<()> {
    poll_fn(|_| match mark.is_done() {
        Ok(false) => {
            wire.awaits_gpu.store(true, Relaxed);
            Poll::Pending
        }
        done => Poll::Ready(done.map(drop)),
    })
    .await
}

/// The stream of a frame that must be staged. For one that UCX takes as it is, waits for its stream.
pub(crate) async fn prepare<'a>(wire: &Wire, frame: &'a Frame) -> Result<Option<&'a Stream>> {
    let Some(stream) = &frame.stream else { return Ok(None) };
    if wire.direct.as_ref() != Some(stream.device()) {
        return Ok(Some(stream));
    }
    let mark = Event::new(stream.device())?;
    mark.record(stream)?;
    reach(wire, &mark).await.map(|()| None)
}

/// Overwrites a frame of at most one piece with as many `bytes`, after its stream's earlier work.
pub(crate) async fn fill(wire: &Wire, frame: &mut Frame, bytes: &[u8]) -> Result<()> {
    let len = frame.len();
    let stream = match &frame.stream {
        _ if len == 0 => return Ok(()),
        None => return frame.as_mut_slice().map(|room| room.copy_from_slice(bytes)),
        Some(stream) => stream,
    };
    let mut stage = Stage::new(stream, len)?;
    stage.slots[0].0.copy_from_slice(bytes);
    // SAFETY: the piece is the whole frame, which outlives the stage, and UCX never sees the slot.
    unsafe {
        stage.copy(0, Bytes { address: frame.address, len, on_device: true }, Direction::Up)
    }?;
    stage.slot(wire, 0, 0).await.map(drop)
}

/// Two slots, so that one piece is on the bus while another is on the network.
pub(crate) struct Stage {
    stream: Stream,
    slots: [(PinnedArray<u8>, Event); 2],
}

impl Stage {
    /// For a frame of `len` bytes on `stream`.
    pub fn new(stream: &Stream, len: usize) -> Result<Self> {
        let device = stream.device();
        let slot = |len: usize| {
            Ok((
                PinnedArray::uninitialized(device.pinned_pool(), len.min(PIECE))?,
                Event::new(device)?,
            ))
        };
        Ok(Self { stream: stream.clone(), slots: [slot(len)?, slot(len.saturating_sub(PIECE))?] })
    }

    /// The slot of piece `index`, once its last copy is done.
    pub async fn slot(&mut self, wire: &Wire, index: usize, len: usize) -> Result<Bytes> {
        let (memory, mark) = &mut self.slots[index % 2];
        reach(wire, mark).await.map(|()| Bytes::host(memory.as_mut_ptr(), len))
    }

    /// Enqueues the copy between piece `index` and its slot.
    ///
    /// # Safety
    /// The piece is part of a frame on this stream, and UCX is not using the slot.
    pub unsafe fn copy(&mut self, index: usize, piece: Bytes, direction: Direction) -> Result<()> {
        let (memory, mark) = &mut self.slots[index % 2];
        let (slot, there) = (memory[..piece.len].as_mut_ptr(), piece.address as *mut u8);
        let (src, dst) = if direction == Direction::Down { (there, slot) } else { (slot, there) };
        // SAFETY: the caller's promise, and dropping the stage waits for the copy.
        unsafe { self.stream.copy(direction, src, dst, piece.len) }?;
        mark.record(&self.stream).inspect_err(|_| drop(self.stream.synchronize()))
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        // A stream that fails has no work left.
        self.slots.iter().for_each(|(_, mark)| drop(mark.synchronize()));
    }
}
