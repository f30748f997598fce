//! What a region can be filled from.

use allcomm_types::{Element, HostArray, Result};

use crate::dlpack::{Location, Tensor};
use crate::{DeviceArray, DeviceView, Stream};

/// A contiguous array that can [fill](super::Region::fill) a region: a `&[T]`, `[T; N]`, `Vec`,
/// `HostArray`, [`DeviceArray`], [`DeviceView`] or DLPack [`Tensor`]. Sealed.
pub trait Contents: Source {}

impl<S: Source + ?Sized> Contents for S {}

// Public only in name, which seals the above.
pub trait Source {
    #[doc(hidden)]
    fn bytes(&self) -> Result<Bytes<'_>>;
}

pub struct Bytes<'a> {
    pub(super) address: *const u8,
    pub(super) len: usize,
    pub(super) location: Location,
    /// What to wait for first.
    pub(super) stream: Option<&'a Stream>,
}

macro_rules! on_the_host {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<T: Element, $($generics)*> Source for $type {
            fn bytes(&self) -> Result<Bytes<'_>> {
                let (address, len) = (self.as_ptr().cast(), size_of_val(&self[..]));
                Ok(Bytes { address, len, location: Location::Host, stream: None })
            }
        }
    )*};
}

on_the_host!([] &[T], [const N: usize] [T; N], [] Vec<T>, [] HostArray<T>);

fn of_view<T: Element>(view: DeviceView<'_, T>) -> Result<Bytes<'_>> {
    let (address, len, stream) = (view.as_ptr().cast(), view.len() * size_of::<T>(), view.stream());
    Ok(Bytes {
        address,
        len,
        location: Location::Gpu(stream.device().ordinal()),
        stream: Some(stream),
    })
}

impl<T: Element> Source for DeviceView<'_, T> {
    fn bytes(&self) -> Result<Bytes<'_>> {
        of_view(*self)
    }
}

impl<T: Element> Source for DeviceArray<T> {
    fn bytes(&self) -> Result<Bytes<'_>> {
        of_view(self.as_view())
    }
}

impl Source for Tensor {
    fn bytes(&self) -> Result<Bytes<'_>> {
        let len = self.layout()?.bytes(self.element())?;
        Ok(Bytes { address: self.as_ptr(), len, location: self.location(), stream: None })
    }
}
