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

const SLOTS: usize = 2;

/// A slot has room for a piece of `x`, and behind it one of `y`.
const SLOT_BYTES: usize = 2 * PIECE;

/// The pinned memory and the stream through which device arrays come to be added.
#[derive(Debug)]
pub(crate) struct DownloadBuffer {
    copies: CopyStream<SLOTS>,
    memory: Pinned,
}

impl DownloadBuffer {
    pub fn new(device: &Device) -> Result<Self> {
        let copies = CopyStream::new(device.new_stream()?)?;
        Ok(Self { copies, memory: Pinned::new(device, SLOTS * SLOT_BYTES)? })
    }

    pub fn size(&self) -> usize {
        self.memory.size()
    }

    /// Adds the elements of `x`, or their products with those of `y`. No copy outlives the call.
    ///
    /// # Safety
    /// `x` and `y` are equally long arrays of `f64` on this device, which nothing writes during the call.
    pub unsafe fn add(
        &self,
        total: &mut Accumulator,
        adder: &Adder,
        x: Raw,
        y: Option<Raw>,
    ) -> Result<()> {
        // A dot product of an array with itself, as in a norm, copies it once.
        let distinct_y = y.filter(|y| y.address != x.address);
        let y_offset = if distinct_y.is_some() { PIECE } else { 0 };
        let bytes = x.len * size_of::<f64>();
        let bytes_of = |piece: usize| bytes.saturating_sub(piece * PIECE).min(PIECE);
        let slot_of = |piece: usize| self.memory.as_ptr().wrapping_add(piece % SLOTS * SLOT_BYTES);
        let start_copies = |piece: usize| {
            let download = |array: *mut u8, dst: *mut u8| {
                let src = array.wrapping_add(piece * PIECE);
                // SAFETY: the piece is empty or lies in an array that the caller keeps unwritten. Its slot has room, and is
                // read only once the piece is done.
                unsafe { self.copies.add(Direction::Down, src, dst, bytes_of(piece)) }
            };
            download(x.address, slot_of(piece))?;
            if let Some(y) = distinct_y {
                download(y.address, slot_of(piece).wrapping_add(y_offset))?;
            }
            self.copies.end(piece)
        };
        start_copies(0)?;
        for piece in 0..bytes.div_ceil(PIECE) {
            start_copies(piece + 1)?;
            self.copies.wait(piece)?;
            let x_piece = slot_of(piece);
            let y_piece = if y.is_some() { Some(x_piece.wrapping_add(y_offset)) } else { None };
            // SAFETY: this piece has landed, and the copies in flight go to the other slot.
            let terms = unsafe { terms(x_piece, y_piece, bytes_of(piece) / size_of::<f64>()) };
            adder.add(total, terms);
        }
        Ok(())
    }
}

/// The terms of a sum of `x`, or of a dot product of `x` and `y`.
///
/// # Safety
/// Each address holds `len` of `f64` in host memory, which nothing writes during `'a`.
pub(crate) unsafe fn terms<'a>(x: *mut u8, y: Option<*mut u8>, len: usize) -> Terms<'a> {
    // SAFETY: the caller promises `len` values at each address, unwritten for as long as the slice lives.
    let values = |address: *mut u8| unsafe { slice::from_raw_parts(address.cast(), len) };
    match y {
        Some(y) => Terms::Products(values(x), values(y)),
        None => Terms::Values(values(x)),
    }
}
