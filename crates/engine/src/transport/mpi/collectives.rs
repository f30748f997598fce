//! MPI's own collectives, for the plans that it gets right.
//!
//! An all-reduce is never one of them: MPI doesn't promise that all ranks get the same bits. Nor is
//! `MPI_IN_PLACE` ever passed, since ranks may mix our two forms of a call and MPI's may not be mixed.

use std::ffi::c_void;

use allcomm_reduce::{Stores, copy, fold};
use allcomm_types::plan::{Plan, Ranks};
use allcomm_types::units::CACHE_LINE;
use allcomm_types::{ElementType, Op, Reduction, Result};
use mpi::ffi;

use super::handle::Handle;
use super::status::call;
use crate::transport::interface::StandIn;

/// From blocks of this many bytes, a pairwise reduce-scatter beats MPI's reduce followed by a scatter.
const PAIRWISE_SCATTER: usize = 8 << 10;

/// Up to this many bytes, a pass over the result to give it our NaNs costs next to nothing.
const CANONICAL: usize = 64 << 10;

/// The kind of MPI's collectives that runs a plan.
pub(super) enum Kind {
    Barrier,
    /// It only moves bytes.
    Relay,
    /// It is a reduce or a reduce-scatter.
    Reduce(Native),
}

/// The kind of collective that runs `plan`, or `None` on all ranks if it is not for MPI.
pub(super) fn choose(plan: &Plan, stand_in: StandIn, reproducible: bool) -> Option<Kind> {
    if plan.block == 0 {
        return Some(Kind::Barrier);
    }
    if plan.varying.is_some() {
        return None;
    }
    let Some(reduction) = plan.pattern.fold else {
        return fits(plan, stand_in).then_some(Kind::Relay);
    };
    let is_short_reduce_scatter =
        plan.pattern.personal && plan.block < PAIRWISE_SCATTER && fits(plan, stand_in);
    let is_reduce = !plan.pattern.personal && plan.pattern.to != Ranks::All;
    if reproducible || !(is_short_reduce_scatter || is_reduce) {
        return None;
    }
    Native::of(reduction).map(Kind::Reduce)
}

/// Runs `plan`.
///
/// # Safety
/// `plan` is valid and has `comm`'s rank and size, all ranks pass matching plans, and `stand_in` can be written. The `kind`
/// was [chosen](choose) for both.
pub(super) unsafe fn run(kind: Kind, comm: Handle, plan: &Plan, stand_in: StandIn) -> Result<()> {
    // SAFETY: the communicator is live, the caller's plan is valid, and `choose` has found what each kind needs of it.
    unsafe {
        match kind {
            Kind::Barrier => call!(PMPI_Barrier(comm.0)),
            Kind::Relay => relay(comm.0, plan, stand_in),
            Kind::Reduce(native) => native.reduce(comm.0, plan, stand_in),
        }
    }
}

/// Whether the plan's bytes can be counted in an `int`, and the buffer that a call in place replaces fits `stand_in`.
fn fits(plan: &Plan, stand_in: StandIn) -> bool {
    let pattern = plan.pattern;
    let whole = plan.block.saturating_mul(plan.size);
    let replaced = match (pattern.from, pattern.personal) {
        (Ranks::Only(_), false) => 0,
        (Ranks::All, true) => whole,
        _ => plan.block,
    };
    whole <= i32::MAX as usize && replaced <= stand_in.len
}

/// Runs a broadcast, a scatter, a gather, an all-gather or an all-to-all.
///
/// # Safety
/// `plan` is valid for `comm` and matches the other ranks', only moves bytes, and [`fits`] the `stand_in`, which can be
/// written.
unsafe fn relay(comm: ffi::MPI_Comm, plan: &Plan, stand_in: StandIn) -> Result<()> {
    let pattern = plan.pattern;
    let mut src = plan.src.cast::<c_void>();
    let mut dst = plan.dst.cast::<c_void>();
    if plan.in_place() && pattern.from == Ranks::All {
        let outgoing = plan.outgoing_blocks() * plan.block;
        // SAFETY: a valid plan's source has its outgoing blocks, and they fit the stand-in.
        unsafe { copy(plan.src, stand_in.address, outgoing, Stores::Cached) };
        src = stand_in.address.cast();
    } else if plan.in_place() && pattern.personal {
        dst = stand_in.address.cast();
    }
    let count = plan.block as i32;
    // SAFETY: a valid plan's buffers have the blocks that these calls read and write, and no longer overlap.
    unsafe {
        let byte = ffi::RSMPI_UINT8_T;
        match (pattern.from, pattern.to) {
            (Ranks::Only(root), _) if pattern.personal => {
                call!(PMPI_Scatter(src, count, byte, dst, count, byte, root as i32, comm))
            }
            (Ranks::Only(root), _) => {
                if plan.sends() {
                    copy(plan.src, plan.dst, plan.block, Stores::Cached);
                }
                call!(PMPI_Bcast(dst, count, byte, root as i32, comm))
            }
            (Ranks::All, Ranks::Only(root)) => {
                call!(PMPI_Gather(src, count, byte, dst, count, byte, root as i32, comm))
            }
            (Ranks::All, Ranks::All) if pattern.personal => {
                call!(PMPI_Alltoall(src, count, byte, dst, count, byte, comm))
            }
            (Ranks::All, Ranks::All) => {
                call!(PMPI_Allgather(src, count, byte, dst, count, byte, comm))
            }
        }
    }
}

/// A reduction that MPI gets right.
#[derive(Clone, Copy)]
pub(super) struct Native {
    reduction: Reduction,
    datatype: ffi::MPI_Datatype,
    /// The bytes in one element of `datatype`.
    size: usize,
    op: ffi::MPI_Op,
}

impl Native {
    /// MPI's form of a `reduction`, if it has a right one.
    ///
    /// That leaves out 8- and 16-bit sums and products (Open MPI saturates them), unsigned minima and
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

    /// Runs a reduce or a reduce-scatter.
    ///
    /// # Safety
    /// `plan` is valid for `comm` and matches the other ranks'. It is a reduce, or a reduce-scatter that [`fits`] the
    /// `stand_in`, which can be written.
    unsafe fn reduce(self, comm: ffi::MPI_Comm, plan: &Plan, stand_in: StandIn) -> Result<()> {
        let Self { reduction, datatype, size, op } = self;
        // Open MPI allocates a temporary as large as the call, and a large one falls out of the cache.
        // A reduction is cut into windows of whole cache lines, which never split an element.
        let longest_window =
            if plan.pattern.personal { plan.block } else { stand_in.len / CACHE_LINE * CACHE_LINE };
        for window in plan.windows(longest_window) {
            let dst = if plan.receives() { plan.dst_at(window) } else { std::ptr::null_mut() };
            let mut src = plan.src_at(window);
            if plan.in_place() {
                let outgoing = plan.outgoing_blocks() * window.len;
                // SAFETY: the window lies in the source, and was cut to fit the stand-in.
                unsafe { copy(src, stand_in.address, outgoing, Stores::Cached) };
                src = stand_in.address;
            }
            let count = (window.len / size) as i32;
            // SAFETY: the window lies in both buffers of a valid plan, which no longer overlap.
            unsafe {
                let from = src.cast();
                let to = dst.cast();
                match plan.pattern.to {
                    Ranks::All => {
                        call!(PMPI_Reduce_scatter_block(from, to, count, datatype, op, comm))
                    }
                    Ranks::Only(root) => {
                        call!(PMPI_Reduce(from, to, count, datatype, op, root as i32, comm))
                    }
                }
            }?;
            // A fold of the result alone divides an average, and makes NaNs canonical.
            let is_short_float = window.len <= CANONICAL && !reduction.element().is_integer();
            if plan.receives() && (is_short_float || reduction.op() == Op::Avg) {
                // SAFETY: MPI has just written the window of the destination.
                unsafe { fold(reduction, plan.size, &[dst], dst, window.len, Stores::Cached) };
            }
        }
        Ok(())
    }
}
