//! The `nccl` route: NCCL's own collective where it has one that we can use, else pairwise.
//!
//! Pairwise, NCCL only moves bytes and our kernel does the arithmetic. That serves reproducible
//! mode, the types and operators that NCCL lacks, and float minima and maxima, where it drops NaNs.

use std::ffi::c_void;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use allcomm_device::driver::{Direction, RawStream};
use allcomm_device::kernel::{Fold, Kernel, Sources};
use allcomm_device::{Allocation, Device};
use allcomm_nccl_sys as sys;
use allcomm_types::plan::{Plan, Ranks};
use allcomm_types::{ElementType, Op, Reduction, Result};

use super::nccl_handle::{NcclHandle, call};
use crate::backend::pairwise::{self, Wire};
use crate::model::outcome::Outcome;
use crate::progress::link::SharedLink;
use crate::progress::team::Team;
use crate::sys::cleanup::Cleanup;
use crate::sys::exit::abort_on_panic;

/// The device scratch for pairwise folds, in bytes: a round then lasts many launch latencies even
/// over NVLink.
const CHUNK: usize = 32 << 20;

/// How many milliseconds the driver gets to report that a graph is gone, which it does from a thread of its own.
const GRAPHS_GO: usize = 200;

/// How long the end of a job waits for NCCL to close.
const LONGEST_CLOSE: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(crate) struct Nccl {
    pub handle: Arc<NcclHandle>,
    cleanup: Arc<Cleanup>,
    link: SharedLink,
    device: Device,
    reproducible: bool,
    scratch_size: usize,
}

impl Nccl {
    /// Collective. Only the ranks that have a `place`, which is a rank and a size, get one.
    pub fn set_up(
        team: Team,
        device: &Device,
        place: Option<(usize, usize)>,
    ) -> Outcome<Option<Self>> {
        let settings = &team.member.settings;
        let handle = NcclHandle::connect(team, device, place)?;
        Ok(handle.zip(place).map(|(handle, (_, size))| Self {
            handle: Arc::new(handle),
            cleanup: team.member.job.cleanup.clone(),
            link: team.member.shared_link.clone(),
            device: device.clone(),
            reproducible: settings.reproducible,
            scratch_size: pairwise::scratch_size(settings.chunk_size.unwrap_or(CHUNK), size),
        }))
    }

    fn scratch(&self) -> Option<&Allocation> {
        self.handle.scratch.get()
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch().map_or(0, Allocation::size)
    }

    /// Whether `plan` is the first that folds pairwise.
    pub fn lacks_scratch(&self, plan: &Plan) -> bool {
        self.scratch().is_none() && plan.pattern.fold.is_some() && self.native(plan).is_none()
    }

    /// Collective, for ranks that have `this` and those that don't. All get it or none.
    pub fn make_scratch(this: Option<&Self>, team: Team) -> Outcome<()> {
        let make = |this: &Self| {
            this.device.driver().load_kernels()?;
            Allocation::new(&this.device, this.scratch_size)
        };
        if let Some((this, scratch)) = this.zip(team.confirm(this.map(make).transpose())?) {
            this.handle.scratch.get_or_init(|| scratch);
        }
        Ok(())
    }

    /// Has `body` enqueue transfers on `stream`. NCCL connects to a peer when it first needs to, and blocks meanwhile.
    #[inline]
    pub fn transfer(
        &self,
        team: Team,
        stream: RawStream,
        body: impl FnOnce(&mut NcclWire) -> Result<()>,
    ) -> Result<()> {
        let _current = self.device.make_current()?;
        let run = |raw| body(&mut NcclWire { nccl: self, raw, stream, grouping: false });
        team.comm().heartbeat.blocking(|| self.handle.with(run))
    }

    /// # Safety
    /// `plan` is valid until its work is over, all ranks pass matching ones, and `stream` is live. It doesn't
    /// [lack scratch](Self::lacks_scratch).
    pub unsafe fn enqueue(&self, team: Team, plan: &Plan, stream: RawStream) -> Result<()> {
        let library = self.handle.library;
        let native = self.native(plan);
        let src = plan.src.cast::<c_void>();
        let dst = plan.dst.cast::<c_void>();
        // SAFETY: the caller's promise.
        self.transfer(team, stream, |wire| unsafe {
            let handle = wire.raw;
            let stream = stream.0 as sys::cudaStream_t;
            let pattern = plan.pattern;
            let bytes = sys::ncclUint8;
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
                    let scratch = self.scratch().expect("the caller has made it");
                    pairwise::fold(wire, plan, reduction, scratch.as_ptr(), scratch.size())
                }
                _ if pattern.personal || plan.varying.is_some() => pairwise::relay(wire, plan),
                (.., Ranks::All, Ranks::All) => {
                    call!(library, ncclAllGather(src, dst, plan.block, bytes, handle, stream))
                }
                (.., Ranks::Only(root), _) => {
                    call!(
                        library,
                        ncclBroadcast(src, dst, plan.block, bytes, root as i32, handle, stream)
                    )
                }
                _ => pairwise::relay(wire, plan),
            }
        })
    }

    /// How NCCL computes the fold of `plan`, where it may.
    fn native(&self, plan: &Plan) -> Option<Native> {
        use ElementType::*;
        let reduction = plan.pattern.fold.filter(|_| plan.pattern.scan.is_none())?;
        let element = reduction.element();
        let op = match reduction.op() {
            _ if self.reproducible => return None,
            Op::Sum => sys::ncclSum,
            // NCCL 2.27 misses the last elements of an average over one rank.
            Op::Avg if plan.size == 1 => sys::ncclSum,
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
}

// It is dropped once every rank has left. Closing may wait for peers to close their connections, which each does in its
// own time. If a graph is left, the last one closes it.
impl Drop for Nccl {
    fn drop(&mut self) {
        let handle = self.handle.clone();
        let link = self.link.clone();
        self.cleanup.in_background(move || {
            if allcomm_types::lock(&link).failure().is_none() {
                handle.note_orderly();
            }
            for _ in (0..GRAPHS_GO).take_while(|_| handle.has_graphs()) {
                thread::sleep(Duration::from_millis(1));
            }
            if !handle.has_graphs() {
                close_or_leave_behind(handle);
            }
        });
    }
}

/// A peer that never drops its last graph never closes its connections, and must not keep this rank from its exit.
fn close_or_leave_behind(handle: Arc<NcclHandle>) {
    let (is_closing, closed) = mpsc::channel::<()>();
    let close = move || {
        handle.close();
        drop(handle);
        drop(is_closing);
    };
    // With no thread to be had, the closure is dropped, and the handle closes with its last owner.
    let _ = thread::Builder::new().name("allcomm-release".into()).spawn(|| abort_on_panic(close));
    let _ = closed.recv_timeout(LONGEST_CLOSE);
}

#[derive(Clone, Copy)]
struct Native {
    datatype: sys::ncclDataType_t,
    size: usize,
    op: sys::ncclRedOp_t,
}

/// NCCL's point-to-point calls and our kernel, on one stream, as a [`Wire`].
pub(crate) struct NcclWire<'a> {
    nccl: &'a Nccl,
    raw: sys::ncclComm_t,
    stream: RawStream,
    grouping: bool,
}

impl NcclWire<'_> {
    fn group(&mut self) -> Result<(&'static sys::Nccl, sys::ncclComm_t, sys::cudaStream_t)> {
        if !self.grouping {
            // SAFETY: `flush` ends the group.
            unsafe { call!(self.nccl.handle.library, ncclGroupStart()) }?;
            self.grouping = true;
        }
        Ok((self.nccl.handle.library, self.raw, self.stream.0 as _))
    }
}

impl Wire for NcclWire<'_> {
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
        unsafe { call!(self.nccl.handle.library, ncclGroupEnd()) }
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
        let destinations = [dst];
        let fold =
            Fold::new(reduction, Sources::Strided { first, stride, count }, &destinations, bytes);
        // SAFETY: the contract of `Wire`.
        unsafe { self.nccl.device.driver().launch(Kernel::Fold(&fold), self.stream) }
    }
}

// A group belongs to the thread, so one that an error left open would swallow its later NCCL calls.
impl Drop for NcclWire<'_> {
    fn drop(&mut self) {
        let _ = self.flush();
    }
}
