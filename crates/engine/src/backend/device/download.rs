//! Brings the terms of an exact sum to the host. Pieces land in two slots by turns, so that one is copied while the
//! one before is added.

use std::slice;

use allcomm_device::driver::Direction;
use allcomm_device::{CopyStream, Device, Pinned};
use allcomm_reduce::exact::{Accumulator, Adder, Terms};
use allcomm_types::Result;

use crate::model::buffer::Raw;

/// The bytes of an array that come at a time, so that a copy's fixed cost of some microseconds is small beside the time to
/// add them.
const PIECE: usize = 1 << 20;

#[derive(Debug)]
pub(crate) struct DownloadBuffer {
    copies: CopyStream<2>,
    /// Each slot has room for a piece of `x` and one of `y`.
    memory: Pinned,
}

impl DownloadBuffer {
    pub fn new(device: &Device) -> Result<Self> {
        let copies = CopyStream::new(device.new_stream()?)?;
        Ok(Self { copies, memory: Pinned::new(device, 4 * PIECE)? })
    }

    pub fn size(&self) -> usize {
        self.memory.size()
    }

    /// Adds the elements of `x`, or their products with those of `y`. No copy outlives the call.
    ///
    /// # Safety
    /// They are equally long arrays of `f64` on this device, which nothing writes.
    pub unsafe fn add(
        &self,
        total: &mut Accumulator,
        adder: &Adder,
        x: Raw,
        y: Option<Raw>,
    ) -> Result<()> {
        // A dot product of an array with itself, as in a norm, copies it once.
        let arrays = [Some(x.address), y.map(|y| y.address).filter(|&y| y != x.address)];
        let bytes = x.len * size_of::<f64>();
        let len = |piece: usize| bytes.saturating_sub(piece * PIECE).min(PIECE);
        let slot = |piece: usize, array| {
            self.memory.as_ptr().wrapping_add((piece % 2 * 2 + array) * PIECE)
        };
        let start = |piece: usize| {
            for (array, address) in arrays.into_iter().flatten().enumerate() {
                let src = address.wrapping_add(piece * PIECE);
                // SAFETY: the piece lies within the array or is empty, and its slot is read only once it is done.
                unsafe { self.copies.add(Direction::Down, src, slot(piece, array), len(piece)) }?;
            }
            self.copies.end(piece)
        };
        start(0)?;
        for piece in 0..bytes.div_ceil(PIECE) {
            start(piece + 1)?;
            self.copies.wait(piece)?;
            let y = y.map(|_| slot(piece, arrays[1].is_some().into()));
            // SAFETY: this piece has landed, and the copies in flight go to the other slot.
            adder.add(total, unsafe { terms(slot(piece, 0), y, len(piece) / size_of::<f64>()) });
        }
        Ok(())
    }
}

/// # Safety
/// Each address holds `len` of `f64` in host memory, which nothing writes during `'a`.
pub(crate) unsafe fn terms<'a>(x: *mut u8, y: Option<*mut u8>, len: usize) -> Terms<'a> {
    // SAFETY: the caller's promise.
    let values = |address: *mut u8| unsafe { slice::from_raw_parts(address.cast(), len) };
    y.map_or(Terms::Values(values(x)), |y| Terms::Products(values(x), values(y)))
}
