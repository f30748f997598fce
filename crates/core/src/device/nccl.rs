//! The `nccl` route: NCCL's own collective where it has one that we can use, else pairwise.
//!
//! Pairwise, NCCL only moves bytes and our kernel does the arithmetic. That serves reproducible
//! mode, the types and operators that NCCL lacks, and float minima and maxima, where it drops NaNs.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;

use allcomm_device::driver::{Direction, Fold, RawStream, Sources};
use allcomm_device::{Allocation, Device, Event};
use allcomm_nccl_sys as sys;
use allcomm_types::plan::{Plan, Ranks};
use allcomm_types::{ElementType, Error, ErrorKind, Op, Reduction, Result};

use super::enqueued::Enqueued;
use crate::config::Settings;
use crate::describe::OnDevice;
use crate::engine::{Outcome, confirm};
use crate::link::{Awaited, Waiter, registry};
use crate::mpi::{Comm, runtime};
use crate::pairwise::{self, Wire};

/// The device scratch for pairwise folds, in bytes: a round then lasts many launch latencies even
/// over NVLink.
const CHUNK: usize = 32 << 20;

/// A failed transfer leaves its kernel waiting, so only a long wait need ask about errors.
const POLLS_PER_ERROR_CHECK: u32 = 1024;

/// Makes an NCCL call, and turns its code into a `Result`. Needs an `unsafe` block.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        check($library, $library.$function($($argument),*), stringify!($function))
    };
}

#[inline]
fn check(library: &sys::Nccl, code: sys::ncclResult_t, function: &str) -> Result<()> {
    if code == sys::ncclSuccess {
        return Ok(());
    }
    // SAFETY: both return static text for any argument.
    let [summary, detail] = unsafe {
        [library.ncclGetErrorString(code), library.ncclGetLastError(ptr::null_mut())]
            .map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    Err(Error::new(ErrorKind::Device, format!("{function} failed: {summary} {detail}").trim()))
}

/// # Safety
/// The communicator is live.
unsafe fn health(library: &sys::Nccl, handle: sys::ncclComm_t) -> Result<()> {
    let mut code = sys::ncclSuccess;
    // SAFETY: the caller's promise. NCCL lets any thread ask, at any time.
    unsafe { call!(library, ncclCommGetAsyncError(handle, &mut code)) }?;
    check(library, code, "a transfer of NCCL's")
}

fn load() -> Result<&'static sys::Nccl> {
    sys::load().map_err(|why| Error::new(ErrorKind::Unavailable, why))
}

/// The version of the NCCL that can be loaded, such as `2.28.3`.
pub(crate) fn version() -> Result<String> {
    let (library, mut code) = (load()?, 0);
    // SAFETY: `code` can be written.
    unsafe { call!(library, ncclGetVersion(&mut code)) }?;
    Ok(format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
}

pub(super) struct Nccl {
    library: &'static sys::Nccl,
    /// Null once aborted.
    handle: sys::ncclComm_t,
    device: Device,
    /// Orders the destination's stream after the source's.
    joint: Event,
    reproducible: bool,
    scratch_size: usize,
    /// Made by the first pairwise fold.
    scratch: Option<Allocation>,
    /// Made by the first call that only enqueues.
    enqueued: Option<Arc<Enqueued>>,
}

// SAFETY: NCCL allows any thread to use a communicator, one at a time.
unsafe impl Send for Nccl {}

impl Nccl {
    /// Collective over `comm`. The unique id travels over MPI.
    pub fn set_up(comm: &Comm, device: &Device, settings: &Settings) -> Outcome<Self> {
        let first_version = comm.broadcast(crate::call::digest(version().ok()), 0)?;
        let mut id = sys::ncclUniqueId { internal: [0; 128] };
        let mut begin = || {
            let (library, version) = (load()?, version()?);
            if crate::call::digest(Some(&version)) != first_version {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    format!("its NCCL, {version}, is not rank 0's"),
                ));
            }
            if comm.rank() == 0 {
                // SAFETY: `id` can be written.
                unsafe { call!(library, ncclGetUniqueId(&mut id)) }?;
            }
            Ok(Self {
                library,
                handle: ptr::null_mut(),
                device: device.clone(),
                joint: Event::new(device)?,
                reproducible: settings.reproducible,
                scratch_size: pairwise::scratch_size(
                    settings.chunk_size.unwrap_or(CHUNK),
                    comm.size(),
                ),
                scratch: None,
                enqueued: None,
            })
        };
        let mut nccl = confirm(comm, begin())?;
        id.internal = comm.broadcast(id.internal, 0)?;
        let (rank, ranks, mut handle) = (comm.rank() as i32, comm.size() as i32, ptr::null_mut());
        // SAFETY: the context is current, and all ranks pass the same id.
        let join =
            || unsafe { call!(nccl.library, ncclCommInitRank(&mut handle, ranks, id, rank)) };
        let joined = device.make_current().and_then(|_current| comm.watch().blocking(join));
        if let Err(error) = &joined {
            // The others may wait inside NCCL until the deadline, and never hear the cause.
            runtime::warn(&format!("rank {rank} can't join NCCL: {error}"));
        }
        nccl.handle = if joined.is_ok() { handle } else { ptr::null_mut() };
        static HOOKED: std::sync::Once = std::sync::Once::new();
        HOOKED.call_once(|| runtime::get().end_before_other_exit_handlers());
        confirm(comm, joined).map(|()| nccl)
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch.as_ref().map_or(0, Allocation::size)
    }

    /// Runs `plan` on the destination's stream, after the source's.
    ///
    /// # Safety
    /// `plan` is valid, all ranks pass matching ones, and the streams are live.
    pub unsafe fn run(
        &mut self,
        comm: &Comm,
        plan: &Plan,
        OnDevice { streams, only_enqueues, .. }: OnDevice,
        waiter: &mut Waiter,
    ) -> Outcome<()> {
        let native = plan.pattern.fold.and_then(|reduction| self.native(reduction, plan.size));
        if plan.pattern.fold.is_some() && native.is_none() && self.scratch.is_none() {
            let scratch = self
                .device
                .driver()
                .load_kernels()
                .and_then(|()| Allocation::new(&self.device, self.scratch_size));
            self.scratch = Some(confirm(comm, scratch)?);
        }
        let stream = streams[1];
        if only_enqueues && self.enqueued.is_none() {
            let (library, handle) = (self.library, self.handle as usize);
            // SAFETY: the watch is stopped before the handle is given up.
            let health = Box::new(move || unsafe { health(library, handle as sys::ncclComm_t) });
            // With no watch to be had, the call waits.
            self.enqueued = Enqueued::watch(&self.device, comm.watch().limits(), health).ok();
        }
        // SAFETY: the caller's promise. On return the work is over, or both streams are behind it.
        unsafe {
            // NCCL connects to a peer when it first needs to, and blocks meanwhile.
            let enqueued = comm.watch().blocking(|| self.enqueue(plan, native, streams));
            let outcome = enqueued.and_then(|()| match &self.enqueued {
                Some(enqueued) if only_enqueues => enqueued.note(streams),
                _ => self.wait(stream, waiter),
            });
            if outcome.is_err() {
                // Aborting makes NCCL's kernels give up, and with them the caller's buffers.
                comm.watch().blocking(|| {
                    self.aborter(false).into_iter().for_each(|abort| abort());
                    let _ = self.device.driver().synchronize_stream(stream);
                });
            }
            Ok(outcome?)
        }
    }

    unsafe fn enqueue(
        &self,
        plan: &Plan,
        native: Option<Native>,
        [from, on]: [RawStream; 2],
    ) -> Result<()> {
        let (library, handle, stream) = (self.library, self.handle, on.0 as sys::cudaStream_t);
        let (src, dst) = (plan.src.cast::<c_void>(), plan.dst.cast::<c_void>());
        let mut wire = Transfers { nccl: self, stream: on, grouping: false };
        let _current = self.device.make_current()?;
        // SAFETY: the promise made to `run`.
        unsafe {
            if let Some(earlier) = &self.enqueued {
                // It may be on another stream, and using the scratch memory.
                earlier.end.hold(on)?;
            }
            if from != on {
                self.joint.record_raw(from)?;
                self.joint.hold(on)?;
            }
            let (pattern, bytes) = (plan.pattern, sys::ncclUint8);
            match (pattern.fold, native, pattern.from, pattern.to) {
                _ if plan.block == 0 => Ok(()),
                (_, Some(Native { datatype, size, op }), _, to) => {
                    let n = plan.block / size;
                    match to {
                        _ if pattern.personal => call!(
                            library,
                            ncclReduceScatter(src, dst, n, datatype, op, handle, stream)
                        ),
                        Ranks::All => {
                            call!(library, ncclAllReduce(src, dst, n, datatype, op, handle, stream))
                        }
                        Ranks::Only(root) => {
                            let dst = if plan.receives() { dst } else { src.cast_mut() };
                            call!(
                                library,
                                ncclReduce(src, dst, n, datatype, op, root as i32, handle, stream)
                            )
                        }
                    }
                }
                (Some(reduction), ..) => {
                    let scratch = self.scratch.as_ref().expect("`run` made it");
                    pairwise::fold(&mut wire, plan, reduction, scratch.as_ptr(), scratch.size())
                }
                _ if pattern.personal || plan.varying.is_some() => pairwise::relay(&mut wire, plan),
                (.., Ranks::All, Ranks::All) => {
                    call!(library, ncclAllGather(src, dst, plan.block, bytes, handle, stream))
                }
                (.., Ranks::Only(root), _) => {
                    call!(
                        library,
                        ncclBroadcast(src, dst, plan.block, bytes, root as i32, handle, stream)
                    )
                }
                _ => pairwise::relay(&mut wire, plan),
            }
        }
    }

    /// Polls instead of synchronising, so that the deadline and NCCL's own errors are noticed.
    unsafe fn wait(&self, stream: RawStream, waiter: &mut Waiter) -> Result<()> {
        let mut polls = 0u32;
        waiter.until(Awaited::Unknown, || {
            polls = polls.wrapping_add(1);
            // SAFETY: the stream and the communicator are live.
            unsafe {
                if polls.is_multiple_of(POLLS_PER_ERROR_CHECK) {
                    health(self.library, self.handle)?;
                }
                self.device.driver().stream_is_idle(stream)
            }
        })
    }

    /// How NCCL computes `reduction`, where it may.
    fn native(&self, reduction: Reduction, ranks: usize) -> Option<Native> {
        use ElementType::*;
        let element = reduction.element();
        let op = match reduction.op() {
            _ if self.reproducible => return None,
            Op::Sum => sys::ncclSum,
            // NCCL 2.27 misses the last elements of an average over one rank.
            Op::Avg if ranks == 1 => sys::ncclSum,
            Op::Avg => sys::ncclAvg,
            Op::Prod if !element.is_complex() => sys::ncclProd,
            Op::Min if element.is_integer() => sys::ncclMin,
            Op::Max if element.is_integer() => sys::ncclMax,
            _ => return None,
        };
        let datatype = match element {
            I8 => sys::ncclInt8,
            U8 => sys::ncclUint8,
            I32 => sys::ncclInt32,
            U32 => sys::ncclUint32,
            I64 => sys::ncclInt64,
            U64 => sys::ncclUint64,
            F16 => sys::ncclFloat16,
            Bf16 => sys::ncclBfloat16,
            F32 | Complex32 => sys::ncclFloat32,
            F64 | Complex64 => sys::ncclFloat64,
            _ => return None,
        };
        Some(Native { datatype, size: element.size() >> u8::from(element.is_complex()), op })
    }

    /// Gives up the handle to a function that aborts it, if it is `patient` after all enqueued work.
    fn aborter(&mut self, patient: bool) -> Option<impl FnOnce() + Send + use<>> {
        let handle = std::mem::replace(&mut self.handle, ptr::null_mut()) as usize;
        let (library, device) = (self.library, self.device.clone());
        let enqueued = self.enqueued.take();
        (handle != 0).then_some(move || {
            if let Some(enqueued) = enqueued {
                // If that fails or never ends, the watch ends the job.
                let _ = patient.then(|| enqueued.end.synchronize());
                enqueued.stop();
            }
            if let Ok(_current) = device.make_current() {
                // SAFETY: the handle is live, and nothing else has it.
                unsafe { library.ncclCommAbort(handle as sys::ncclComm_t) };
            }
        })
    }
}

// Aborting may wait for peers to close their connections, which each does in its own time.
impl Drop for Nccl {
    fn drop(&mut self) {
        if let Some(abort) = self.aborter(true) {
            registry::release_in_background(abort);
        }
    }
}

impl std::fmt::Debug for Nccl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Nccl").field("device", &self.device).finish_non_exhaustive()
    }
}

#[derive(Clone, Copy)]
struct Native {
    datatype: sys::ncclDataType_t,
    size: usize,
    op: sys::ncclRedOp_t,
}

/// NCCL's point-to-point calls and our kernel, on one stream, as a [`Wire`].
struct Transfers<'a> {
    nccl: &'a Nccl,
    stream: RawStream,
    grouping: bool,
}

impl Transfers<'_> {
    fn group(&mut self) -> Result<(&'static sys::Nccl, sys::ncclComm_t, sys::cudaStream_t)> {
        if !self.grouping {
            // SAFETY: `flush` ends the group.
            unsafe { call!(self.nccl.library, ncclGroupStart()) }?;
            self.grouping = true;
        }
        Ok((self.nccl.library, self.nccl.handle, self.stream.0 as _))
    }
}

impl Wire for Transfers<'_> {
    unsafe fn send(&mut self, to: usize, src: *const u8, bytes: usize) -> Result<()> {
        let (library, handle, stream) = self.group()?;
        // SAFETY: the contract of `Wire`.
        unsafe {
            call!(library, ncclSend(src.cast(), bytes, sys::ncclUint8, to as i32, handle, stream))
        }
    }

    unsafe fn receive(&mut self, from: usize, dst: *mut u8, bytes: usize) -> Result<()> {
        let (library, handle, stream) = self.group()?;
        // SAFETY: the contract of `Wire`.
        unsafe {
            call!(library, ncclRecv(dst.cast(), bytes, sys::ncclUint8, from as i32, handle, stream))
        }
    }

    fn flush(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.grouping) {
            return Ok(());
        }
        // SAFETY: a group was started.
        unsafe { call!(self.nccl.library, ncclGroupEnd()) }
    }

    unsafe fn copy(&mut self, src: *const u8, dst: *mut u8, bytes: usize) -> Result<()> {
        if bytes == 0 || src == dst {
            return Ok(());
        }
        // SAFETY: the contract of `Wire`.
        unsafe { self.nccl.device.driver().copy(Direction::Within, src, dst, bytes, self.stream) }
    }

    unsafe fn fold(
        &mut self,
        reduction: Reduction,
        count: usize,
        first: *const u8,
        stride: usize,
        dst: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        let sources = Sources::Strided { first, stride, count };
        // SAFETY: the contract of `Wire`.
        unsafe {
            self.nccl
                .device
                .driver()
                .fold(&Fold { reduction, sources, destinations: &[dst], bytes }, self.stream)
        }
    }
}

// A group belongs to the thread, so one that an error left open would swallow its later NCCL calls.
impl Drop for Transfers<'_> {
    fn drop(&mut self) {
        let _ = self.flush();
    }
}
