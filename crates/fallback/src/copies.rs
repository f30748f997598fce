//! Enqueues a round's copies, joining those that are adjacent at both ends.

use std::ptr;

use allcomm_device::CopyStream;
use allcomm_device::driver::Direction;
use allcomm_types::Result;

use crate::ring::DEPTH;

/// A driver call costs microseconds, and a short call's blocks usually lie side by side.
pub(crate) struct Copies<'a> {
    stream: &'a CopyStream<DEPTH>,
    direction: Direction,
    src: *const u8,
    dst: *mut u8,
    len: usize,
}

impl<'a> Copies<'a> {
    pub(crate) fn new(stream: &'a CopyStream<DEPTH>, direction: Direction) -> Self {
        Self { stream, direction, src: ptr::null(), dst: ptr::null_mut(), len: 0 }
    }

    /// # Safety
    /// Both ranges are valid, and free of conflicting access, until the stream has drained.
    pub(crate) unsafe fn add(&mut self, src: *const u8, dst: *mut u8, len: usize) -> Result<()> {
        if src != self.src.wrapping_add(self.len) || dst != self.dst.wrapping_add(self.len) {
            self.flush()?;
            (self.src, self.dst, self.len) = (src, dst, 0);
        }
        self.len += len;
        Ok(())
    }

    pub(crate) fn finish(self, slot: usize) -> Result<()> {
        self.flush()?;
        self.stream.end(slot)
    }

    fn flush(&self) -> Result<()> {
        // SAFETY: the joined ranges are those given to `add`, which stay valid until the stream has drained.
        unsafe { self.stream.add(self.direction, self.src, self.dst, self.len) }
    }
}
