//! The real driver, through cudarc's raw bindings.
//!
//! cudarc's safe layer is not used: its pinned memory is write-combined, its slices can't be
//! exported to another process, and it panics where the library is missing.

mod kernels;
pub mod pointers;

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::{Arc, LazyLock, OnceLock};

use allcomm_types::units::Bytes;
use allcomm_types::{Error, ErrorKind, Result};
use cudarc::driver::sys::{self, CUresult};

use crate::driver::{
    Current, Direction, Driver, Fold, Identity, IpcHandle, RawContext, RawEvent, RawStream,
};
use kernels::Kernels;

/// Makes a driver call, and turns its code into a `Result`. Needs an `unsafe` block.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::cuda::check(cudarc::driver::sys::$function($($argument),*), stringify!($function))
    };
}
use call;

#[inline]
fn check(code: CUresult, function: &str) -> Result<()> {
    if code == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(code, function)) }
}

#[cold]
fn failure(code: CUresult, function: &str) -> Error {
    let mut text = ptr::null();
    // SAFETY: a code came back, so the library is loaded; the text is static or stays null.
    let text = unsafe {
        sys::cuGetErrorString(code, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let out_of_memory = code == CUresult::CUDA_ERROR_OUT_OF_MEMORY;
    let kind = if out_of_memory { ErrorKind::OutOfMemory } else { ErrorKind::Device };
    Error::new(
        kind,
        format!("{function} failed: {} (CUDA error {})", text.to_string_lossy(), code as u32),
    )
}

/// The result of a query, for which "not ready" is an answer.
fn ready(code: CUresult, function: &str) -> Result<bool> {
    if code == CUresult::CUDA_ERROR_NOT_READY {
        Ok(false)
    } else {
        check(code, function).map(|()| true)
    }
}

/// Loads the driver, and counts its GPUs.
pub(crate) fn count() -> Result<usize> {
    static COUNT: LazyLock<Result<usize>> = LazyLock::new(|| {
        let unavailable = |why: &str| Error::new(ErrorKind::Unavailable, why);
        // SAFETY: this only tries to load NVIDIA's driver library.
        if !unsafe { sys::is_culib_present() } {
            return Err(unavailable(
                "no CUDA driver: libcuda.so.1 was not found on the library search path",
            ));
        }
        let mut count = 0;
        // SAFETY: the library is present, and `count` can be written.
        unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) }
            .map_err(|error| unavailable(&format!("libcuda.so.1 found no usable GPU: {error}")))?;
        if count == 0 { Err(unavailable("libcuda.so.1 found no GPU")) } else { Ok(count as usize) }
    });
    COUNT.clone()
}

/// Retains the primary context of a GPU that [`count`] has counted.
pub(crate) fn open(ordinal: usize) -> Result<Arc<dyn Driver>> {
    let (mut device, mut version, mut context) = (0, 0, ptr::null_mut());
    let (mut name, mut uuid) = ([0 as c_char; 256], sys::CUuuid { bytes: [0; 16] });
    // SAFETY: the driver is initialised, each output can be written, and the name keeps a final NUL.
    let name = unsafe {
        call!(cuDeviceGet(&mut device, ordinal as i32))?;
        call!(cuDriverGetVersion(&mut version))?;
        call!(cuDeviceGetName(name.as_mut_ptr(), name.len() as i32 - 1, device))?;
        call!(cuDeviceGetUuid_v2(&mut uuid, device))?;
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned()
    };
    let (uuid, version) = (uuid.bytes.map(|byte| byte as u8), version as u32);
    let identity =
        Identity { ordinal, uuid, name, cuda_version: (version / 1000, version % 1000 / 10) };
    Ok(Arc::new(Cuda { identity, context, kernels: OnceLock::new() }))
}

/// The driver hands a shorter upload to the compute engine, which processes take turns on: with
/// four on one H200 it takes 556 us. As two rows it goes to a copy engine, and takes 17 us.
const INLINED_BELOW: usize = 32 << 10;

fn two_rows_up(src: *const u8, dst: *mut u8, row: usize) -> sys::CUDA_MEMCPY2D {
    sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_HOST,
        srcHost: src.cast(),
        srcDevice: 0,
        srcArray: ptr::null_mut(),
        srcPitch: row,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstHost: ptr::null_mut(),
        dstDevice: dst as _,
        dstArray: ptr::null_mut(),
        dstPitch: row,
        WidthInBytes: row,
        Height: 2,
    }
}

#[derive(Debug)]
struct Cuda {
    identity: Identity,
    context: sys::CUcontext,
    kernels: OnceLock<Kernels>,
}

// SAFETY: the driver API is thread-safe, and every method binds the context first.
unsafe impl Send for Cuda {}
// SAFETY: as above.
unsafe impl Sync for Cuda {}

impl Cuda {
    fn kernels(&self) -> Result<&Kernels> {
        if let Some(kernels) = self.kernels.get() {
            return Ok(kernels);
        }
        let _current = Current::new(self)?;
        let kernels = Kernels::load()?;
        Ok(self.kernels.get_or_init(|| kernels))
    }
}

/// Binds the context and makes a driver call whose handles and addresses the caller vouches for.
macro_rules! bound {
    ($cuda:ident, $function:ident($($argument:expr),*)) => {
        // SAFETY: the context is current, and the contract of `Driver` covers the arguments.
        Current::new($cuda).and_then(|_current| unsafe { call!($function($($argument),*)) })
    };
}

// A failed release has no remedy, and is normal once the driver has shut down at exit.
impl Driver for Cuda {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn bind(&self) -> Result<Option<RawContext>> {
        let mut current = ptr::null_mut();
        // SAFETY: the context is retained for the life of the process.
        unsafe {
            call!(cuCtxGetCurrent(&mut current))?;
            if current == self.context {
                return Ok(None);
            }
            call!(cuCtxSetCurrent(self.context))?;
        }
        Ok((!current.is_null()).then_some(RawContext(current as usize)))
    }

    unsafe fn restore(&self, context: RawContext) {
        // SAFETY: the caller vouches for the handle.
        unsafe { sys::cuCtxSetCurrent(context.0 as _) };
    }

    fn other_contexts(&self) -> Vec<usize> {
        let is_active = |&ordinal: &usize| {
            let (mut device, mut flags, mut active) = (0, 0, 0);
            // SAFETY: the driver is initialised, and a call that fails leaves `active` at 0.
            unsafe {
                sys::cuDeviceGet(&mut device, ordinal as i32);
                sys::cuDevicePrimaryCtxGetState(device, &mut flags, &mut active);
            }
            ordinal != self.identity.ordinal && active != 0
        };
        (0..count().unwrap_or(0)).filter(is_active).collect()
    }

    fn synchronize(&self) -> Result<()> {
        bound!(self, cuCtxSynchronize())
    }

    fn allocate(&self, bytes: usize) -> Result<*mut u8> {
        let (mut address, ordinal) = (0, self.identity.ordinal);
        bound!(self, cuMemAlloc_v2(&mut address, bytes)).map_err(|error| {
            error.during(format!("allocating {} on GPU {ordinal}", Bytes(bytes)))
        })?;
        Ok(address as *mut u8)
    }

    unsafe fn free(&self, address: *mut u8) {
        // `cuMemFree` usually waits by itself, but is not documented to.
        let _ = self.synchronize();
        let _ = bound!(self, cuMemFree_v2(address as u64));
    }

    unsafe fn export(&self, allocation: *mut u8) -> Result<IpcHandle> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        bound!(self, cuIpcGetMemHandle(&mut handle, allocation as u64))?;
        Ok(handle.reserved.map(|byte| byte as u8))
    }

    fn import(&self, handle: &IpcHandle) -> Result<(*mut u8, usize)> {
        let handle = sys::CUipcMemHandle { reserved: handle.map(|byte| byte as c_char) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let (mut address, mut start, mut size) = (0, 0, 0);
        bound!(self, cuIpcOpenMemHandle_v2(&mut address, handle, flags))?;
        // SAFETY: it was just mapped, and is used no more.
        let close = |_: &Error| unsafe { self.close_import(address as *mut u8) };
        bound!(self, cuMemGetAddressRange_v2(&mut start, &mut size, address)).inspect_err(close)?;
        Ok((address as *mut u8, size - (address - start) as usize))
    }

    unsafe fn close_import(&self, address: *mut u8) {
        let _ = self.synchronize();
        let _ = bound!(self, cuIpcCloseMemHandle(address as u64));
    }

    unsafe fn pin(&self, host: *mut u8, bytes: usize) -> Result<()> {
        bound!(self, cuMemHostRegister_v2(host.cast(), bytes, sys::CU_MEMHOSTREGISTER_PORTABLE))
            .map_err(|error| error.during(format!("pinning {} of host memory", Bytes(bytes))))
    }

    unsafe fn unpin(&self, host: *mut u8) {
        let _ = bound!(self, cuMemHostUnregister(host.cast()));
    }

    fn create_stream(&self) -> Result<RawStream> {
        let (mut stream, flags) = (ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING);
        bound!(self, cuStreamCreate(&mut stream, flags as u32))?;
        Ok(RawStream(stream as usize))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        let _ = bound!(self, cuStreamDestroy_v2(stream.0 as _));
    }

    unsafe fn stream_is_idle(&self, stream: RawStream) -> Result<bool> {
        let _current = Current::new(self)?;
        // SAFETY: the caller vouches for the handle.
        ready(unsafe { sys::cuStreamQuery(stream.0 as _) }, "cuStreamQuery")
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        bound!(self, cuStreamSynchronize(stream.0 as _))
    }

    fn create_event(&self) -> Result<RawEvent> {
        let (mut event, flags) = (ptr::null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
        bound!(self, cuEventCreate(&mut event, flags as u32))?;
        Ok(RawEvent(event as usize))
    }

    unsafe fn destroy_event(&self, event: RawEvent) {
        let _ = bound!(self, cuEventDestroy_v2(event.0 as _));
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        bound!(self, cuEventRecord(event.0 as _, stream.0 as _))
    }

    unsafe fn stream_wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        bound!(self, cuStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    unsafe fn event_is_done(&self, event: RawEvent) -> Result<bool> {
        let _current = Current::new(self)?;
        // SAFETY: the caller vouches for the handle.
        ready(unsafe { sys::cuEventQuery(event.0 as _) }, "cuEventQuery")
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> Result<()> {
        bound!(self, cuEventSynchronize(event.0 as _))
    }

    unsafe fn copy(
        &self,
        direction: Direction,
        src: *const u8,
        dst: *mut u8,
        bytes: usize,
        stream: RawStream,
    ) -> Result<()> {
        let stream = stream.0 as sys::CUstream;
        match direction {
            Direction::Up if bytes < INLINED_BELOW => {
                // An odd length ends with a second copy, of the last two bytes.
                let half = bytes / 2;
                if half > 0 {
                    bound!(self, cuMemcpy2DAsync_v2(&two_rows_up(src, dst, half), stream))?;
                }
                match (bytes % 2, half) {
                    (0, _) => Ok(()),
                    (_, 0) => bound!(self, cuMemcpyHtoDAsync_v2(dst as _, src.cast(), 1, stream)),
                    _ => {
                        let last = two_rows_up(
                            src.wrapping_add(bytes - 2),
                            dst.wrapping_add(bytes - 2),
                            1,
                        );
                        bound!(self, cuMemcpy2DAsync_v2(&last, stream))
                    }
                }
            }
            Direction::Up => {
                bound!(self, cuMemcpyHtoDAsync_v2(dst as _, src.cast(), bytes, stream))
            }
            Direction::Down => {
                bound!(self, cuMemcpyDtoHAsync_v2(dst.cast(), src as _, bytes, stream))
            }
            Direction::Within => {
                bound!(self, cuMemcpyDtoDAsync_v2(dst as _, src as _, bytes, stream))
            }
        }
    }

    unsafe fn zero(&self, dst: *mut u8, bytes: usize, stream: RawStream) -> Result<()> {
        bound!(self, cuMemsetD8Async(dst as _, 0, bytes, stream.0 as _))
    }

    fn load_kernels(&self) -> Result<()> {
        self.kernels().map(drop)
    }

    unsafe fn fold(&self, fold: &Fold, stream: RawStream) -> Result<()> {
        let _current = Current::new(self)?;
        // SAFETY: the context is current, and the caller vouches for the rest.
        unsafe { self.kernels()?.fold(fold, stream) }
    }
}
