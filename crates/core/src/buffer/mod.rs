//! What a call accepts as an array, and the plain description that each kind reduces to.

#[cfg(feature = "cudarc-019")]
mod cudarc;
#[cfg(feature = "ndarray-017")]
mod ndarray;
mod packing;

use std::sync::Arc;

use allcomm_device::driver::RawStream;
use allcomm_device::{DeviceArray, DeviceView, DeviceViewMut, PinnedArray};
use allcomm_types::{Element, Error, HostArray, Layout, Order, Result};
pub(crate) use packing::Packings;

use crate::SharedArray;

/// An array of `T` that a call can read. Sealed.
///
/// On the host: a slice, array, `Vec`, boxed slice, [`HostArray`], [`SharedArray`] or [`PinnedArray`], and with the feature
/// `ndarray-017` an ndarray or a view of one. On a GPU: a [`DeviceArray`],
/// a [`DeviceView`] or [`DeviceViewMut`] of part of one, and with the feature `cudarc-019` a
/// `CudaSlice` or a view of one. Other memory enters through [`std::slice::from_raw_parts`] or
/// [`DeviceView::from_raw_parts`].
///
/// A device buffer carries its stream. A call waits for that stream's earlier work, and is
/// complete on return.
///
/// A strided ndarray is copied to contiguous memory, and a destination back again. It counts as
/// Fortran order if its first stride is smaller than its last.
pub trait Buffer<T: Element>: Readable<T> {
    /// What the calls that allocate their result return for this input: a [`HostArray`], a
    /// [`DeviceArray`] on the same stream, or for an ndarray an `ArrayD`.
    type Array: BufferMut<T>;

    #[doc(hidden)]
    fn allocate_like(&self, layout: Layout) -> Result<Self::Array>;
}

/// An array of `T` that a call can write. Sealed; see [`Buffer`].
pub trait BufferMut<T: Element>: Buffer<T> + Writable<T> {}

/// A buffer that a [`Request`](crate::Request) can own, because its elements stay where they are when
/// it moves: a `Vec`, [`HostArray`], [`DeviceArray`], `CudaSlice` or ndarray `Array`, or any buffer
/// in a `Box` or an `Arc`. Sealed.
pub trait Owned<T: Element>: Buffer<T> + Send + 'static {}

/// A buffer that is on a GPU. Sealed.
pub trait OnDevice<T: Element>: Buffer<T> {}

impl<T: Element, B: Readable<T> + ?Sized> Buffer<T> for B {
    type Array = B::Fresh;

    fn allocate_like(&self, layout: Layout) -> Result<B::Fresh> {
        self.fresh(layout)
    }
}

impl<T: Element, B: Writable<T> + ?Sized> BufferMut<T> for B {}

impl<T: Element> Owned<T> for Vec<T> {}
impl<T: Element> Owned<T> for PinnedArray<T> {}
impl<T: Element> Owned<T> for DeviceArray<T> {}
impl<T: Element, B: Readable<T> + Send + ?Sized + 'static> Owned<T> for Box<B> {}
impl<T: Element, B: Readable<T> + Send + Sync + ?Sized + 'static> Owned<T> for Arc<B> {}

impl<T: Element> OnDevice<T> for DeviceArray<T> {}
impl<T: Element> OnDevice<T> for DeviceView<'_, T> {}
impl<T: Element> OnDevice<T> for DeviceViewMut<'_, T> {}

// These are public only in name: this module is private, which is what seals those above.
pub trait Readable<T> {
    #[doc(hidden)]
    type Fresh: Writable<T>;

    #[doc(hidden)]
    fn raw(&self) -> Raw<'_>;

    /// An array in the same place, whose elements have any values.
    #[doc(hidden)]
    fn fresh(&self, layout: Layout) -> Result<Self::Fresh>;

    /// Tells the buffer's library that work which reads it has been enqueued on its stream.
    #[doc(hidden)]
    fn note_read(&self) {}
}

pub trait Writable<T>: Readable<T> {
    #[doc(hidden)]
    fn raw_mut(&mut self) -> Raw<'_>;

    #[doc(hidden)]
    fn note_write(&mut self) {}
}

/// A borrowed buffer without its type. It may be written only if it came from `raw_mut`.
#[derive(Clone, Copy, Debug)]
pub struct Raw<'a> {
    pub(crate) address: *mut u8,
    /// In elements.
    pub(crate) len: usize,
    /// The axes of an array that has a shape; empty for a flat one.
    pub(crate) shape: &'a [usize],
    /// In elements; empty unless its place is [`Place::Strided`].
    pub(crate) strides: &'a [isize],
    pub(crate) order: Order,
    pub(crate) place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Host,
    Device {
        ordinal: usize,
        stream: RawStream,
    },
    /// On the host, but of no use until it is [packed](Packings).
    Strided,
    /// It can't be used, for this reason.
    Unusable(&'static str),
}

impl Place {
    /// The error for a place that is neither the host nor a GPU.
    #[cold]
    pub fn unusable(self) -> Error {
        let why = if let Self::Unusable(why) = self { why } else { "it is strided" };
        Error::invalid(format!("a buffer can't be used: {why}"))
    }
}

impl<'a> Raw<'a> {
    #[inline]
    pub(crate) fn flat<T>(address: *const T, len: usize, place: Place) -> Self {
        Self {
            address: address.cast_mut().cast(),
            len,
            shape: &[],
            strides: &[],
            order: Order::C,
            place,
        }
    }

    #[inline]
    fn of_view<T: Element>(view: DeviceView<'a, T>) -> Self {
        let (ordinal, stream) = (view.stream().device().ordinal(), view.stream().raw());
        Self::flat(view.as_ptr(), view.len(), Place::Device { ordinal, stream })
    }

    #[inline]
    fn laid_out(self, layout: &'a Layout) -> Self {
        Self { shape: layout.shape(), order: layout.order(), ..self }
    }

    /// Whether C and Fortran order would put its elements in different places.
    #[inline]
    pub(crate) fn order_matters(&self) -> bool {
        self.len > 0 && self.shape.iter().filter(|&&axis| axis > 1).count() > 1
    }
}

impl<T: Element> Readable<T> for [T] {
    type Fresh = HostArray<T>;

    fn fresh(&self, layout: Layout) -> Result<HostArray<T>> {
        HostArray::zeros(layout)
    }

    #[inline]
    fn raw(&self) -> Raw<'_> {
        Raw::flat(self.as_ptr(), self.len(), Place::Host)
    }
}

impl<T: Element> Writable<T> for [T] {
    #[inline]
    fn raw_mut(&mut self) -> Raw<'_> {
        Raw::flat(self.as_mut_ptr(), self.len(), Place::Host)
    }
}

/// A type that is a buffer by way of another.
macro_rules! forward {
    ($([$($generics:tt)*] $type:ty => $inner:ty;)*) => {$(
        impl<T: Element, $($generics)*> Readable<T> for $type where $inner: Readable<T> {
            type Fresh = <$inner as Readable<T>>::Fresh;

            #[inline]
            fn raw(&self) -> Raw<'_> {
                <$inner>::raw(self)
            }

            fn fresh(&self, layout: Layout) -> Result<Self::Fresh> {
                <$inner>::fresh(self, layout)
            }
        }
    )*};
}

macro_rules! forward_mut {
    ($([$($generics:tt)*] $type:ty => $inner:ty;)*) => {$(
        forward!([$($generics)*] $type => $inner;);

        impl<T: Element, $($generics)*> Writable<T> for $type where $inner: Writable<T> {
            #[inline]
            fn raw_mut(&mut self) -> Raw<'_> {
                <$inner>::raw_mut(self)
            }
        }
    )*};
}

forward! {
    [B: ?Sized] &B => B;
    [B: ?Sized] Arc<B> => B;
}

forward_mut! {
    [const N: usize] [T; N] => [T];
    [] Vec<T> => [T];
    [] PinnedArray<T> => [T];
    [B: ?Sized] Box<B> => B;
    [B: ?Sized] &mut B => B;
}

macro_rules! shaped_on_host {
    ($($type:ty),*) => {$(
        impl<T: Element> Owned<T> for $type {}

        impl<T: Element> Readable<T> for $type {
            type Fresh = HostArray<T>;

            fn fresh(&self, layout: Layout) -> Result<HostArray<T>> {
                HostArray::zeros(layout)
            }

            #[inline]
            fn raw(&self) -> Raw<'_> {
                Raw::flat(self.as_ptr(), self.len(), Place::Host).laid_out(self.layout())
            }
        }

        impl<T: Element> Writable<T> for $type {
            #[inline]
            fn raw_mut(&mut self) -> Raw<'_> {
                Raw::flat(self.as_mut_ptr(), self.len(), Place::Host).laid_out(self.layout())
            }
        }
    )*};
}

shaped_on_host!(HostArray<T>, SharedArray<T>);

impl<T: Element> Readable<T> for DeviceView<'_, T> {
    type Fresh = DeviceArray<T>;

    fn fresh(&self, layout: Layout) -> Result<DeviceArray<T>> {
        DeviceArray::uninitialized(self.stream(), layout)
    }

    fn raw(&self) -> Raw<'_> {
        Raw::of_view(*self)
    }
}

/// Device memory is never behind a Rust reference, so one description serves for both uses.
macro_rules! on_device {
    ($($type:ty => |$buffer:ident| $raw:expr;)*) => {$(
        impl<T: Element> Readable<T> for $type {
            type Fresh = DeviceArray<T>;

            fn fresh(&self, layout: Layout) -> Result<DeviceArray<T>> {
                self.as_view().fresh(layout)
            }

            fn raw(&self) -> Raw<'_> {
                let $buffer = self;
                $raw
            }
        }

        impl<T: Element> Writable<T> for $type {
            fn raw_mut(&mut self) -> Raw<'_> {
                Readable::<T>::raw(self)
            }
        }
    )*};
}

on_device! {
    DeviceViewMut<'_, T> => |view| Raw::of_view(view.as_view());
    DeviceArray<T> => |array| Raw::of_view(array.as_view()).laid_out(array.layout());
}
