//! A typed, shaped array in device memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use allcomm_types::{Element, Layout, Result};

use crate::{Allocation, Device, DeviceView, DeviceViewMut, Stream};

/// An array in GPU memory.
///
/// It belongs to a [`Stream`]. Its methods and the collectives come after that stream's earlier
/// work, so launch kernels that use the array on that stream.
///
/// ```no_run
/// # use allcomm_device::{Device, DeviceArray};
/// # fn main() -> allcomm_types::Result<()> {
/// let stream = Device::open(0)?.new_stream()?;
/// let array = DeviceArray::from_slice(&stream, &[1.0, 2.0, 3.0])?;
/// assert_eq!(array.view(1..)?.to_vec()?, [2.0, 3.0]);
/// # Ok(()) }
/// ```
pub struct DeviceArray<T> {
    memory: Allocation,
    stream: Stream,
    layout: Layout,
    element: PhantomData<T>,
}

impl<T: Element> DeviceArray<T> {
    /// An array whose elements have any values.
    #[doc(hidden)]
    pub fn uninitialized(stream: &Stream, layout: Layout) -> Result<Self> {
        let memory = Allocation::new(stream.device(), layout.bytes(T::TYPE)?)?;
        Ok(Self { memory, stream: stream.clone(), layout, element: PhantomData })
    }

    /// An array of zeros. `layout` is a length, a shape or a [`Layout`].
    pub fn zeros(stream: &Stream, layout: impl Into<Layout>) -> Result<Self> {
        let array = Self::uninitialized(stream, layout.into())?;
        if !array.is_empty() {
            let (address, bytes) = (array.memory.as_ptr(), array.len() * size_of::<T>());
            // SAFETY: the memory is this array's, and is not reused before the stream gets past this.
            unsafe { stream.device().driver().zero(address, bytes, stream.raw()) }?;
        }
        Ok(array)
    }

    /// A flat array that holds a copy of `values`.
    pub fn from_slice(stream: &Stream, values: &[T]) -> Result<Self> {
        let mut array = Self::uninitialized(stream, values.len().into())?;
        array.copy_from_slice(values)?;
        Ok(array)
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.layout.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.layout.is_empty()
    }

    /// The shape and memory order.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Gives the same elements another layout, which must have as many.
    pub fn reshape(&mut self, layout: impl Into<Layout>) -> Result<()> {
        self.layout.reshape(layout.into())
    }

    /// The stream that orders access to the array.
    #[inline]
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The GPU that holds the array.
    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    /// The device address, for kernels that read the array.
    pub fn as_ptr(&self) -> *const T {
        self.memory.as_ptr().cast()
    }

    /// The device address, for kernels that write the array.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.memory.as_ptr().cast()
    }

    /// All the elements, in memory order.
    #[inline]
    pub fn as_view(&self) -> DeviceView<'_, T> {
        // SAFETY: the memory is this array's, and the view borrows it.
        unsafe { DeviceView::from_raw_parts(self.as_ptr(), self.len(), &self.stream) }
    }

    /// All the elements, in memory order.
    #[inline]
    pub fn as_view_mut(&mut self) -> DeviceViewMut<'_, T> {
        // SAFETY: the memory is this array's, and the view borrows it exclusively.
        unsafe { DeviceViewMut::from_raw_parts(self.as_mut_ptr(), self.len(), &self.stream) }
    }

    /// The elements in `range`, counted in memory order.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<DeviceView<'_, T>> {
        self.as_view().view(range)
    }

    /// The elements in `range`, counted in memory order.
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<DeviceViewMut<'_, T>> {
        self.as_view_mut().into_view_mut(range)
    }

    /// Overwrites the array with `values`, which must be as many.
    pub fn copy_from_slice(&mut self, values: &[T]) -> Result<()> {
        self.as_view_mut().copy_from_slice(values)
    }

    /// Copies the array to `values`, which must be as many.
    pub fn copy_to_slice(&self, values: &mut [T]) -> Result<()> {
        self.as_view().copy_to_slice(values)
    }

    /// Copies the array to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.as_view().to_vec()
    }
}

impl<T: Element> fmt::Debug for DeviceArray<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceArray({} x {} on {:?})", self.layout, T::TYPE, self.device())
    }
}
