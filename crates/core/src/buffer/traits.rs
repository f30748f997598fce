//! What a call accepts as an array.

use allcomm_engine::raw::{Ownership, Raw};
use allcomm_types::{Layout, Plain, Result};

/// An array of `T` that a call can read. Sealed.
///
/// On the host: a slice, array, `Vec`, boxed slice, [`HostArray`](crate::HostArray), [`SharedArray`](crate::SharedArray) or [`PinnedArray`](crate::PinnedArray), and with the feature
/// `ndarray-017` an ndarray or a view of one. On a GPU: a [`DeviceArray`](crate::DeviceArray),
/// a [`DeviceView`](crate::DeviceView) or [`DeviceViewMut`](crate::DeviceViewMut) of part of one, and with the feature `cudarc-019` a
/// `CudaSlice` or a view of one. Other memory enters through [`std::slice::from_raw_parts`] or
/// [`DeviceView::from_raw_parts`](crate::DeviceView::from_raw_parts).
///
/// A device buffer carries its stream. A call waits for that stream's earlier work, and is
/// complete on return.
///
/// A strided ndarray is copied to contiguous memory, and a destination back again. A blocking message may do that piece
/// by piece as it travels, so one that fails may have written part of its destination. An ndarray is in Fortran
/// order if its strides grow from each axis to the next, and any other is read as it is indexed, in C order. An axis that is
/// broadcast, or has under two elements, can leave that open. A call whose result would depend on it then gives
/// [`InvalidArgument`](crate::ErrorKind::InvalidArgument); one that pairs elements by their index, such as an all-reduce
/// between arrays of one shape, works.
///
/// The elements are [`Plain`]:
///
/// ```
/// #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Atom { mass: f64, kind: u64 }
/// allcomm::init()?.broadcast(&mut [Atom { mass: 1.0, kind: 1 }], 0)?;
/// # Ok::<(), allcomm::Error>(())
/// ```
///
/// A struct with padding is not, with the derive or without it, and one value is no buffer:
///
/// ```compile_fail,E0080
/// #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Atom { mass: f64, kind: u8 }
/// ```
///
/// ```compile_fail,E0277
/// #[derive(Clone, Copy)]
/// #[repr(C)]
/// struct Atom { mass: f64, kind: u8 }
/// allcomm::init()?.broadcast(&mut [Atom { mass: 1.0, kind: 1 }], 0)?;
/// # Ok::<(), allcomm::Error>(())
/// ```
///
/// ```compile_fail,E0277
/// allcomm::init()?.broadcast(&mut 1.0, 0)?;
/// # Ok::<(), allcomm::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer that allcomm can read",
    label = "not a slice, array, `Vec` or device array of plain values",
    note = "pass one value as `&[value]`, or use a `_scalar` call",
    note = "an element is a number, a `bool`, an array of numbers, or a `#[repr(C)]` struct with no padding that derives `bytemuck::Pod`",
    note = "a `String`, a map or a `Vec` of `Vec`s can go by `send_value`, `broadcast_value` and their kin (feature `serde-1`)"
)]
pub trait Buffer<T: Plain>: Readable<T> {
    /// What the calls that allocate their result return for this input: a [`HostArray`](crate::HostArray), a
    /// [`DeviceArray`](crate::DeviceArray) on the same stream, or for an ndarray an `ArrayD`.
    type Array: BufferMut<T> + Send + 'static;

    /// A new array in the same place, whose elements have any values.
    #[doc(hidden)]
    fn allocate_like(&self, layout: Layout) -> Result<Self::Array>;

    /// A function that makes an array of a `Vec`, if this buffer is on the host.
    #[doc(hidden)]
    fn wrapper_like(&self) -> Option<Wrapper<T, Self::Array>>;
}

/// An array of `T` that a call can write. Sealed; see [`Buffer`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer that allcomm can write",
    label = "not a mutable slice, array, `Vec` or device array of plain values",
    note = "pass one value as `std::slice::from_mut(&mut value)`, or use a `_scalar` call",
    note = "an element is a number, a `bool`, an array of numbers, or a `#[repr(C)]` struct with no padding that derives `bytemuck::Pod`",
    note = "a `String`, a map or a `Vec` of `Vec`s can go by `receive_value`, `broadcast_value` and their kin (feature `serde-1`)"
)]
pub trait BufferMut<T: Plain>: Buffer<T> + Writable<T> {}

/// A buffer that a [`Request`](crate::Request) can own, because its elements stay where they are when
/// it moves: a `Vec`, [`HostArray`](crate::HostArray), [`DeviceArray`](crate::DeviceArray), `CudaSlice` or ndarray `Array`, or any buffer
/// in a `Box` or an `Arc`. Sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer that a request can own",
    note = "a `start_` call takes a `Vec`, a `HostArray` or a `DeviceArray` by value, or any buffer in a `Box` or an `Arc`"
)]
pub trait Owned<T: Plain>: Buffer<T> + Send + 'static {}

/// A buffer that is on a GPU. Sealed.
#[diagnostic::on_unimplemented(message = "`{Self}` is not an array on a GPU")]
pub trait OnDevice<T: Plain>: Buffer<T> {}

#[diagnostic::do_not_recommend]
impl<T: Plain, B: Readable<T> + ?Sized> Buffer<T> for B {
    type Array = B::Fresh;

    fn allocate_like(&self, layout: Layout) -> Result<B::Fresh> {
        self.fresh(layout)
    }

    fn wrapper_like(&self) -> Option<Wrapper<T, B::Fresh>> {
        self.host_wrapper()
    }
}

#[diagnostic::do_not_recommend]
impl<T: Plain, B: Writable<T> + ?Sized> BufferMut<T> for B {}

/// Who frees the device memory of `buffer`.
pub(crate) fn ownership_of<T: Plain>(buffer: &(impl Buffer<T> + ?Sized)) -> Ownership {
    if buffer.is_foreign() { Ownership::Foreign } else { Ownership::Ours }
}

/// A function that makes an array of the elements of a `Vec`, without copying them. Its layout has as many, and is
/// flat if there are none.
pub type Wrapper<T, A> = fn(Vec<T>, Layout) -> A;

/// How a buffer describes itself to the engine. This trait and the next are public only in name: their module is private,
/// which is what seals those above.
pub trait Readable<T> {
    /// The type of a new array in the same place.
    #[doc(hidden)]
    type Fresh: Writable<T> + Send + 'static;

    /// Where the elements are, for reading. It is true for as long as the buffer is borrowed.
    #[doc(hidden)]
    fn raw(&self) -> Raw<'_>;

    /// A new array in the same place, whose elements have any values.
    #[doc(hidden)]
    fn fresh(&self, layout: Layout) -> Result<Self::Fresh>;

    /// A function that makes an array of a `Vec`. Every buffer on the host has one.
    #[doc(hidden)]
    fn host_wrapper(&self) -> Option<Wrapper<T, Self::Fresh>> {
        None
    }

    /// Whether another library frees its device memory, which a graph then can't keep.
    #[doc(hidden)]
    fn is_foreign(&self) -> bool {
        false
    }

    /// Tells the buffer's library that work which reads it has been enqueued on its stream.
    #[doc(hidden)]
    fn note_read(&self) {}
}

/// How a buffer that can be written describes itself to the engine.
pub trait Writable<T>: Readable<T> {
    /// Where the elements are, for writing. It is true for as long as the buffer is borrowed.
    #[doc(hidden)]
    fn raw_mut(&mut self) -> Raw<'_>;

    /// Tells the buffer's library that work which writes it has been enqueued on its stream.
    #[doc(hidden)]
    fn note_write(&mut self) {}
}
