//! cudarc's slices and views as buffers.
//!
//! Asking cudarc for the address makes the slice's stream wait for its uses on other streams. The
//! guard that comes with it would record an event for later users to wait on; most calls are
//! complete on return, so it is forgotten instead, and those that only enqueue ask again afterwards.

use std::mem::forget;
use std::sync::Arc;

use allcomm_device::driver::RawStream;
use allcomm_device::{Device, DeviceArray, Stream};
use allcomm_engine::raw::{Place, Raw};
use allcomm_types::{Layout, Plain, Result};
use bytemuck::AnyBitPattern;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice,
};

use super::traits::{OnDevice, Owned, Readable, Writable};

/// Where the arrays on `stream` are.
fn place(stream: &CudaStream) -> Place {
    let context = stream.context();
    if !context.is_primary() {
        return Place::Unusable("it belongs to a context other than its GPU's primary one");
    }
    let stream = RawStream::from_foreign(stream.cu_stream() as usize);
    Place::Device { ordinal: context.ordinal(), stream }
}

/// One of our streams that is cudarc's `stream`, and keeps it alive.
fn adopt(stream: &Arc<CudaStream>) -> Result<Stream> {
    let Place::Device { ordinal, stream: raw } = place(stream) else {
        return Err(place(stream).unusable());
    };
    // SAFETY: it is a stream of the primary context, which lives as long as its owner.
    Ok(unsafe { Stream::from_owner(&Device::open(ordinal)?, raw, stream.clone()) })
}

/// Lets calls read each of cudarc's types.
macro_rules! readable {
    ($($type:ty),*) => {$(
        impl<T: Plain> OnDevice<T> for $type {}

        impl<T: Plain> Readable<T> for $type {
            type Fresh = DeviceArray<T>;

            fn fresh(&self, layout: Layout) -> Result<DeviceArray<T>> {
                DeviceArray::uninitialized(&adopt(DeviceSlice::stream(self))?, layout)
            }

            fn is_foreign(&self) -> bool {
                true
            }

            fn note_read(&self) {
                drop(self.device_ptr(DeviceSlice::stream(self)));
            }

            fn raw(&self) -> Raw<'_> {
                let stream = DeviceSlice::stream(self);
                let (address, guard) = self.device_ptr(stream);
                forget(guard);
                Raw::flat(address as *const T, self.len(), place(stream))
            }
        }
    )*};
}

/// Lets calls write each of cudarc's types.
macro_rules! writable {
    ($($type:ty),*) => {$(
        // cudarc downloads without a check, so all bits must be a value.
        impl<T: Plain + AnyBitPattern> Writable<T> for $type {
            fn note_write(&mut self) {
                let stream = DeviceSlice::stream(self).clone();
                drop(self.device_ptr_mut(&stream));
            }

            fn raw_mut(&mut self) -> Raw<'_> {
                let stream = DeviceSlice::stream(self).clone();
                let len = self.len();
                let (address, guard) = self.device_ptr_mut(&stream);
                forget(guard);
                Raw::flat(address as *const T, len, place(&stream))
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);

impl<T: Plain + AnyBitPattern> Owned<T> for CudaSlice<T> {}
