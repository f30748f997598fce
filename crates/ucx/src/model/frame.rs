//! A run of bytes that a message owns.

use std::any::Any;
use std::{fmt, slice};

use allcomm_device::driver::Direction;
use allcomm_device::{DeviceArray, DeviceBuffer, PinnedArray, Stream};
use allcomm_types::{Element, Error, HostArray, Result, zeroed_vec};

/// One part of a message, on the host or a GPU. It is made from a `Vec`, [`HostArray`], [`PinnedArray`],
/// [`DeviceArray`] or [`DeviceBuffer`] with no copy, and [gives that back](Self::into_inner).
///
/// It owns its memory so that a future can be dropped or forgotten while UCX is using that.
pub struct Frame {
    pub(crate) address: usize,
    len: usize,
    pub(crate) stream: Option<Stream>,
    owner: Box<dyn Any + Send + Sync>,
}

macro_rules! host_frames {
    ($($type:ty),*) => {$(
        impl<T: Element> From<$type> for Frame {
            fn from(mut elements: $type) -> Self {
                let len = size_of_val(&*elements);
                let address = elements.as_mut_ptr() as usize;
                Self { address, len, stream: None, owner: Box::new(elements) }
            }
        }
    )*};
}

host_frames!(Vec<T>, HostArray<T>, PinnedArray<T>);

impl<T: Element> From<DeviceArray<T>> for Frame {
    fn from(array: DeviceArray<T>) -> Self {
        let address = array.as_view().address() as usize;
        let len = array.len() * size_of::<T>();
        Self { address, len, stream: Some(array.stream().clone()), owner: Box::new(array) }
    }
}

impl From<DeviceBuffer> for Frame {
    fn from(buffer: DeviceBuffer) -> Self {
        let address = buffer.as_view().address() as usize;
        let len = buffer.size();
        Self { address, len, stream: Some(buffer.stream().clone()), owner: Box::new(buffer) }
    }
}

/// Copies the elements.
impl<T: Element> From<&[T]> for Frame {
    fn from(values: &[T]) -> Self {
        values.to_vec().into()
    }
}

impl Frame {
    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether it is on a GPU.
    pub fn is_on_device(&self) -> bool {
        self.stream.is_some()
    }

    /// What it was made from, or the frame back if that is not a `B`. By default `receive` makes a
    /// `Vec<u8>`, or with a GPU a `PinnedArray<u8>` or a `DeviceBuffer`.
    pub fn into_inner<B: Any>(self) -> Result<B, Self> {
        self.owner.downcast().map(|owner| *owner).map_err(|owner| Self { owner, ..self })
    }

    fn count<T: Element>(&self) -> Result<usize> {
        match self.len.is_multiple_of(size_of::<T>()) {
            true => Ok(self.len / size_of::<T>()),
            false => Err(Error::invalid(format!("{self:?} is not a whole number of {}", T::TYPE))),
        }
    }

    fn on_host<T: Element>(&self) -> Result<(*mut T, usize)> {
        let first = if self.is_empty() { std::ptr::dangling_mut() } else { self.address as *mut T };
        if self.is_on_device() || !first.is_aligned() {
            return Err(Error::invalid(format!(
                "{self:?} is not host memory aligned for {}; use to_vec",
                T::TYPE
            )));
        }
        Ok((first, self.count::<T>()?))
    }

    /// The bytes of a host frame, as elements.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        // SAFETY: the owner holds the bytes, which are initialised, and any bits are a `T`.
        self.on_host().map(|(first, len)| unsafe { slice::from_raw_parts(first, len) })
    }

    /// The same, for writing.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        // SAFETY: the owner holds the bytes, which are initialised and borrowed exclusively, and any bits are
        // a `T`.
        self.on_host().map(|(first, len)| unsafe { slice::from_raw_parts_mut(first, len) })
    }

    /// Copies any frame to the host, as elements.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let mut copy = Self::from(zeroed_vec::<T>(self.count::<T>()?)?);
        copy.copy_from(self)?;
        Ok(copy.into_inner().expect("it was made from one"))
    }

    /// Overwrites it with a frame that is as long.
    pub(crate) fn copy_from(&mut self, src: &Self) -> Result<()> {
        assert_eq!(self.len, src.len);
        let from = src.address as *const u8;
        let to = self.address as *mut u8;
        match (&src.stream, &self.stream) {
            _ if self.len == 0 => {}
            (None, None) => self.as_mut_slice::<u8>()?.copy_from_slice(src.as_slice()?),
            (Some(_), Some(_)) => self.copy_from(&src.to_vec::<u8>()?.into())?,
            // SAFETY: both hold the bytes, and the stream has drained, or died, by the end.
            (Some(stream), None) => unsafe { stream.copy(Direction::Down, from, to, self.len) }
                .and(stream.synchronize())?,
            // SAFETY: both hold the bytes, and the stream has drained, or died, by the end.
            (None, Some(stream)) => unsafe { stream.copy(Direction::Up, from, to, self.len) }
                .and(stream.synchronize())?,
        }
        Ok(())
    }

    /// A frame that holds `value` as JSON. Needs the feature `serde-1`.
    ///
    /// # Errors
    /// `InvalidArgument` for what JSON would change: NaN, an infinity, `Some(None)` or `Some(())`.
    #[cfg(feature = "serde-1")]
    pub fn from_value(value: &impl serde::Serialize) -> Result<Self> {
        super::json::encode(value)
            .map(Self::from)
            .map_err(|error| Error::invalid(format!("serializing: {error}")))
    }

    /// The inverse of [`from_value`](Self::from_value).
    #[cfg(feature = "serde-1")]
    pub fn to_value<V: serde::de::DeserializeOwned>(&self) -> Result<V> {
        serde_json::from_slice(self.as_slice()?)
            .map_err(|error| Error::invalid(format!("deserializing {self:?}: {error}")))
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Frame({} bytes on the {})",
            self.len,
            if self.is_on_device() { "device" } else { "host" }
        )
    }
}
