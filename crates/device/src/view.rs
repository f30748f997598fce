//! Borrowed runs of device memory: what slices are on the host.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use allcomm_types::{Datatype, Error, Plain, Result};

use crate::driver::Direction;
use crate::stream::Stream;

/// Part of a device array, borrowed for reading.
#[derive(Clone, Copy, Debug)]
pub struct DeviceView<'a, T> {
    address: *const T,
    len: usize,
    stream: &'a Stream,
}

/// Part of a device array, borrowed for writing.
#[derive(Debug)]
pub struct DeviceViewMut<'a, T> {
    view: DeviceView<'a, T>,
    exclusive: PhantomData<&'a mut [T]>,
}

// SAFETY: a view stands for a `&[T]`, and the driver may be called from any thread.
unsafe impl<T: Sync> Send for DeviceView<'_, T> {}
// SAFETY: a shared view only reads, as a `&[T]` does, and its stream is `Sync`.
unsafe impl<T: Sync> Sync for DeviceView<'_, T> {}

impl<'a, T: Plain> DeviceView<'a, T> {
    /// A view of memory that another library owns.
    ///
    /// # Safety
    /// `address` is aligned for `T` and holds `len` elements
    /// on `stream`'s GPU. For `'a`, they stay allocated and nothing writes them, except work
    /// enqueued on `stream` before the view is used. They also stay allocated until work that is enqueued
    /// on the view is over, and for as long as a graph that has captured such work is launched.
    ///
    /// The memory's owner can read it, so this counts as a call of [`Stream::as_raw`].
    #[inline]
    pub unsafe fn from_raw_parts(address: *const T, len: usize, stream: &'a Stream) -> Self {
        stream.hand_out();
        Self { address, len, stream }
    }

    /// A view of one of our own arrays.
    ///
    /// # Safety
    /// `address` is aligned for `T` and holds `len` elements on `stream`'s GPU. For `'a` only work on `stream` writes them,
    /// and they are not reused before that stream's work, and any graph that has captured it, is over.
    #[inline]
    pub(crate) unsafe fn of_own(address: *const T, len: usize, stream: &'a Stream) -> Self {
        Self { address, len, stream }
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The stream that orders access to the memory.
    #[inline]
    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// The device address. Taking it counts as a call of [`Stream::as_raw`].
    #[inline]
    pub fn as_ptr(&self) -> *const T {
        self.stream.hand_out();
        self.address
    }

    /// The device address, for code of ours that asks the stream for failures before it trusts what it has read.
    #[doc(hidden)]
    #[inline]
    pub fn address(&self) -> *const T {
        self.address
    }

    /// The elements in `range`.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        if start > end || end > self.len {
            let message = format!("{start}..{end} is not within {} device elements", self.len);
            return Err(Error::invalid(message));
        }
        Ok(Self { address: self.address.wrapping_add(start), len: end - start, ..*self })
    }

    /// Copies the elements to `values`, which must be as many.
    pub fn copy_to_slice(&self, values: &mut [T]) -> Result<()> {
        self.expect_len(values.len())?;
        let src = self.address.cast();
        let dst = values.as_mut_ptr().cast();
        // SAFETY: both sides hold this many bytes, and are borrowed for the call.
        let copied =
            unsafe { self.stream.copy_now(Direction::Down, src, dst, size_of_val(values)) };
        // Whatever has come, even after an error, is made into values before anything reads it.
        // SAFETY: `dst` holds that many elements, and is borrowed exclusively.
        unsafe { Datatype::of::<T>().repair(dst, self.len) };
        copied
    }

    /// Copies the elements to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = allcomm_types::zeroed_vec(self.len)?;
        self.copy_to_slice(&mut values)?;
        Ok(values)
    }

    fn expect_len(&self, other: usize) -> Result<()> {
        if other == self.len {
            return Ok(());
        }
        let len = self.len;
        let element = Datatype::of::<T>();
        Err(Error::invalid(format!("can't copy between {len} x {element} and {other} x {element}")))
    }
}

impl<'a, T: Plain> DeviceViewMut<'a, T> {
    /// A view of memory that another library owns.
    ///
    /// # Safety
    /// `address` is aligned for `T` and holds `len` elements on `stream`'s GPU. For `'a`, they stay allocated and nothing
    /// reads or writes them, except work enqueued on `stream` before the view is used. They also stay allocated until work
    /// that is enqueued on the view is over, and for as long as a graph that has captured such work is launched.
    #[inline]
    pub unsafe fn from_raw_parts(address: *mut T, len: usize, stream: &'a Stream) -> Self {
        stream.hand_out();
        Self::exclusive(DeviceView { address, len, stream })
    }

    #[inline]
    pub(crate) fn exclusive(view: DeviceView<'a, T>) -> Self {
        Self { view, exclusive: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.view.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.view.is_empty()
    }

    /// The device address. Taking it counts as a call of [`Stream::as_raw`].
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.view.as_ptr().cast_mut()
    }

    /// The same elements, for reading.
    #[inline]
    pub fn as_view(&self) -> DeviceView<'_, T> {
        self.view
    }

    /// The elements in `range`.
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<DeviceViewMut<'_, T>> {
        self.view.view(range).map(DeviceViewMut::exclusive)
    }

    pub(crate) fn into_view_mut(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.view.view(range).map(Self::exclusive)
    }

    /// The elements before `middle`, and those from it on.
    pub fn into_split_at(self, middle: usize) -> Result<(Self, Self)> {
        Ok((Self::exclusive(self.view.view(..middle)?), Self::exclusive(self.view.view(middle..)?)))
    }

    /// Overwrites the elements with `values`, which must be as many.
    pub fn copy_from_slice(&mut self, values: &[T]) -> Result<()> {
        self.view.expect_len(values.len())?;
        let src = values.as_ptr().cast();
        let dst = self.view.address.cast_mut().cast();
        // SAFETY: both sides hold this many bytes.
        unsafe { self.view.stream.copy_now(Direction::Up, src, dst, size_of_val(values)) }
    }
}

pub(crate) fn expect_aligned<T: Plain>(address: *const u8) -> Result<()> {
    if address.cast::<T>().is_aligned() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the address {address:p} is not aligned for {}",
        Datatype::of::<T>()
    )))
}
