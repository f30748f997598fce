//! The standard library's arrays and our own as buffers.

use std::sync::Arc;

use allcomm_device::{DeviceArray, DeviceView, DeviceViewMut, PinnedArray};
use allcomm_engine::raw::{Place, Raw};
use allcomm_types::{HostArray, Layout, Plain, Result};

use super::traits::{OnDevice, Owned, Readable, Wrapper, Writable};
use crate::shared_array::SharedArray;

impl<T: Plain> Owned<T> for Vec<T> {}
impl<T: Plain> Owned<T> for PinnedArray<T> {}
impl<T: Plain> Owned<T> for DeviceArray<T> {}
impl<T: Plain, B: Readable<T> + Send + ?Sized + 'static> Owned<T> for Box<B> {}
impl<T: Plain, B: Readable<T> + Send + Sync + ?Sized + 'static> Owned<T> for Arc<B> {}

impl<T: Plain> OnDevice<T> for DeviceArray<T> {}
impl<T: Plain> OnDevice<T> for DeviceView<'_, T> {}
impl<T: Plain> OnDevice<T> for DeviceViewMut<'_, T> {}
impl<T: Plain, B: OnDevice<T>> OnDevice<T> for &mut B {}

/// Describes a view, which has no shape.
fn of_view<T: Plain>(view: DeviceView<'_, T>) -> Raw<'_> {
    let ordinal = view.stream().device().ordinal();
    let stream = view.stream().raw();
    Raw::flat(view.address(), view.len(), Place::Device { ordinal, stream })
}

impl<T: Plain> Readable<T> for [T] {
    type Fresh = HostArray<T>;

    fn fresh(&self, layout: Layout) -> Result<HostArray<T>> {
        HostArray::zeros(layout)
    }

    fn host_wrapper(&self) -> Option<Wrapper<T, HostArray<T>>> {
        Some(host_array)
    }

    #[inline]
    fn raw(&self) -> Raw<'_> {
        Raw::flat(self.as_ptr(), self.len(), Place::Host)
    }
}

impl<T: Plain> Writable<T> for [T] {
    #[inline]
    fn raw_mut(&mut self) -> Raw<'_> {
        Raw::flat(self.as_mut_ptr(), self.len(), Place::Host)
    }
}

/// Lets calls read each `type` as they do the `inner` one that it dereferences to. The brackets hold its generic parameters.
macro_rules! forward {
    ($([$($generics:tt)*] $type:ty => $inner:ty;)*) => {$(
        impl<T: Plain, $($generics)*> Readable<T> for $type where $inner: Readable<T> {
            type Fresh = <$inner as Readable<T>>::Fresh;

            #[inline]
            fn raw(&self) -> Raw<'_> {
                <$inner>::raw(self)
            }

            fn fresh(&self, layout: Layout) -> Result<Self::Fresh> {
                <$inner>::fresh(self, layout)
            }

            fn host_wrapper(&self) -> Option<Wrapper<T, Self::Fresh>> {
                <$inner>::host_wrapper(self)
            }

            fn is_foreign(&self) -> bool {
                <$inner>::is_foreign(self)
            }

            fn note_read(&self) {
                <$inner>::note_read(self)
            }
        }
    )*};
}

/// Does what [`forward`] does, and lets calls write the type too.
macro_rules! forward_mut {
    ($([$($generics:tt)*] $type:ty => $inner:ty;)*) => {$(
        forward!([$($generics)*] $type => $inner;);

        impl<T: Plain, $($generics)*> Writable<T> for $type where $inner: Writable<T> {
            #[inline]
            fn raw_mut(&mut self) -> Raw<'_> {
                <$inner>::raw_mut(self)
            }

            fn note_write(&mut self) {
                <$inner>::note_write(self)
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

/// Makes buffers of the host arrays that have a layout.
macro_rules! shaped_on_host {
    ($($type:ty),*) => {$(
        impl<T: Plain> Owned<T> for $type {}

        impl<T: Plain> Readable<T> for $type {
            type Fresh = HostArray<T>;

            fn fresh(&self, layout: Layout) -> Result<HostArray<T>> {
                HostArray::zeros(layout)
            }

            fn host_wrapper(&self) -> Option<Wrapper<T, HostArray<T>>> {
                Some(host_array)
            }

            #[inline]
            fn raw(&self) -> Raw<'_> {
                Raw::flat(self.as_ptr(), self.len(), Place::Host).laid_out(self.layout())
            }
        }

        impl<T: Plain> Writable<T> for $type {
            #[inline]
            fn raw_mut(&mut self) -> Raw<'_> {
                Raw::flat(self.as_mut_ptr(), self.len(), Place::Host).laid_out(self.layout())
            }
        }
    )*};
}

shaped_on_host!(HostArray<T>, SharedArray<T>);

impl<T: Plain> Readable<T> for DeviceView<'_, T> {
    type Fresh = DeviceArray<T>;

    fn fresh(&self, layout: Layout) -> Result<DeviceArray<T>> {
        DeviceArray::uninitialized(self.stream(), layout)
    }

    fn raw(&self) -> Raw<'_> {
        of_view(*self)
    }
}

/// Makes buffers of the device types that can be written, each with the expression that describes it.
/// Device memory is never behind a Rust reference, so one description serves for both uses.
macro_rules! on_device {
    ($($type:ty => |$buffer:ident| $raw:expr;)*) => {$(
        impl<T: Plain> Readable<T> for $type {
            type Fresh = DeviceArray<T>;

            fn fresh(&self, layout: Layout) -> Result<DeviceArray<T>> {
                self.as_view().fresh(layout)
            }

            fn raw(&self) -> Raw<'_> {
                let $buffer = self;
                $raw
            }
        }

        impl<T: Plain> Writable<T> for $type {
            fn raw_mut(&mut self) -> Raw<'_> {
                Readable::<T>::raw(self)
            }
        }
    )*};
}

on_device! {
    DeviceViewMut<'_, T> => |view| of_view(view.as_view());
    DeviceArray<T> => |array| Raw {
        is_order_guessed: array.is_order_guessed(),
        ..of_view(array.as_view()).laid_out(array.layout())
    };
}

fn host_array<T: Plain>(values: Vec<T>, layout: Layout) -> HostArray<T> {
    let mut array = HostArray::from(values);
    array.reshape(layout).expect("the layout has as many elements");
    array
}
