//! Putting an array on a GPU, wherever it is now.

use allcomm_types::{HostArray, Plain, Result, zeroed_vec};

use crate::array::DeviceArray;
use crate::stream::Stream;

/// The bytes that pass through the host at a time on the way to another GPU.
const PIECE: usize = 8 << 20;

/// An array that can be put on a GPU. Sealed.
pub trait IntoDevice<T: Plain>: sealed::Sealed {
    /// The same values and layout, on `stream`. An array that is already on that GPU is not copied.
    fn into_device(self, stream: &Stream) -> Result<DeviceArray<T>>;
}

mod sealed {
    pub trait Sealed {}
    impl<T> Sealed for &[T] {}
    impl<T> Sealed for &super::HostArray<T> {}
    impl<T> Sealed for super::DeviceArray<T> {}
}

impl<T: Plain> IntoDevice<T> for &[T] {
    fn into_device(self, stream: &Stream) -> Result<DeviceArray<T>> {
        DeviceArray::from_slice(stream, self)
    }
}

impl<T: Plain> IntoDevice<T> for &HostArray<T> {
    fn into_device(self, stream: &Stream) -> Result<DeviceArray<T>> {
        let mut array = DeviceArray::from_slice(stream, self)?;
        array.reshape(self.layout())?;
        Ok(array)
    }
}

impl<T: Plain> IntoDevice<T> for DeviceArray<T> {
    fn into_device(mut self, stream: &Stream) -> Result<DeviceArray<T>> {
        if self.device() == stream.device() {
            self.set_stream(stream)?;
            return Ok(self);
        }
        let mut copy = DeviceArray::uninitialized(stream, self.layout().clone())?;
        copy.is_order_guessed = self.is_order_guessed;
        let most = PIECE.div_ceil(size_of::<T>());
        let mut room = zeroed_vec(self.len().min(most))?;
        for start in (0..self.len()).step_by(most) {
            let range = start..self.len().min(start + room.len());
            let piece = &mut room[..range.len()];
            self.view(range.clone())?.copy_to_slice(piece)?;
            copy.view_mut(range)?.copy_from_slice(piece)?;
        }
        Ok(copy)
    }
}
