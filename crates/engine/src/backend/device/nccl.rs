//! The `nccl` route: NCCL's own collective where it has one that we can use, else pairwise.
//!
//! Pairwise, NCCL only moves bytes and our kernel does the arithmetic. That serves reproducible
//! mode, the types and operators that NCCL lacks, and float minima and maxima, where it drops NaNs.

use std::ffi::c_void;
use std::sync::Arc;

use allcomm_device::driver::{Direction, Fold, RawStream, Sources};
use allcomm_device::{Allocation, Device, Event};
use allcomm_nccl_sys as sys;
use allcomm_types::plan::{Plan, Ranks};
use allcomm_types::{ElementType, Op, Reduction, Result};

use super::enqueued::Enqueued;
use super::nccl_handle::{NcclHandle, call};
use crate::backend::pairwise::{self, Wire};
use crate::model::describe::DeviceArrays;
use crate::model::outcome::Outcome;
use crate::progress::team::Team;
use crate::progress::waiter::{Awaited, Waiter};
use crate::sys::cleanup::Cleanup;

/// The device scratch for pairwise folds, in bytes: a round then lasts many launch latencies even
/// over NVLink.
const CHUNK: usize = 32 << 20;

/// A failed transfer leaves its kernel waiting, so only a long wait need ask about errors.
const POLLS_PER_ERROR_CHECK: u32 = 1024;

pub(super) struct Nccl {
    /// `None` once aborted, after which no call is made.
    handle: Option<Arc<NcclHandle>>,
    cleanup: Arc<Cleanup>,
    device: Device,
    /// Orders the destination's stream after the source's.
    joint: Event,
    reproducible: bool,
    scratch_size: usize,
    /// Made by the first pairwise fold.
    scratch: Option<Allocation>,
    /// Made by the first call that only enqueues.
    pub enqueued: Option<Arc<Enqueued>>,
}

impl Nccl {
    pub fn set_up(team: Team, device: &Device) -> Outcome<Self> {
        let (settings, joint) = (&team.member.settings, team.confirm(Event::new(device))?);
        Ok(Self {
            handle: Some(Arc::new(NcclHandle::connect(team, device)?)),
            cleanup: team.member.job.cleanup.clone(),
            device: device.clone(),
            joint,
            reproducible: settings.reproducible,
            scratch_size: pairwise::scratch_size(
                settings.chunk_size.unwrap_or(CHUNK),
                team.comm().size(),
            ),
            scratch: None,
            enqueued: None,
        })
    }

    fn handle(&self) -> &Arc<NcclHandle> {
        self.handle.as_ref().expect("an abort ends the communicator")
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
        team: Team,
        plan: &Plan,
        DeviceArrays { streams, only_enqueues, .. }: DeviceArrays,
    ) -> Outcome<()> {
        let native = plan.pattern.fold.and_then(|reduction| self.native(reduction, plan.size));
        if plan.pattern.fold.is_some() && native.is_none() && self.scratch.is_none() {
            let scratch = self
                .device
                .driver()
                .load_kernels()
                .and_then(|()| Allocation::new(&self.device, self.scratch_size));
            self.scratch = Some(team.confirm(scratch)?);
        }
        let (stream, heartbeat) = (streams[1], &team.comm().heartbeat);
        if only_enqueues && self.enqueued.is_none() {
            let handle = self.handle().clone();
            let health = Box::new(move || handle.health());
            // With no watch to be had, the call waits.
            self.enqueued = Enqueued::watch(&self.device, heartbeat.limits, health).ok();
        }
        // SAFETY: the caller's promise. On return the work is over, or both streams are behind it.
        unsafe {
            // NCCL connects to a peer when it first needs to, and blocks meanwhile.
            let enqueued = heartbeat.blocking(|| self.enqueue(plan, native, streams));
            let outcome = enqueued.and_then(|()| match &self.enqueued {
                Some(enqueued) if only_enqueues => enqueued.note(streams),
                _ => self.wait(stream, &mut team.waiter()),
            });
            if let Err(error) = &outcome {
                // Aborting makes NCCL's kernels give up, and with them the caller's buffers. It waits for the
                // peers on this node, so they hear first.
                team.member.fail(error);
                heartbeat.blocking(|| {
                    self.enqueued.take().inspect(|enqueued| enqueued.stop());
                    self.handle = None;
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
        let (library, handle, stream) =
            (self.handle().library, self.handle().raw, on.0 as sys::cudaStream_t);
        let (src, dst) = (plan.src.cast::<c_void>(), plan.dst.cast::<c_void>());
        let mut wire = NcclWire { nccl: self, stream: on, grouping: false };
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
                    self.handle().health()?;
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
}

// Aborting may wait for peers to close their connections, which each does in its own time.
impl Drop for Nccl {
    fn drop(&mut self) {
        let (handle, enqueued, scratch) =
            (self.handle.take(), self.enqueued.take(), self.scratch.take());
        self.cleanup.in_background(move || {
            if let Some(enqueued) = enqueued {
                // If that fails or never ends, the watch ends the job.
                let _ = enqueued.end.synchronize();
                enqueued.stop();
            }
            drop((handle, scratch));
        });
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
struct NcclWire<'a> {
    nccl: &'a Nccl,
    stream: RawStream,
    grouping: bool,
}

impl NcclWire<'_> {
    fn group(&mut self) -> Result<(&'static sys::Nccl, sys::ncclComm_t, sys::cudaStream_t)> {
        if !self.grouping {
            // SAFETY: `flush` ends the group.
            unsafe { call!(self.nccl.handle().library, ncclGroupStart()) }?;
            self.grouping = true;
        }
        Ok((self.nccl.handle().library, self.nccl.handle().raw, self.stream.0 as _))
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
        unsafe { call!(self.nccl.handle().library, ncclGroupEnd()) }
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
impl Drop for NcclWire<'_> {
    fn drop(&mut self) {
        let _ = self.flush();
    }
}
