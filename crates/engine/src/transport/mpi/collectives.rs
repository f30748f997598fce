//! MPI's own collectives, for the plans that it gets right.
//!
//! An all-reduce is never one of them: MPI doesn't promise that all ranks get the same bits. Nor is
//! `MPI_IN_PLACE` ever passed, since ranks may mix our two forms of a call and MPI's may not be mixed.

use std::ffi::c_void;

use allcomm_reduce::{Stores, copy, fold};
use allcomm_types::plan::{Plan, Ranks};
use allcomm_types::{ElementType, Op, Reduction, Result};
use mpi::ffi;

use super::handle::Handle;
use super::status::call;

/// From blocks of this many bytes, a pairwise reduce-scatter beats MPI's reduce followed by a scatter.
const PAIRWISE_SCATTER: usize = 8 << 10;

/// Up to this many bytes, a pass over the result to give it our NaNs costs next to nothing.
const CANONICAL: usize = 64 << 10;

/// Memory that stands in for one buffer of a call in place.
#[derive(Clone, Copy)]
pub(crate) struct Scratch {
    pub address: *mut u8,
    /// The same on all ranks.
    pub len: usize,
}

/// Runs `plan`, or returns `None` on all ranks if it is not for MPI.
///
/// # Safety
/// `plan` is valid and has `comm`'s rank and size, and all ranks pass matching ones.
pub(crate) unsafe fn run(
    comm: Handle,
    plan: &Plan,
    scratch: Scratch,
    reproducible: bool,
) -> Option<Result<()>> {
    let pattern = plan.pattern;
    let whole = plan.block.saturating_mul(plan.size);
    let is_broadcast = pattern.from != Ranks::All && !pattern.personal;
    let stood_in = if pattern.personal && pattern.from == Ranks::All { whole } else { plan.block };
    let fits = whole <= i32::MAX as usize && (is_broadcast || stood_in <= scratch.len);
    // SAFETY: the caller's promise, and what stands in fits the scratch memory.
    unsafe {
        match pattern.fold {
            _ if plan.block == 0 => Some(call!(PMPI_Barrier(comm.0))),
            _ if plan.varying.is_some() => None,
            None => fits.then(|| relay(comm.0, plan, scratch.address)),
            Some(reduction) => {
                let suits = if pattern.personal {
                    fits && plan.block < PAIRWISE_SCATTER
                } else {
                    pattern.to != Ranks::All
                };
                Some(
                    Native::of(reduction)
                        .filter(|_| suits && !reproducible)?
                        .reduce(comm.0, plan, scratch),
                )
            }
        }
    }
}

/// # Safety
/// As for [`run`], with a plan that only moves bytes, few enough for an `int`.
unsafe fn relay(comm: ffi::MPI_Comm, plan: &Plan, scratch: *mut u8) -> Result<()> {
    let mut src = plan.src.cast::<c_void>();
    let mut dst = plan.dst.cast::<c_void>();
    // SAFETY: the caller's promise, and the constant is never written.
    unsafe {
        let n = plan.block as i32;
        let byte = ffi::RSMPI_UINT8_T;
        if plan.in_place() && plan.pattern.from == Ranks::All {
            copy(plan.src, scratch, plan.outgoing_blocks() * plan.block, Stores::Cached);
            src = scratch.cast();
        } else if plan.in_place() && plan.pattern.personal {
            dst = scratch.cast();
        }
        match (plan.pattern.from, plan.pattern.to, plan.pattern.personal) {
            (Ranks::Only(root), _, false) => {
                if plan.sends() {
                    copy(plan.src, plan.dst, plan.block, Stores::Cached);
                }
                call!(PMPI_Bcast(dst, n, byte, root as i32, comm))
            }
            (Ranks::Only(root), _, true) => {
                call!(PMPI_Scatter(src, n, byte, dst, n, byte, root as i32, comm))
            }
            (_, Ranks::Only(root), _) => {
                call!(PMPI_Gather(src, n, byte, dst, n, byte, root as i32, comm))
            }
            (.., false) => call!(PMPI_Allgather(src, n, byte, dst, n, byte, comm)),
            (.., true) => call!(PMPI_Alltoall(src, n, byte, dst, n, byte, comm)),
        }
    }
}

/// A reduction that MPI gets right.
#[derive(Clone, Copy)]
struct Native {
    reduction: Reduction,
    datatype: ffi::MPI_Datatype,
    size: usize,
    op: ffi::MPI_Op,
}

impl Native {
    /// Left out: 8- and 16-bit sums and products (Open MPI saturates them), unsigned minima and
    /// maxima (wrong with the top bit set), those of floats (NaN and -0 depend on the position),
    /// half precision, and complex products (C treats infinities differently).
    fn of(reduction: Reduction) -> Option<Self> {
        use ElementType::*;
        // SAFETY: the constants are never written.
        let ((datatype, size), op) = unsafe {
            let datatype = match (reduction.element(), reduction.op()) {
                (_, Op::BitAnd | Op::BitOr | Op::BitXor) => (ffi::RSMPI_UINT8_T, 1),
                (I32 | U32, Op::Sum | Op::Prod) => (ffi::RSMPI_UINT32_T, 4),
                (I64 | U64, Op::Sum | Op::Prod) => (ffi::RSMPI_UINT64_T, 8),
                (I32, Op::Min | Op::Max) => (ffi::RSMPI_INT32_T, 4),
                (I64, Op::Min | Op::Max) => (ffi::RSMPI_INT64_T, 8),
                (F32 | Complex32, Op::Sum | Op::Avg) | (F32, Op::Prod) => (ffi::RSMPI_FLOAT, 4),
                (F64 | Complex64, Op::Sum | Op::Avg) | (F64, Op::Prod) => (ffi::RSMPI_DOUBLE, 8),
                _ => return None,
            };
            let op = match reduction.op() {
                Op::Sum | Op::Avg => ffi::RSMPI_SUM,
                Op::Prod => ffi::RSMPI_PROD,
                Op::Min => ffi::RSMPI_MIN,
                Op::Max => ffi::RSMPI_MAX,
                Op::BitAnd => ffi::RSMPI_BAND,
                Op::BitOr => ffi::RSMPI_BOR,
                Op::BitXor => ffi::RSMPI_BXOR,
                _ => return None,
            };
            (datatype, op)
        };
        Some(Self { reduction, datatype, size, op })
    }

    /// # Safety
    /// As for [`run`], with a reduce, or a reduce-scatter whose source fits the scratch memory.
    unsafe fn reduce(self, comm: ffi::MPI_Comm, plan: &Plan, scratch: Scratch) -> Result<()> {
        let Self { reduction, datatype, size, op } = self;
        // Open MPI allocates a temporary as large as the call, and a large one falls out of the cache.
        for window in
            plan.windows(if plan.pattern.personal { plan.block } else { scratch.len / 64 * 64 })
        {
            let dst = if plan.receives() { plan.dst_at(window) } else { std::ptr::null_mut() };
            let mut src = plan.src_at(window);
            let n = (window.len / size) as i32;
            // SAFETY: the caller's promise; the window lies in both buffers, and fits the scratch memory.
            unsafe {
                if plan.in_place() {
                    copy(src, scratch.address, plan.outgoing_blocks() * window.len, Stores::Cached);
                    src = scratch.address;
                }
                match plan.pattern.to {
                    Ranks::All => call!(PMPI_Reduce_scatter_block(
                        src.cast(),
                        dst.cast(),
                        n,
                        datatype,
                        op,
                        comm
                    )),
                    Ranks::Only(root) => call!(PMPI_Reduce(
                        src.cast(),
                        dst.cast(),
                        n,
                        datatype,
                        op,
                        root as i32,
                        comm
                    )),
                }?;
                // A fold of the result alone divides an average, and makes NaNs canonical.
                let is_short_float = window.len <= CANONICAL && !reduction.element().is_integer();
                if plan.receives() && (is_short_float || reduction.op() == Op::Avg) {
                    fold(reduction, plan.size, &[dst], dst, window.len, Stores::Cached);
                }
            }
        }
        Ok(())
    }
}
