//! A tensor, and its conversions to and from our arrays.

use std::any::Any;
use std::fmt;
use std::ptr::NonNull;
use std::sync::OnceLock;

use allcomm_types::{Element, ElementType, Error, HostArray, Layout, Order, Result};

use crate::array::DeviceArray;
use crate::device::Device;
use crate::fork::Owner;
use crate::stream::Stream;
use crate::view::{DeviceView, expect_aligned};

/// Where a tensor's elements are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// In host memory, pinned or not.
    Host,
    /// On the GPU of this number.
    Device(usize),
}

/// An array of any library's, which it keeps alive.
pub struct Tensor {
    /// The address of the first element, to which the byte offset has been added.
    pub(super) address: usize,
    pub(super) location: Location,
    pub(super) element: ElementType,
    pub(super) shape: Vec<usize>,
    /// The strides in elements, or none for C order.
    pub(super) strides: Option<Vec<i64>>,
    pub(super) is_read_only: bool,
    /// The GPU on which a view has been made, since work that is enqueued on a view may outlast it.
    pub(super) viewed_on: OnceLock<Device>,
    pub(super) owner: Owner,
}

impl Drop for Tensor {
    fn drop(&mut self) {
        let Some(device) = self.viewed_on.get() else { return };
        // A GPU that fails has no work left.
        let _ = device.driver().synchronize();
        let bytes = self.layout().and_then(|layout| layout.bytes(self.element)).unwrap_or(0);
        if let Some(graphs) = device.graphs_using(self.address..self.address + bytes) {
            graphs.keep(self.owner.take());
        }
    }
}

pub(super) fn dense_strides(shape: &[usize], order: Order) -> Vec<i64> {
    let stride = |axis: usize| {
        let faster = if order == Order::C { &shape[axis + 1..] } else { &shape[..axis] };
        faster.iter().fold(1i64, |stride, &len| stride.saturating_mul(len as i64))
    };
    (0..shape.len()).map(stride).collect()
}

impl Tensor {
    fn of<T: Element>(
        address: *mut T,
        location: Location,
        layout: Layout,
        owner: impl Any + Send + Sync,
    ) -> Self {
        let shape = layout.shape().to_vec();
        let strides = Some(dense_strides(layout.shape(), layout.order()));
        let address = address as usize;
        let element = T::TYPE;
        Self {
            address,
            location,
            element,
            shape,
            strides,
            is_read_only: false,
            viewed_on: OnceLock::new(),
            owner: Owner::new(owner),
        }
    }

    /// Where the elements are.
    pub fn location(&self) -> Location {
        self.location
    }

    /// Their type.
    pub fn element(&self) -> ElementType {
        self.element
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The strides in elements, unless they are those of C order.
    #[doc(hidden)]
    pub fn strides(&self) -> Option<&[i64]> {
        self.strides.as_deref()
    }

    /// Whether its producer forbids writing.
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// The address of the first element.
    pub fn as_ptr(&self) -> *const u8 {
        self.address as *const u8
    }

    /// The shape and order, or an error if it is contiguous in neither order. No strides mean C order,
    /// and that of an axis of length 1 may be anything. Where the strides leave the order open, it is C.
    pub fn layout(&self) -> Result<Layout> {
        Ok(Layout::new(&self.shape, self.known_order()?.unwrap_or(Order::C)))
    }

    /// The order of the axes, or `None` if the strides fit both orders, and don't tell how the array was made.
    fn known_order(&self) -> Result<Option<Order>> {
        let shape = &self.shape;
        let strides = match &self.strides {
            Some(strides) if !shape.is_empty() => strides,
            _ => return Ok(Some(Order::C)),
        };
        let fits = |order| {
            let dense = dense_strides(shape, order);
            shape.contains(&0)
                || (0..shape.len()).all(|axis| shape[axis] == 1 || strides[axis] == dense[axis])
        };
        let fits_c = fits(Order::C);
        let fits_fortran = fits(Order::Fortran);
        if !fits_c && !fits_fortran {
            return Err(Error::invalid(format!(
                "the tensor is not contiguous: its shape is {shape:?}, and its strides {strides:?}"
            )));
        }
        if !fits_c {
            return Ok(Some(Order::Fortran));
        }
        if !fits_fortran || shape.len() == 1 {
            return Ok(Some(Order::C));
        }
        // PyTorch gives a stride of one to every axis of under two elements, in either order.
        let is_telling = (0..shape.len()).all(|axis| shape[axis] > 1 || strides[axis] != 1);
        let is_exactly_c = dense_strides(shape, Order::C) == *strides;
        let is_exactly_fortran = dense_strides(shape, Order::Fortran) == *strides;
        if !is_telling || is_exactly_c == is_exactly_fortran {
            return Ok(None);
        }
        Ok(Some(if is_exactly_c { Order::C } else { Order::Fortran }))
    }

    fn layout_of<T: Element>(&self) -> Result<Layout> {
        if self.element != T::TYPE {
            return Err(Error::invalid(format!(
                "the tensor holds {}, not {}",
                self.element,
                T::TYPE
            )));
        }
        let layout = self.layout()?;
        layout.bytes(T::TYPE)?;
        if !layout.is_empty() {
            expect_aligned::<T>(self.as_ptr())?;
        }
        Ok(layout)
    }

    pub(super) fn expect_writable(&self) -> Result<()> {
        if self.is_read_only { Err(Error::invalid("the tensor is read-only")) } else { Ok(()) }
    }

    fn on_the_host<T: Element>(&self) -> Result<NonNull<[T]>> {
        if self.location != Location::Host {
            return Err(Error::invalid("the tensor is on a GPU, so the CPU can't read it"));
        }
        let len = self.layout_of::<T>()?.len();
        // An empty tensor's address may be null, or not aligned.
        let first = match NonNull::new(self.address as *mut T) {
            Some(first) if len > 0 => first,
            _ => NonNull::dangling(),
        };
        Ok(NonNull::slice_from_raw_parts(first, len))
    }

    fn ordinal(&self) -> Result<usize> {
        let Location::Device(ordinal) = self.location else {
            return Err(Error::invalid("the tensor is on the host"));
        };
        Ok(ordinal)
    }

    /// The elements of a contiguous host tensor, in memory order.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        // SAFETY: they are aligned and of that type, and the tensor keeps them.
        self.on_the_host().map(|elements| unsafe { elements.as_ref() })
    }

    /// The elements of a contiguous host tensor, for writing.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.expect_writable()?;
        // SAFETY: they are aligned, of that type and writable, and the tensor is borrowed exclusively.
        self.on_the_host().map(|mut elements| unsafe { elements.as_mut() })
    }

    /// The elements of a contiguous tensor on `stream`'s GPU, in memory order. Dropping the tensor then
    /// waits for that GPU.
    pub fn as_view<'a, T: Element>(&'a self, stream: &'a Stream) -> Result<DeviceView<'a, T>> {
        let len = self.layout_of::<T>()?.len();
        stream.expect_on(self.ordinal()?)?;
        stream.try_hand_out()?;
        self.viewed_on.get_or_init(|| stream.device().clone());
        // SAFETY: they are aligned, of that type and on that GPU, and the tensor keeps them.
        Ok(unsafe { DeviceView::from_raw_parts(self.as_ptr().cast(), len, stream) })
    }

    /// The same memory as an array, if it may be written. Dropping that waits for `stream`, and then
    /// gives the tensor back.
    ///
    /// If the strides leave the order open, as those of one row or column can, calls whose result would depend on it refuse
    /// the array until [`reshape`](DeviceArray::reshape) has named it.
    pub fn into_device_array<T: Element>(self, stream: &Stream) -> Result<DeviceArray<T>> {
        self.expect_writable()?;
        let layout = self.layout_of::<T>()?;
        let ordinal = self.ordinal()?;
        let is_order_guessed = self.known_order()?.is_none();
        let address = self.address as *mut u8;
        // SAFETY: the elements are writable and on that GPU, and the tensor that keeps them becomes the owner.
        let mut array = unsafe { DeviceArray::foreign(stream, ordinal, address, layout, self) }?;
        array.is_order_guessed = is_order_guessed;
        Ok(array)
    }
}

impl<T: Element> From<HostArray<T>> for Tensor {
    fn from(mut array: HostArray<T>) -> Self {
        Self::of(array.as_mut_ptr(), Location::Host, array.layout().clone(), array)
    }
}

/// An array that is freed only after all of the GPU's work. A consumer's kernels may outlast its tensor, on streams that we
/// never see.
struct AfterAllWork<T: Element>(DeviceArray<T>);

impl<T: Element> Drop for AfterAllWork<T> {
    fn drop(&mut self) {
        // A GPU that fails has no work left.
        let _ = self.0.device().driver().synchronize();
    }
}

/// Waits for the array's stream, so that a consumer may use any of its own. For a region, pass a
/// [view](crate::Region::view).
impl<T: Element> TryFrom<DeviceArray<T>> for Tensor {
    type Error = Error;

    fn try_from(mut array: DeviceArray<T>) -> Result<Self> {
        array.stream().synchronize()?;
        let location = Location::Device(array.device().ordinal());
        Ok(Self::of(array.as_mut_ptr(), location, array.layout().clone(), AfterAllWork(array)))
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?} x {} on {:?})", self.shape, self.element, self.location)
    }
}
