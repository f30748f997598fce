//! The few CUDA driver calls that the peers make, directly as a hand-written program would.
//!
//! Each takes a device or a stream, which proves that the driver is loaded. A rank has one
//! thread and one GPU, so a context that has been made current stays so.

use std::ffi::c_int;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::slice;

use allcomm::{Communicator, Device, DeviceArray, Error, ErrorKind, Result, Stream};
use allcomm_cuda_sys::{self as sys, CUresult};

pub fn cuda() -> &'static sys::Cuda {
    sys::load().expect("opening the device loaded it")
}

/// Turns the `code` that the driver's `function` has returned into a result.
pub fn check(code: CUresult, function: &str) -> Result<()> {
    if code == sys::CUDA_SUCCESS {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Device, format!("{function} failed: {}", cuda().describe(code))))
}

/// Makes the GPU's primary context this thread's.
pub fn bind(device: &Device) -> Result<()> {
    let mut handle = 0;
    let mut context = ptr::null_mut();
    // SAFETY: both outputs can be written. The context is never released, as allcomm's hold on it isn't.
    unsafe {
        check(cuda().cuDeviceGet(&mut handle, device.ordinal() as c_int), "cuDeviceGet")?;
        check(cuda().cuDevicePrimaryCtxRetain(&mut context, handle), "cuDevicePrimaryCtxRetain")?;
        check(cuda().cuCtxSetCurrent(context), "cuCtxSetCurrent")
    }
}

/// Makes a stream on this rank's GPU, and makes that GPU's context current for the peers.
pub fn open_stream(world: &Communicator) -> Result<Stream> {
    let device = world.device()?;
    bind(&device)?;
    device.new_stream()
}

/// Enqueues a copy of `src` to the host.
///
/// # Safety
/// Both arrays must stay allocated and otherwise unused until `stream` has been waited for.
pub unsafe fn copy_down(src: &DeviceArray<f64>, dst: &mut [f64], stream: &Stream) -> Result<()> {
    assert_eq!(src.len(), dst.len());
    if src.is_empty() {
        return Ok(());
    }
    let bytes = size_of_val(dst);
    let stream = stream.as_raw().cast();
    let src = src.as_ptr() as sys::CUdeviceptr;
    let dst = dst.as_mut_ptr().cast();
    // SAFETY: both hold this many bytes, and the caller keeps them allocated until the copy is over.
    check(unsafe { cuda().cuMemcpyDtoHAsync_v2(dst, src, bytes, stream) }, "cuMemcpyDtoHAsync")
}

/// Enqueues a copy of `src` to the GPU.
///
/// # Safety
/// Both arrays must stay allocated and otherwise unused until `stream` has been waited for.
pub unsafe fn copy_up(src: &[f64], dst: &mut DeviceArray<f64>, stream: &Stream) -> Result<()> {
    assert_eq!(src.len(), dst.len());
    if src.is_empty() {
        return Ok(());
    }
    let bytes = size_of_val(src);
    let stream = stream.as_raw().cast();
    let src = src.as_ptr().cast();
    let dst = dst.as_mut_ptr() as sys::CUdeviceptr;
    // SAFETY: both hold this many bytes, and the caller keeps them allocated until the copy is over.
    check(unsafe { cuda().cuMemcpyHtoDAsync_v2(dst, src, bytes, stream) }, "cuMemcpyHtoDAsync")
}

/// Copies `src` to `dst`, which is on the same stream, and waits.
pub fn copy_within(src: &DeviceArray<f64>, dst: &mut DeviceArray<f64>) -> Result<()> {
    assert_eq!(src.len(), dst.len());
    assert_eq!(src.stream(), dst.stream());
    if src.is_empty() {
        return Ok(());
    }
    let bytes = src.len() * size_of::<f64>();
    let stream = src.stream().as_raw().cast();
    let from = src.as_ptr() as sys::CUdeviceptr;
    let to = dst.as_mut_ptr() as sys::CUdeviceptr;
    // SAFETY: both hold this many bytes, and stay borrowed until the wait below is over.
    let code = unsafe { cuda().cuMemcpyDtoDAsync_v2(to, from, bytes, stream) };
    check(code, "cuMemcpyDtoDAsync")?;
    wait(src.stream())
}

/// Device memory that comes straight from the driver.
pub struct Allocation(sys::CUdeviceptr);

impl Allocation {
    pub fn new(_device: &Device, size: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the context is current, and `address` can be written.
        check(unsafe { cuda().cuMemAlloc_v2(&mut address, size) }, "cuMemAlloc")?;
        Ok(Self(address))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory came from `cuMemAlloc`, and was never used.
        unsafe { cuda().cuMemFree_v2(self.0) };
    }
}

/// Waits for all work on `stream`.
pub fn wait(stream: &Stream) -> Result<()> {
    // SAFETY: the stream is live.
    check(unsafe { cuda().cuStreamSynchronize(stream.as_raw().cast()) }, "cuStreamSynchronize")
}

/// Page-locked host memory. It is not write-combined, because the CPU reads it.
pub struct Pinned {
    address: *mut f64,
    len: usize,
}

impl Pinned {
    pub fn zeros(device: &Device, len: usize) -> Result<Self> {
        bind(device)?;
        // The driver gives no address for zero bytes, and an empty slice still needs one.
        let mut address = ptr::null_mut();
        let bytes = len.max(1) * size_of::<f64>();
        // SAFETY: the context is current, and on success `address` holds `bytes` bytes.
        unsafe {
            check(cuda().cuMemHostAlloc(&mut address, bytes, 0), "cuMemHostAlloc")?;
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
        // SAFETY: the memory is initialised, aligned for any type, and borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.address, self.len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory came from `cuMemHostAlloc`, and every copy has been waited for.
        unsafe { cuda().cuMemFreeHost(self.address.cast()) };
    }
}
