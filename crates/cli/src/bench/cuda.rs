//! The few CUDA driver calls that the peers make, directly as a hand-written program would.
//!
//! Each takes a device or a stream, which proves that the driver is loaded. The benchmark has one
//! thread and one GPU, so the context that allcomm made current stays so.

use std::ops::{Deref, DerefMut};
use std::ptr;
use std::slice;

use allcomm::{Device, DeviceArray, Error, ErrorKind, Result, Stream};
use cudarc::driver::sys::{self, CUresult};

fn check(code: CUresult, function: &str) -> Result<()> {
    match code {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Error::new(ErrorKind::Device, format!("{function} failed: {code:?}"))),
    }
}

/// Enqueues a copy of `src` to the host.
///
/// # Safety
/// Both stay allocated and otherwise unused until `stream` has been waited for.
pub unsafe fn copy_down(src: &DeviceArray<f64>, dst: &mut [f64], stream: &Stream) -> Result<()> {
    assert_eq!(src.len(), dst.len());
    if src.is_empty() {
        return Ok(());
    }
    let (bytes, stream) = (size_of_val(dst), stream.as_raw().cast());
    let (src, dst) = (src.as_ptr() as sys::CUdeviceptr, dst.as_mut_ptr().cast());
    // SAFETY: both hold this many bytes, and the caller keeps them.
    check(unsafe { sys::cuMemcpyDtoHAsync_v2(dst, src, bytes, stream) }, "cuMemcpyDtoHAsync")
}

/// Enqueues a copy of `src` to the GPU.
///
/// # Safety
/// As for [`copy_down`].
pub unsafe fn copy_up(src: &[f64], dst: &mut DeviceArray<f64>, stream: &Stream) -> Result<()> {
    assert_eq!(src.len(), dst.len());
    if src.is_empty() {
        return Ok(());
    }
    let (bytes, stream) = (size_of_val(src), stream.as_raw().cast());
    let (src, dst) = (src.as_ptr().cast(), dst.as_mut_ptr() as sys::CUdeviceptr);
    // SAFETY: both hold this many bytes, and the caller keeps them.
    check(unsafe { sys::cuMemcpyHtoDAsync_v2(dst, src, bytes, stream) }, "cuMemcpyHtoDAsync")
}

/// Waits for all work on `stream`.
pub fn wait(stream: &Stream) -> Result<()> {
    // SAFETY: the stream is live.
    check(unsafe { sys::cuStreamSynchronize(stream.as_raw().cast()) }, "cuStreamSynchronize")
}

/// Page-locked host memory. Unlike cudarc's it is not write-combined, because the CPU reads it.
pub struct Pinned {
    address: *mut f64,
    len: usize,
}

impl Pinned {
    pub fn zeros(device: &Device, len: usize) -> Result<Self> {
        device.driver().bind()?;
        // The driver gives no address for zero bytes, and an empty slice still needs one.
        let (mut address, bytes) = (ptr::null_mut(), len.max(1) * size_of::<f64>());
        // SAFETY: the context is current, and on success `address` holds `bytes` bytes.
        unsafe {
            check(sys::cuMemHostAlloc(&mut address, bytes, 0), "cuMemHostAlloc")?;
            address.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(Self { address: address.cast(), len })
    }
}

impl Deref for Pinned {
    type Target = [f64];

    fn deref(&self) -> &[f64] {
        // SAFETY: the memory is initialised, aligned for any type, and ours.
        unsafe { slice::from_raw_parts(self.address, self.len) }
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [f64] {
        // SAFETY: as above, and borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.address, self.len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it came from `cuMemHostAlloc`, and every copy has been waited for.
        unsafe { sys::cuMemFreeHost(self.address.cast()) };
    }
}
