//! Any plan over NCCL: its own collective where it has one that we can use, else pairwise transfers.
//!
//! Pairwise, NCCL only moves bytes and our kernel does the arithmetic. That serves reproducible
//! mode, the types and operators that NCCL lacks, and float minima and maxima, where it drops NaNs.

use std::ffi::c_void;

use allcomm_device::driver::RawStream;
use allcomm_nccl_sys as sys;
use allcomm_types::plan::{Plan, Ranks};
use allcomm_types::{ElementType, Op, Result};

use super::library::call;
use super::wire::{Nccl, NcclWire};
use crate::backend::pairwise;
use crate::progress::team::Team;

/// Whether `plan` is the first on `nccl` that folds pairwise, and so needs [`Nccl::make_scratch`].
pub(crate) fn lacks_scratch(nccl: &Nccl, plan: &Plan) -> bool {
    nccl.handle.scratch.get().is_none()
        && plan.pattern.fold.is_some()
        && NativeFold::of(nccl, plan).is_none()
}

/// Enqueues `plan` on `stream`. The plan must not [lack scratch](lacks_scratch).
///
/// # Safety
/// The arrays of `plan` stay valid until its work is over, all of NCCL's ranks pass matching plans, and `stream` is live.
pub(crate) unsafe fn enqueue(
    nccl: &Nccl,
    team: Team,
    plan: &Plan,
    stream: RawStream,
) -> Result<()> {
    nccl.transfer(team, stream, |wire| {
        if plan.block == 0 {
            return Ok(());
        }
        let Some(reduction) = plan.pattern.fold else {
            // SAFETY: the caller keeps the arrays and has matching plans, and this one doesn't fold.
            return unsafe { move_blocks(wire, plan) };
        };
        if let Some(native) = NativeFold::of(nccl, plan) {
            // SAFETY: the caller keeps the arrays and has matching plans, and `native` is this plan's fold.
            return unsafe { native.enqueue(wire, plan) };
        }
        let scratch = nccl.handle.scratch.get().expect("the caller has made it");
        // SAFETY: the caller keeps the arrays and has matching plans, and all ranks have made scratch of one size.
        unsafe { pairwise::fold(wire, plan, reduction, scratch.as_ptr(), scratch.size()) }
    })
}

/// Enqueues a plan that only moves data.
///
/// # Safety
/// `plan` doesn't fold, its arrays stay valid until its work is over, and all ranks pass matching ones.
unsafe fn move_blocks(wire: &mut NcclWire, plan: &Plan) -> Result<()> {
    let NcclWire { library, raw, .. } = *wire;
    let stream = wire.cuda_stream();
    let src = plan.src.cast::<c_void>();
    let dst = plan.dst.cast::<c_void>();
    let byte = sys::ncclUint8;
    let is_uniform = !plan.pattern.personal && plan.varying.is_none();
    // SAFETY: the wire's communicator is live, and the caller keeps arrays that hold the plan's blocks.
    unsafe {
        match plan.pattern.from {
            Ranks::All if is_uniform && plan.pattern.to == Ranks::All => {
                call!(library, ncclAllGather(src, dst, plan.block, byte, raw, stream))
            }
            Ranks::Only(root) if is_uniform => {
                call!(library, ncclBroadcast(src, dst, plan.block, byte, root as i32, raw, stream))
            }
            _ => pairwise::relay(wire, plan),
        }
    }
}

/// A fold in NCCL's own terms.
#[derive(Clone, Copy)]
struct NativeFold {
    datatype: sys::ncclDataType_t,
    /// The bytes of one of NCCL's elements. A complex number is two of those.
    element_size: usize,
    op: sys::ncclRedOp_t,
}

impl NativeFold {
    /// How NCCL computes the fold of `plan`, where it may.
    fn of(nccl: &Nccl, plan: &Plan) -> Option<Self> {
        use ElementType::*;
        if nccl.is_reproducible || plan.pattern.scan.is_some() {
            return None;
        }
        let reduction = plan.pattern.fold?;
        let element = reduction.element();
        let op = match reduction.op() {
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
        let element_size = if element.is_complex() { element.size() / 2 } else { element.size() };
        Some(Self { datatype, element_size, op })
    }

    /// Enqueues NCCL's collective for `plan`.
    ///
    /// # Safety
    /// This is the fold of `plan`, whose arrays stay valid until its work is over. All ranks pass matching plans.
    unsafe fn enqueue(self, wire: &NcclWire, plan: &Plan) -> Result<()> {
        let Self { datatype, element_size, op } = self;
        let NcclWire { library, raw, .. } = *wire;
        let stream = wire.cuda_stream();
        let src = plan.src.cast::<c_void>();
        let dst = plan.dst.cast::<c_void>();
        let count = plan.block / element_size;
        // SAFETY: the wire's communicator is live, and the caller keeps arrays that hold the plan's blocks.
        unsafe {
            if plan.pattern.personal {
                return call!(
                    library,
                    ncclReduceScatter(src, dst, count, datatype, op, raw, stream)
                );
            }
            let Ranks::Only(root) = plan.pattern.to else {
                return call!(library, ncclAllReduce(src, dst, count, datatype, op, raw, stream));
            };
            // NCCL wants an address on every rank, and writes only the root's.
            let dst = if plan.receives() { dst } else { src.cast_mut() };
            call!(library, ncclReduce(src, dst, count, datatype, op, root as i32, raw, stream))
        }
    }
}
