//! A typed, shaped array in device memory.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use allcomm_types::{Datatype, Error, HostArray, Layout, Plain, Result};

use crate::buffer::DeviceBuffer;
use crate::device::Device;
use crate::fork::Owner;
use crate::memory::Allocation;
use crate::pool::Pool;
use crate::stream::Stream;
use crate::view::{DeviceView, DeviceViewMut, expect_aligned};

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
    storage: Storage,
    layout: Layout,
    /// Whether it came from a tensor whose strides left its order open.
    pub(crate) is_order_guessed: bool,
    element: PhantomData<T>,
}

enum Storage {
    Pooled(DeviceBuffer),
    Foreign(ForeignMemory),
}

/// Memory that its owner doesn't free in stream order.
struct ForeignMemory {
    address: usize,
    bytes: usize,
    stream: Stream,
    owner: Owner,
}

impl Drop for ForeignMemory {
    fn drop(&mut self) {
        // A stream that fails has no work left.
        let _ = self.stream.drain();
        let range = self.address..self.address + self.bytes;
        if let Some(graphs) = self.stream.device().graphs_using(range) {
            graphs.keep(self.owner.take());
        }
    }
}

impl<T: Plain> DeviceArray<T> {
    /// An array whose elements have any values.
    #[doc(hidden)]
    pub fn uninitialized(stream: &Stream, layout: Layout) -> Result<Self> {
        Self::from_buffer(DeviceBuffer::new(stream, layout.bytes(Datatype::of::<T>())?)?, layout)
    }

    /// A flat array of any values, in memory that no other process can map, as another library's is.
    #[doc(hidden)]
    pub fn unpooled(stream: &Stream, len: usize) -> Result<Self> {
        let memory =
            Allocation::new(stream.device(), Layout::from(len).bytes(Datatype::of::<T>())?)?;
        // SAFETY: the allocation holds the elements on that GPU, and becomes the owner.
        unsafe {
            Self::foreign(stream, stream.device().ordinal(), memory.as_ptr(), len.into(), memory)
        }
    }

    /// An array in memory that is not from a pool.
    ///
    /// # Safety
    /// `address` holds the elements on GPU `ordinal` for as long as `owner` lives.
    pub(crate) unsafe fn foreign(
        stream: &Stream,
        ordinal: usize,
        address: *mut u8,
        layout: Layout,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        stream.expect_on(ordinal)?;
        expect_aligned::<T>(address)?;
        // The owner, or another process, can read the memory.
        stream.try_hand_out()?;
        let foreign = ForeignMemory {
            address: address as usize,
            bytes: layout.bytes(Datatype::of::<T>())?,
            stream: stream.clone(),
            owner: Owner::new(owner),
        };
        Ok(Self {
            storage: Storage::Foreign(foreign),
            layout,
            is_order_guessed: false,
            element: PhantomData,
        })
    }

    /// Gives a type and a layout to the bytes of `buffer`, which must be as many as those need.
    pub fn from_buffer(buffer: DeviceBuffer, layout: impl Into<Layout>) -> Result<Self> {
        let layout = layout.into();
        let size = buffer.size();
        if layout.bytes(Datatype::of::<T>())? != size {
            return Err(Error::invalid(format!(
                "{size} bytes are not {layout} x {}",
                Datatype::of::<T>()
            )));
        }
        Ok(Self {
            storage: Storage::Pooled(buffer),
            layout,
            is_order_guessed: false,
            element: PhantomData,
        })
    }

    /// An array of zeros, from the GPU's default pool. `layout` is a length, a shape or a [`Layout`].
    pub fn zeros(stream: &Stream, layout: impl Into<Layout>) -> Result<Self> {
        Self::zeros_in(stream, layout, stream.device().pool()?)
    }

    /// An array of zeros, from `pool`.
    pub fn zeros_in(stream: &Stream, layout: impl Into<Layout>, pool: &Pool) -> Result<Self> {
        let layout = layout.into();
        let buffer = DeviceBuffer::new_in(stream, layout.bytes(Datatype::of::<T>())?, pool)?;
        if buffer.size() > 0 {
            stream.lend_to_capture(buffer.address())?;
            // SAFETY: the memory is this buffer's, and is not reused before the stream gets past this.
            unsafe {
                stream.device().driver().fill(buffer.address(), 0, buffer.size(), stream.raw())
            }?;
        }
        Self::from_buffer(buffer, layout)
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
        self.layout.reshape(layout.into())?;
        self.is_order_guessed = false;
        Ok(())
    }

    #[doc(hidden)]
    #[inline]
    pub fn is_order_guessed(&self) -> bool {
        self.is_order_guessed
    }

    /// The stream that orders access to the array.
    #[inline]
    pub fn stream(&self) -> &Stream {
        match &self.storage {
            Storage::Pooled(buffer) => buffer.stream(),
            Storage::Foreign(foreign) => &foreign.stream,
        }
    }

    /// Moves the array to another stream of its GPU, behind the work so far on its own.
    pub fn set_stream(&mut self, stream: &Stream) -> Result<()> {
        match &mut self.storage {
            Storage::Pooled(buffer) => buffer.set_stream(stream),
            Storage::Foreign(foreign) => {
                stream.take_over_from(&foreign.stream)?;
                foreign.stream = stream.clone();
                Ok(())
            }
        }
    }

    /// The GPU that holds the array.
    pub fn device(&self) -> &Device {
        self.stream().device()
    }

    /// The device address, for kernels that read the array. Taking it counts as a call of [`Stream::as_raw`].
    #[inline]
    pub fn as_ptr(&self) -> *const T {
        self.as_view().as_ptr()
    }

    #[inline]
    fn address(&self) -> *const T {
        match &self.storage {
            Storage::Pooled(buffer) => buffer.address().cast(),
            Storage::Foreign(foreign) => foreign.address as *const T,
        }
    }

    /// The device address, for kernels that write the array.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.as_ptr().cast_mut()
    }

    /// All the elements, in memory order.
    #[inline]
    pub fn as_view(&self) -> DeviceView<'_, T> {
        // SAFETY: the memory is this array's, and the view borrows it.
        unsafe { DeviceView::of_own(self.address(), self.len(), self.stream()) }
    }

    /// All the elements, in memory order.
    #[inline]
    pub fn as_view_mut(&mut self) -> DeviceViewMut<'_, T> {
        DeviceViewMut::exclusive(self.as_view())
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

    /// Copies the array to the host, with its layout.
    pub fn to_host(&self) -> Result<HostArray<T>> {
        let mut array = HostArray::from(self.to_vec()?);
        array.reshape(&self.layout)?;
        Ok(array)
    }
}

impl<T: Plain> fmt::Debug for DeviceArray<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceArray({} x {} on {:?})", self.layout, Datatype::of::<T>(), self.device())
    }
}
