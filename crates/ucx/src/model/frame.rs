//! A run of bytes that a message owns.

use std::any::Any;
use std::{fmt, ptr};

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
    /// A device frame has a stream, and a host frame has none.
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

    /// Returns what it was made from, or the frame back if that is not a `B`. By default `receive` makes a
    /// `Vec<u8>`, or with a GPU a `PinnedArray<u8>` or a `DeviceBuffer`.
    pub fn into_inner<B: Any>(self) -> Result<B, Self> {
        self.owner.downcast().map(|owner| *owner).map_err(|owner| Self { owner, ..self })
    }

    /// Returns its length in elements.
    fn count<T: Element>(&self) -> Result<usize> {
        if !self.len.is_multiple_of(size_of::<T>()) {
            return Err(Error::invalid(format!("{self:?} is not a whole number of {}", T::TYPE)));
        }
        Ok(self.len / size_of::<T>())
    }

    /// Returns its elements, if they are on the host and aligned.
    fn on_host<T: Element>(&self) -> Result<*mut [T]> {
        let first = if self.is_empty() { ptr::dangling_mut() } else { self.address as *mut T };
        if self.is_on_device() || !first.is_aligned() {
            return Err(Error::invalid(format!(
                "{self:?} is not host memory aligned for {}; use to_vec",
                T::TYPE
            )));
        }
        Ok(ptr::slice_from_raw_parts_mut(first, self.count::<T>()?))
    }

    /// Returns the bytes of a host frame, as elements.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        let elements = self.on_host()?;
        // SAFETY: the owner holds the bytes, which are initialised, and any bits are a `T`.
        Ok(unsafe { &*elements })
    }

    /// Returns the bytes of a host frame, as elements that can be written.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        let elements = self.on_host()?;
        // SAFETY: the owner holds the bytes, which are initialised and borrowed exclusively, and any bits are
        // a `T`.
        Ok(unsafe { &mut *elements })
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
        if self.is_empty() {
            return Ok(());
        }
        let (stream, direction) = match (&src.stream, &self.stream) {
            (None, None) => {
                self.as_mut_slice::<u8>()?.copy_from_slice(src.as_slice()?);
                return Ok(());
            }
            (Some(_), Some(_)) => return self.copy_from(&src.to_vec::<u8>()?.into()),
            (Some(stream), None) => (stream, Direction::Down),
            (None, Some(stream)) => (stream, Direction::Up),
        };
        let from = src.address as *const u8;
        let to = self.address as *mut u8;
        // SAFETY: both frames hold that many bytes, and the stream has drained, or died, by the end.
        let enqueued = unsafe { stream.copy(direction, from, to, self.len) };
        enqueued.and(stream.synchronize())
    }

    /// Makes a frame that holds `value` as JSON. Needs the feature `serde-1`.
    ///
    /// # Errors
    /// `InvalidArgument` for what JSON would change: NaN, an infinity, `Some(None)` or `Some(())`.
    #[cfg(feature = "serde-1")]
    pub fn from_value(value: &impl serde::Serialize) -> Result<Self> {
        super::json::encode(value)
            .map(Self::from)
            .map_err(|error| Error::invalid(format!("serializing: {error}")))
    }

    /// Reads a frame that [`from_value`](Self::from_value) has made.
    #[cfg(feature = "serde-1")]
    pub fn to_value<V: serde::de::DeserializeOwned>(&self) -> Result<V> {
        serde_json::from_slice(self.as_slice()?)
            .map_err(|error| Error::invalid(format!("deserializing {self:?}: {error}")))
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = if self.is_on_device() { "device" } else { "host" };
        write!(f, "Frame({} bytes on the {place})", self.len)
    }
}
