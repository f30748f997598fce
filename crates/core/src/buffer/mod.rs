//! What a call accepts as an array, and the plain description that each kind reduces to.

#[cfg(feature = "cudarc-019")]
mod cudarc;

use allcomm_device::driver::RawStream;
use allcomm_device::{DeviceArray, DeviceView, DeviceViewMut};
use allcomm_types::{Element, Layout, Order};

use crate::HostArray;

/// An array of `T` that a call can read. Sealed.
///
/// On the host: a slice, array, `Vec`, boxed slice or [`HostArray`]. On a GPU: a [`DeviceArray`],
/// a [`DeviceView`] or [`DeviceViewMut`] of part of one, and with the feature `cudarc-019` a
/// `CudaSlice` or a view of one. Other memory enters through [`std::slice::from_raw_parts`] or
/// [`DeviceView::from_raw_parts`].
///
/// A device buffer carries its stream. A call waits for that stream's earlier work, and is
/// complete on return.
pub trait Buffer<T: Element>: Readable<T> {}

/// An array of `T` that a call can write. Sealed; see [`Buffer`].
pub trait BufferMut<T: Element>: Buffer<T> + Writable<T> {}

impl<T: Element, B: Readable<T> + ?Sized> Buffer<T> for B {}
impl<T: Element, B: Writable<T> + ?Sized> BufferMut<T> for B {}

// These are public only in name: this module is private, which is what seals the two above.
pub trait Readable<T> {
    #[doc(hidden)]
    fn raw(&self) -> Raw<'_>;
}

pub trait Writable<T>: Readable<T> {
    #[doc(hidden)]
    fn raw_mut(&mut self) -> Raw<'_>;
}

/// A borrowed buffer without its type. It may be written only if it came from `raw_mut`.
#[derive(Clone, Copy, Debug)]
pub struct Raw<'a> {
    pub(crate) address: *mut u8,
    /// In elements.
    pub(crate) len: usize,
    /// The axes of an array that has a shape; empty for a flat one.
    pub(crate) shape: &'a [usize],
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
    /// It can't be used, for this reason.
    #[cfg_attr(not(feature = "cudarc-019"), allow(dead_code))]
    Unusable(&'static str),
}

impl<'a> Raw<'a> {
    #[inline]
    fn flat<T>(address: *const T, len: usize, place: Place) -> Self {
        Self { address: address.cast_mut().cast(), len, shape: &[], order: Order::C, place }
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
            #[inline]
            fn raw(&self) -> Raw<'_> {
                <$inner>::raw(self)
            }
        }

        impl<T: Element, $($generics)*> Writable<T> for $type where $inner: Writable<T> {
            #[inline]
            fn raw_mut(&mut self) -> Raw<'_> {
                <$inner>::raw_mut(self)
            }
        }
    )*};
}

forward! {
    [const N: usize] [T; N] => [T];
    [] Vec<T> => [T];
    [B: ?Sized] Box<B> => B;
    [B: ?Sized] &mut B => B;
}

impl<T: Element, B: Readable<T> + ?Sized> Readable<T> for &B {
    #[inline]
    fn raw(&self) -> Raw<'_> {
        B::raw(self)
    }
}

impl<T: Element> Readable<T> for HostArray<T> {
    #[inline]
    fn raw(&self) -> Raw<'_> {
        Raw::flat(self.as_ptr(), self.len(), Place::Host).laid_out(self.layout())
    }
}

impl<T: Element> Writable<T> for HostArray<T> {
    #[inline]
    fn raw_mut(&mut self) -> Raw<'_> {
        Raw::flat(self.as_mut_ptr(), self.len(), Place::Host).laid_out(self.layout())
    }
}

impl<T: Element> Readable<T> for DeviceView<'_, T> {
    fn raw(&self) -> Raw<'_> {
        Raw::of_view(*self)
    }
}

/// Device memory is never behind a Rust reference, so one description serves for both uses.
macro_rules! on_device {
    ($($type:ty => |$buffer:ident| $raw:expr;)*) => {$(
        impl<T: Element> Readable<T> for $type {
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
