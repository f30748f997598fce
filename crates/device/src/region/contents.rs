//! What a region can be filled from.

use allcomm_types::{Element, Error, HostArray, Layout, Order, Result};

use crate::array::DeviceArray;
use crate::dlpack::{Location, Tensor};
use crate::stream::Stream;
use crate::view::DeviceView;

/// A contiguous array, in C order, that can [fill](super::Region::fill) a region: a `&[T]`, `[T; N]`, `Vec`,
/// `HostArray`, [`DeviceArray`], [`DeviceView`] or DLPack [`Tensor`]. Sealed.
pub trait Contents: Source {}

impl<S: Source + ?Sized> Contents for S {}

// It is public only in name, which seals `Contents`.
pub trait Source {
    #[doc(hidden)]
    fn bytes(&self) -> Result<SourceBytes<'_>>;
}

/// Where a source's bytes are.
pub struct SourceBytes<'a> {
    pub(super) address: *const u8,
    pub(super) len: usize,
    pub(super) location: Location,
    /// The stream whose work must come before a copy of them.
    pub(super) stream: Option<&'a Stream>,
}

macro_rules! on_the_host {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<T: Element, $($generics)*> Source for $type {
            fn bytes(&self) -> Result<SourceBytes<'_>> {
                let address = self.as_ptr().cast();
                let len = size_of_val(&self[..]);
                Ok(SourceBytes { address, len, location: Location::Host, stream: None })
            }
        }
    )*};
}

on_the_host!([] &[T], [const N: usize] [T; N], [] Vec<T>);

/// Fails unless the elements lie in C order. A region's readers assume that, and would see the transpose.
fn expect_c_order(layout: &Layout) -> Result<()> {
    let long_axes = layout.shape().iter().filter(|&&axis| axis > 1).count();
    if layout.order() == Order::C || long_axes < 2 {
        return Ok(());
    }
    Err(Error::invalid(format!("a region is filled in C order, not from {layout}")))
}

impl<T: Element> Source for HostArray<T> {
    fn bytes(&self) -> Result<SourceBytes<'_>> {
        let address = self.as_ptr().cast();
        let len = size_of_val(&self[..]);
        expect_c_order(self.layout())?;
        Ok(SourceBytes { address, len, location: Location::Host, stream: None })
    }
}

fn of_view<T: Element>(view: DeviceView<'_, T>) -> Result<SourceBytes<'_>> {
    // Other processes read the region, so wrong data must not reach it at all.
    if !view.stream().is_captured() {
        view.stream().synchronize()?;
    }
    let address = view.address().cast();
    let len = view.len() * size_of::<T>();
    let stream = view.stream();
    Ok(SourceBytes {
        address,
        len,
        location: Location::Device(stream.device().ordinal()),
        stream: Some(stream),
    })
}

impl<T: Element> Source for DeviceView<'_, T> {
    fn bytes(&self) -> Result<SourceBytes<'_>> {
        of_view(*self)
    }
}

impl<T: Element> Source for DeviceArray<T> {
    fn bytes(&self) -> Result<SourceBytes<'_>> {
        expect_c_order(self.layout())?;
        of_view(self.as_view())
    }
}

impl Source for Tensor {
    fn bytes(&self) -> Result<SourceBytes<'_>> {
        let layout = self.layout()?;
        expect_c_order(&layout)?;
        let len = layout.bytes(self.element())?;
        Ok(SourceBytes { address: self.as_ptr(), len, location: self.location(), stream: None })
    }
}
