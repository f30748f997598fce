//! cudarc's slices and views as buffers.
//!
//! Asking cudarc for the address makes the slice's stream wait for its uses on other streams. The
//! guard that comes with it would record an event for later users to wait on; a call is complete
//! on return, so it is forgotten instead.

use std::mem::forget;

use allcomm_device::driver::RawStream;
use allcomm_types::Element;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice,
};

use super::{Place, Raw, Readable, Writable};

fn place(stream: &CudaStream) -> Place {
    let context = stream.context();
    if !context.is_primary() {
        return Place::Unusable("it belongs to a context other than its GPU's primary one");
    }
    Place::Device { ordinal: context.ordinal(), stream: RawStream(stream.cu_stream() as usize) }
}

macro_rules! readable {
    ($($type:ty),*) => {$(
        impl<T: Element> Readable<T> for $type {
            fn raw(&self) -> Raw<'_> {
                let stream = DeviceSlice::stream(self);
                let (address, guard) = self.device_ptr(stream);
                forget(guard);
                Raw::flat(address as *const T, self.len(), place(stream))
            }
        }
    )*};
}

macro_rules! writable {
    ($($type:ty),*) => {$(
        impl<T: Element> Writable<T> for $type {
            fn raw_mut(&mut self) -> Raw<'_> {
                let (stream, len) = (DeviceSlice::stream(self).clone(), self.len());
                let (address, guard) = self.device_ptr_mut(&stream);
                forget(guard);
                Raw::flat(address as *const T, len, place(&stream))
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);
