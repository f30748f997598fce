//! The real driver: a GPU's primary context.
//!
//! While a program captures a graph, three kinds of call from any thread would ruin it:
//!
//! - In CUDA's default capture mode: queries, waits, allocations, frees and pinning. Every call here is
//!   made under a [`Current`], which relaxes the mode. That costs 20 ns on an H100's host.
//! - In any mode, `cuCtxSynchronize`. Freeing memory waits for all streams too, and is harmless.
//! - In any mode, the use of a captured stream, for which see [`Cuda::enter`].

use std::ffi::{CStr, c_char};
use std::sync::{Arc, OnceLock};
use std::{fmt, ptr};

use allcomm_cuda_sys as sys;
use allcomm_types::Result;
use allcomm_types::units::Bytes;

use super::kernels::Kernels;
use super::start::{count, load};
use super::status::{call, check, ready};
use super::{copies, flags, graphs};
use crate::background::wait_for_capture;
use crate::driver::{
    Attached, CaptureMode, Current, Direction, Driver, Flag, Identity, ImportedMemory, IpcHandle,
    RawContext, RawEvent, RawGraph, RawStream, Rows, RowsOnHost, copy_each_row,
};
use crate::interlock::stalling;
use crate::kernel::Kernel;

/// Reads a `c_char`, which is signed on x86-64 and not on Arm, as a byte.
fn unsigned(byte: c_char) -> u8 {
    byte.to_ne_bytes()[0]
}

/// Retains the primary context of a GPU that [`count`] has counted.
pub(crate) fn open(ordinal: usize) -> Result<Arc<dyn Driver>> {
    let api = load()?;
    let mut device = 0;
    let mut version = 0;
    let mut context = ptr::null_mut();
    let mut name = [0 as c_char; 256];
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    // SAFETY: the driver is initialised, each output can be written, and the name keeps a final NUL.
    let name = unsafe {
        call!(api, cuDeviceGet(&mut device, ordinal as i32))?;
        call!(api, cuDriverGetVersion(&mut version))?;
        call!(api, cuDeviceGetName(name.as_mut_ptr(), name.len() as i32 - 1, device))?;
        call!(api, cuDeviceGetUuid_v2(&mut uuid, device))?;
        call!(api, cuDevicePrimaryCtxRetain(&mut context, device))?;
        CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned()
    };
    let uuid = uuid.bytes.map(unsigned);
    // The driver writes 12.4 as 12040.
    let major = version as u32 / 1000;
    let minor = version as u32 % 1000 / 10;
    let identity = Identity { ordinal, uuid, name, cuda_version: (major, minor) };
    Ok(Arc::new(Cuda { api, identity, context, kernels: OnceLock::new(), anchor: OnceLock::new() }))
}

/// One GPU's primary context.
struct Cuda {
    api: &'static sys::Cuda,
    identity: Identity,
    context: sys::CUcontext,
    kernels: OnceLock<Kernels>,
    /// A byte that is never freed, so that the driver keeps the 2 MiB around it for the next such byte.
    anchor: OnceLock<Option<usize>>,
}

// SAFETY: the driver API is thread-safe, and every method binds the context first.
unsafe impl Send for Cuda {}
// SAFETY: the handles never change, and the driver lets threads use them at once.
unsafe impl Sync for Cuda {}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cuda").field(&self.identity).finish()
    }
}

impl Cuda {
    /// Makes the context current for a call on `stream`. The program's own threads may mean their work
    /// to be captured; ours never do, and wait.
    ///
    /// # Safety
    /// `stream` is live.
    #[inline]
    unsafe fn enter(&self, stream: RawStream) -> Result<Current<'_>> {
        let current = Current::new(self)?;
        // SAFETY: the context is current, and the caller keeps the stream live.
        let is_captured = || unsafe { self.is_captured(stream) };
        if is_captured() {
            wait_for_capture(is_captured)?;
        }
        Ok(current)
    }

    /// Whether using `stream` now would join or ruin a capture.
    ///
    /// # Safety
    /// The context is current, and `stream` is live.
    #[inline]
    unsafe fn is_captured(&self, stream: RawStream) -> bool {
        let mut status = sys::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the caller has the context current and the stream live, and `status` can be written.
        let code = unsafe { self.api.cuStreamIsCapturing(stream.0 as _, &mut status) };
        code == sys::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
            || status != sys::CU_STREAM_CAPTURE_STATUS_NONE
    }

    fn kernels(&self) -> Result<&Kernels> {
        if let Some(kernels) = self.kernels.get() {
            return Ok(kernels);
        }
        let _current = Current::new(self)?;
        // Threads take turns here, so only the first compiles.
        stalling(|| {
            if let Some(kernels) = self.kernels.get() {
                return Ok(kernels);
            }
            let kernels = Kernels::load(self.api)?;
            Ok(self.kernels.get_or_init(|| kernels))
        })
    }
}

/// Binds the context and makes a driver call inside a method of [`Driver`], with that method's handles and addresses.
macro_rules! bound {
    ($cuda:ident on $stream:ident, $function:ident($($argument:expr),*)) => {
        // SAFETY: the context is current. The outputs can be written, and a `Driver`'s caller keeps the handles live and the
        // memory valid.
        unsafe { $cuda.enter($stream).and_then(|_current| call!($cuda.api, $function($($argument),*))) }
    };
    ($cuda:ident, $function:ident($($argument:expr),*)) => {
        // SAFETY: the context is current. The outputs can be written, and a `Driver`'s caller keeps the handles live and the
        // memory valid.
        Current::new($cuda).and_then(|_current| unsafe { call!($cuda.api, $function($($argument),*)) })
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
            call!(self.api, cuCtxGetCurrent(&mut current))?;
            if current == self.context {
                return Ok(None);
            }
            call!(self.api, cuCtxSetCurrent(self.context))?;
        }
        Ok(if current.is_null() { None } else { Some(RawContext(current as usize)) })
    }

    unsafe fn restore(&self, context: RawContext) {
        // SAFETY: the caller keeps the context live.
        unsafe { self.api.cuCtxSetCurrent(context.0 as _) };
    }

    fn exchange_capture_mode(&self, CaptureMode(mut mode): CaptureMode) -> CaptureMode {
        // SAFETY: `mode` can be written, and the driver checks its value.
        unsafe { self.api.cuThreadExchangeStreamCaptureMode(&mut mode) };
        CaptureMode(mode)
    }

    fn other_contexts(&self) -> Vec<usize> {
        let is_active = |&ordinal: &usize| {
            let mut device = 0;
            let mut flags = 0;
            let mut active = 0;
            // SAFETY: the driver is initialised, and a call that fails leaves `active` at 0.
            unsafe {
                self.api.cuDeviceGet(&mut device, ordinal as i32);
                self.api.cuDevicePrimaryCtxGetState(device, &mut flags, &mut active);
            }
            ordinal != self.identity.ordinal && active != 0
        };
        (0..count().unwrap_or(0)).filter(is_active).collect()
    }

    fn synchronize(&self) -> Result<()> {
        // Freeing a byte waits for all streams, and ruins no capture. With the anchor, it takes 3 us on an idle H100.
        self.anchor.get_or_init(|| self.allocate(1).ok().map(|address| address as usize));
        match self.allocate(1) {
            Ok(byte) => stalling(|| bound!(self, cuMemFree_v2(byte as u64))),
            // Not waiting would be worse than ruining a capture.
            Err(_) => bound!(self, cuCtxSynchronize()),
        }
    }

    fn allocate(&self, bytes: usize) -> Result<*mut u8> {
        let mut address = 0;
        let ordinal = self.identity.ordinal;
        bound!(self, cuMemAlloc_v2(&mut address, bytes)).map_err(|error| {
            error.during(format!("allocating {} on GPU {ordinal}", Bytes(bytes)))
        })?;
        Ok(address as *mut u8)
    }

    unsafe fn free(&self, address: *mut u8) {
        // For memory from `cuMemAlloc` it waits for all streams, which a test checks.
        let _ = stalling(|| bound!(self, cuMemFree_v2(address as u64)));
    }

    unsafe fn export(&self, allocation: *mut u8) -> Result<IpcHandle> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        bound!(self, cuIpcGetMemHandle(&mut handle, allocation as u64))?;
        Ok(handle.reserved.map(unsigned))
    }

    fn import(&self, handle: &IpcHandle) -> Result<ImportedMemory> {
        let handle = sys::CUipcMemHandle { reserved: handle.map(|byte| byte as c_char) };
        let flags = sys::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
        let mut address = 0;
        let mut start = 0;
        let mut size = 0;
        bound!(self, cuIpcOpenMemHandle_v2(&mut address, handle, flags))?;
        if let Err(error) = bound!(self, cuMemGetAddressRange_v2(&mut start, &mut size, address)) {
            // SAFETY: it was just mapped, and is used no more.
            unsafe { self.close_import(address as *mut u8) };
            return Err(error);
        }
        Ok(ImportedMemory { address: address as *mut u8, size: size - (address - start) as usize })
    }

    unsafe fn close_import(&self, address: *mut u8) {
        // It waits for all streams before it unmaps, which a test checks.
        let _ = stalling(|| bound!(self, cuIpcCloseMemHandle(address as u64)));
    }

    unsafe fn pin(&self, host: *mut u8, bytes: usize) -> Result<()> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        bound!(self, cuMemHostRegister_v2(host.cast(), bytes, flags))
            .map_err(|error| error.during(format!("pinning {} of host memory", Bytes(bytes))))
    }

    unsafe fn unpin(&self, host: *mut u8) {
        let _ = stalling(|| bound!(self, cuMemHostUnregister(host.cast())));
    }

    unsafe fn address_on_device(&self, host: *mut u8) -> Result<*mut u8> {
        let mut address = 0;
        bound!(self, cuMemHostGetDevicePointer_v2(&mut address, host.cast(), 0))?;
        Ok(address as *mut u8)
    }

    fn enable_peer(&self, ordinal: usize) -> Result<()> {
        let mut device = 0;
        let mut peer = ptr::null_mut();
        let _current = Current::new(self)?;
        bound!(self, cuDeviceGet(&mut device, ordinal as i32))?;
        bound!(self, cuDevicePrimaryCtxRetain(&mut peer, device))?;
        // SAFETY: this context is current, and the other is retained for good.
        match stalling(|| unsafe { self.api.cuCtxEnablePeerAccess(peer, 0) }) {
            sys::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            code => check(self.api, code, "cuCtxEnablePeerAccess"),
        }
    }

    fn create_stream(&self) -> Result<RawStream> {
        let mut stream = ptr::null_mut();
        let flags = sys::CU_STREAM_NON_BLOCKING;
        bound!(self, cuStreamCreate(&mut stream, flags))?;
        Ok(RawStream(stream as usize))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        let _ = bound!(self, cuStreamDestroy_v2(stream.0 as _));
    }

    unsafe fn stream_is_captured(&self, stream: RawStream) -> bool {
        // SAFETY: the context is current, and the caller keeps the stream live.
        Current::new(self).is_ok_and(|_current| unsafe { self.is_captured(stream) })
    }

    unsafe fn stream_id(&self, stream: RawStream) -> Result<u64> {
        let mut id = 0;
        bound!(self, cuStreamGetId(stream.0 as _, &mut id))?;
        Ok(id)
    }

    unsafe fn stream_is_blocking(&self, stream: RawStream) -> Result<bool> {
        let mut flags = 0;
        bound!(self, cuStreamGetFlags(stream.0 as _, &mut flags))?;
        Ok(flags & sys::CU_STREAM_NON_BLOCKING == 0)
    }

    unsafe fn stream_is_idle(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: the caller keeps the stream live.
        let _current = unsafe { self.enter(stream) }?;
        // SAFETY: the caller keeps the stream live.
        ready(self.api, unsafe { self.api.cuStreamQuery(stream.0 as _) }, "cuStreamQuery")
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        bound!(self on stream, cuStreamSynchronize(stream.0 as _))
    }

    fn create_event(&self) -> Result<RawEvent> {
        let mut event = ptr::null_mut();
        let flags = sys::CU_EVENT_DISABLE_TIMING;
        bound!(self, cuEventCreate(&mut event, flags))?;
        Ok(RawEvent(event as usize))
    }

    unsafe fn destroy_event(&self, event: RawEvent) {
        let _ = bound!(self, cuEventDestroy_v2(event.0 as _));
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        bound!(self on stream, cuEventRecord(event.0 as _, stream.0 as _))
    }

    unsafe fn stream_wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        bound!(self on stream, cuStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    unsafe fn event_is_done(&self, event: RawEvent) -> Result<bool> {
        let _current = Current::new(self)?;
        // SAFETY: the context is current, and the caller keeps the event live.
        ready(self.api, unsafe { self.api.cuEventQuery(event.0 as _) }, "cuEventQuery")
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
        // SAFETY: the caller keeps the stream live.
        let _current = unsafe { self.enter(stream) }?;
        // SAFETY: the context is current, and the caller keeps the stream and both ranges until the copy is over.
        unsafe { copies::copy(self.api, direction, src, dst, bytes, stream) }
    }

    unsafe fn copy_strided(
        &self,
        direction: Direction,
        src: *const u8,
        dst: *mut u8,
        rows: Rows,
        on_host: RowsOnHost,
        stream: RawStream,
    ) -> Result<()> {
        if rows.count > 1 && usize::try_from(rows.stride).is_ok_and(|pitch| pitch >= rows.bytes) {
            let copy = copies::describe(direction, src, dst, rows, on_host);
            // The driver refuses rows in several allocations, and too wide a pitch.
            if bound!(self on stream, cuMemcpy2DAsync_v2(&copy, stream.0 as _)).is_ok() {
                return Ok(());
            }
        }
        // SAFETY: the caller keeps the stream live, and every row valid on both sides.
        unsafe { copy_each_row(self, direction, src, dst, rows, on_host, stream) }
    }

    unsafe fn fill(&self, dst: *mut u8, value: u8, bytes: usize, stream: RawStream) -> Result<()> {
        bound!(self on stream, cuMemsetD8Async(dst as _, value, bytes, stream.0 as _))
    }

    fn load_kernels(&self) -> Result<()> {
        self.kernels().map(drop)
    }

    unsafe fn launch(&self, kernel: Kernel, stream: RawStream) -> Result<()> {
        // SAFETY: the caller keeps the stream live.
        let _current = unsafe { self.enter(stream) }?;
        // SAFETY: the context is current, and the caller keeps the stream and the kernel's memory.
        unsafe { self.kernels()?.launch(self.api, kernel, stream) }
    }

    unsafe fn signal(&self, flags: &[Flag], stream: RawStream) -> Result<()> {
        // SAFETY: the context is current, and the caller keeps the stream and the words.
        unsafe { self.enter(stream).and_then(|_current| flags::signal(self.api, flags, stream)) }
    }

    unsafe fn capture_id(&self, stream: RawStream) -> Result<Option<u64>> {
        let _current = Current::new(self)?;
        // SAFETY: the context is current, and the caller keeps the stream live.
        Ok(unsafe { graphs::capture_of(self.api, stream) }?.map(|capture| capture.id))
    }

    unsafe fn attach_to_capture(&self, stream: RawStream, object: Attached) -> Result<()> {
        // SAFETY: the context is current, and the caller keeps the stream live.
        Current::new(self).and_then(|_current| unsafe { graphs::attach(self.api, stream, object) })
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        bound!(self, cuStreamBeginCapture_v2(stream.0 as _, sys::CU_STREAM_CAPTURE_MODE_RELAXED))
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        // SAFETY: the context is current, and the caller keeps the stream live.
        Current::new(self).and_then(|_current| unsafe { graphs::finish(self.api, stream) })
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> Result<()> {
        bound!(self on stream, cuGraphLaunch(graph.0 as _, stream.0 as _))
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) {
        let _ = bound!(self, cuGraphExecDestroy(graph.0 as _));
    }
}
