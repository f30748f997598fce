//! Bytes in device memory, which can be resized.

use allcomm_types::Result;

use crate::driver::Direction;
use crate::pool::{Block, Pool};
use crate::stream::Stream;
use crate::view::{DeviceView, DeviceViewMut};

/// Untyped GPU memory with a size and a capacity. It keeps its pool and its stream alive.
///
/// Bytes that have not been written have any values. A size of 0 allocates nothing.
#[derive(Debug)]
pub struct DeviceBuffer {
    block: Block,
    size: usize,
}

impl DeviceBuffer {
    /// `size` bytes from the GPU's default pool.
    pub fn new(stream: &Stream, size: usize) -> Result<Self> {
        Self::new_in(stream, size, stream.device().pool()?)
    }

    /// `size` bytes from `pool`.
    pub fn new_in(stream: &Stream, size: usize, pool: &Pool) -> Result<Self> {
        Ok(Self { block: Block::new(pool, size, Some(stream))?, size })
    }

    /// A copy of `bytes`, from the default pool.
    pub fn from_slice(stream: &Stream, bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::new(stream, bytes.len())?;
        buffer.copy_from_slice(bytes)?;
        Ok(buffer)
    }

    /// The bytes in use.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The size to which it can grow without moving.
    pub fn capacity(&self) -> usize {
        self.block.size
    }

    /// Changes the size and keeps the contents. It moves only if `size` is past the capacity, and after
    /// an error is as it was.
    pub fn resize(&mut self, size: usize) -> Result<()> {
        if size > self.capacity() {
            self.move_to(size)?;
        }
        self.size = size;
        Ok(())
    }

    /// Gives up the capacity beyond the size.
    pub fn shrink_to_fit(&mut self) -> Result<()> {
        if self.size < self.capacity() { self.move_to(self.size) } else { Ok(()) }
    }

    fn move_to(&mut self, capacity: usize) -> Result<()> {
        let stream = self.stream();
        let block = &self.block;
        let new = Block::new(&block.pool, capacity, Some(stream))?;
        stream.lend_to_capture(block.as_ptr())?;
        stream.lend_to_capture(new.as_ptr())?;
        // SAFETY: both hold `size` bytes, and neither is reused before the stream gets past this.
        unsafe { stream.copy(Direction::Within, block.as_ptr(), new.as_ptr(), self.size) }?;
        self.block = new;
        Ok(())
    }

    /// The stream that orders access to it.
    #[inline]
    pub fn stream(&self) -> &Stream {
        self.block.stream.as_ref().expect("device memory has a stream")
    }

    /// Moves it to another stream of its GPU, behind the work so far on its own.
    pub fn set_stream(&mut self, stream: &Stream) -> Result<()> {
        stream.take_over_from(self.stream())?;
        self.block.stream = Some(stream.clone());
        Ok(())
    }

    /// The device address, which is aligned to 256 bytes, or null if nothing is allocated. Taking it counts as a call
    /// of [`Stream::as_raw`].
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.stream().hand_out();
        self.address()
    }

    /// The device address, for code of ours. Taking it doesn't hand the stream out.
    #[inline]
    pub(crate) fn address(&self) -> *mut u8 {
        self.block.as_ptr()
    }

    /// The device address, for kernels that write.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.as_ptr().cast_mut()
    }

    /// The bytes in use.
    pub fn as_view(&self) -> DeviceView<'_, u8> {
        // SAFETY: the memory is this buffer's, and the view borrows it.
        unsafe { DeviceView::of_own(self.address(), self.size, self.stream()) }
    }

    /// The bytes in use.
    pub fn as_view_mut(&mut self) -> DeviceViewMut<'_, u8> {
        DeviceViewMut::exclusive(self.as_view())
    }

    /// Overwrites it with `bytes`, which must be as many.
    pub fn copy_from_slice(&mut self, bytes: &[u8]) -> Result<()> {
        self.as_view_mut().copy_from_slice(bytes)
    }

    /// Copies it to `bytes`, which must be as many.
    pub fn copy_to_slice(&self, bytes: &mut [u8]) -> Result<()> {
        self.as_view().copy_to_slice(bytes)
    }

    /// Copies it to the host.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        self.as_view().to_vec()
    }
}
