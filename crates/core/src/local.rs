//! What code that is generic over buffers needs besides communication.

use std::ops::Range;

use allcomm_types::{Datatype, Layout, Plain, Result};

use crate::buffer::{Buffer, BufferMut};
use crate::communicator::Communicator;

/// The shape and memory order of any buffer. It moves no data. Where an ndarray's strides [leave its order open](Buffer), it
/// gives one that fits them, and the calls that would depend on that refuse the array.
///
/// ```
/// assert_eq!(allcomm::layout_of(&vec![0.0; 6]).shape(), [6]);
/// ```
pub fn layout_of<T: Plain>(buffer: &(impl Buffer<T> + ?Sized)) -> Layout {
    let raw = buffer.raw();
    if raw.shape.is_empty() { raw.len.into() } else { Layout::new(raw.shape, raw.order) }
}

impl Communicator {
    /// Copies a `range` of `src`'s elements into `dst` from index `at` on, both counted in memory order.
    /// Each may be on the host or this rank's GPU. Not a collective call.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut dst = [0; 4];
    /// world.copy(&[1, 2, 3], 1..3, &mut dst, 2)?;
    /// assert_eq!(dst, [0, 0, 2, 3]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn copy<T: Plain>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        range: Range<usize>,
        dst: &mut (impl BufferMut<T> + ?Sized),
        at: usize,
    ) -> Result<()> {
        // SAFETY: the buffers describe themselves here, and are borrowed until this returns.
        let copied = unsafe {
            self.raw.copy_range(Datatype::of::<T>(), src.raw(), range, dst.raw_mut(), at)
        };
        copied.map_err(|error| error.during("copy"))
    }
}
