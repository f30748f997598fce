//! Runs a plan on MPI: with MPI's own collective where it has one and gets it right, else pairwise.

use std::ffi::c_void;

use allcomm_reduce::{Sources, Stores, copy, fold};
use allcomm_types::plan::{Plan, Ranks};
use allcomm_types::{ElementType, Error, Op, Reduction, Result};

use super::{Comm, Pending, call, ffi, or_abort, runtime, tags};
use crate::pairwise::{self, Wire};

/// Reductions run this many bytes at a time. Open MPI allocates a temporary as large as the call,
/// and a large one costs page faults and falls out of the cache.
const CHUNK: usize = 4 << 20;

/// With many ranks the chunk grows, so that each rank's piece stays this many bytes, up to a limit.
const PIECE: usize = 128 << 10;
const MAX_CHUNK: usize = 32 << 20;

/// Up to this many bytes MPI may compute a result on every rank, in different orders of operands,
/// which picks different NaNs. Beyond it, each element is computed once and then copied.
const REPLICATED: usize = 64 << 10;

/// From blocks of this many bytes, a pairwise reduce-scatter beats MPI's reduce followed by a scatter.
const PAIRWISE_SCATTER: usize = 8 << 10;

#[derive(Debug)]
pub(crate) struct Collectives {
    reproducible: bool,
    chunk: usize,
    /// Only its capacity is used, so it costs no memory until a pairwise fold touches it.
    scratch: Vec<u128>,
    transfers: Vec<Pending>,
    sources: Sources,
}

impl Collectives {
    /// For communicators of up to `ranks` ranks.
    pub fn new(ranks: usize, reproducible: bool, chunk: Option<usize>) -> Result<Self> {
        let chunk = chunk.unwrap_or((ranks * PIECE).clamp(CHUNK, MAX_CHUNK));
        let mut scratch = Vec::new();
        scratch
            .try_reserve_exact(chunk.max(64 * ranks).div_ceil(size_of::<u128>()))
            .map_err(|error| Error::io("allocating scratch memory", error))?;
        Ok(Self {
            reproducible,
            chunk,
            scratch,
            transfers: Vec::new(),
            sources: Sources::default(),
        })
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch.capacity() * size_of::<u128>()
    }

    /// # Safety
    /// `plan` is valid and has `comm`'s rank and size, and all ranks pass matching ones.
    pub unsafe fn run(&mut self, comm: &Comm, plan: &Plan) -> Result<()> {
        let in_place = runtime::get().in_place.map(|address| address as *mut c_void);
        let fits = plan.block.saturating_mul(plan.size) <= i32::MAX as usize;
        let native = in_place.filter(|_| plan.varying.is_none());
        let trusted = plan.pattern.fold.filter(|_| !self.reproducible).and_then(Native::of);
        let scratch = self.scratch.as_mut_ptr().cast();
        let mut wire = Transfers { comm, pending: &mut self.transfers, sources: &mut self.sources };
        // SAFETY: the caller's promise, and the scratch memory has room for any `scratch_size`.
        unsafe {
            match (plan.pattern.fold, native, trusted) {
                _ if plan.block == 0 => comm.watch().blocking(|| call!(PMPI_Barrier(comm.raw()))),
                (None, Some(in_place), _) if fits => relay(comm, plan, in_place),
                (None, ..) => pairwise::relay(&mut wire, plan),
                (Some(_), Some(in_place), Some(native))
                    if !plan.pattern.personal || (fits && plan.block < PAIRWISE_SCATTER) =>
                {
                    native.reduce(comm, plan, in_place, scratch, self.chunk)
                }
                (Some(reduction), ..) => {
                    let len = pairwise::scratch_size(self.chunk, plan.size);
                    match pairwise::doubling_pays(plan, reduction, len) {
                        true => pairwise::fold_by_doubling(&mut wire, plan, reduction, scratch),
                        false => pairwise::fold(&mut wire, plan, reduction, scratch, len),
                    }
                }
            }
        }
    }
}

/// MPI's own collective for a plan that only moves bytes, few enough for an `int`.
unsafe fn relay(comm: &Comm, plan: &Plan, in_place: *mut c_void) -> Result<()> {
    let (src, dst) = (plan.src.cast::<c_void>(), plan.dst.cast::<c_void>());
    let (sent, received) =
        if plan.in_place() { (in_place.cast_const(), in_place) } else { (src, dst) };
    // SAFETY: the promise made to `run`.
    let (n, byte, raw) = (plan.block as i32, unsafe { ffi::RSMPI_UINT8_T }, comm.raw());
    // SAFETY: as above.
    comm.watch().blocking(|| unsafe {
        match (plan.pattern.from, plan.pattern.to, plan.pattern.personal) {
            (Ranks::Only(root), _, false) => {
                if plan.sends() {
                    copy(plan.src, plan.dst, plan.block, Stores::Cached);
                }
                call!(PMPI_Bcast(dst, n, byte, root as i32, raw))
            }
            (Ranks::Only(root), _, true) => {
                call!(MPI_Scatter(src, n, byte, received, n, byte, root as i32, raw))
            }
            (_, Ranks::Only(root), _) => {
                call!(MPI_Gather(sent, n, byte, dst, n, byte, root as i32, raw))
            }
            (.., false) => call!(PMPI_Allgather(sent, n, byte, dst, n, byte, raw)),
            (.., true) => call!(PMPI_Alltoall(src, n, byte, dst, n, byte, raw)),
        }
    })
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

    /// `scratch` holds `chunk` bytes.
    unsafe fn reduce(
        self,
        comm: &Comm,
        plan: &Plan,
        in_place: *mut c_void,
        scratch: *mut u8,
        chunk: usize,
    ) -> Result<()> {
        let Self { reduction, datatype, size, op } = self;
        let width = if plan.pattern.personal { plan.block } else { chunk / 64 * 64 };
        for window in plan.windows(width) {
            let src = match (plan.in_place(), plan.pattern.to) {
                (false, _) => plan.src_at(window).cast_mut().cast(),
                // MPICH 4.0 reads from `MPI_IN_PLACE` itself at any root but the first.
                (true, Ranks::Only(1..)) => {
                    // SAFETY: the window lies in `src`, and is no longer than a chunk.
                    unsafe { copy(plan.src_at(window), scratch, window.len, Stores::Cached) };
                    scratch.cast()
                }
                (true, _) => in_place,
            };
            let dst = if plan.receives() { plan.dst_at(window) } else { std::ptr::null_mut() };
            let (n, raw) = ((window.len / size) as i32, comm.raw());
            // SAFETY: the promise made to `run`; the window lies in both buffers.
            comm.watch().blocking(|| unsafe {
                match (plan.pattern.to, plan.pattern.personal) {
                    (_, true) => {
                        call!(PMPI_Reduce_scatter_block(src, dst.cast(), n, datatype, op, raw))
                    }
                    (Ranks::All, _) => call!(PMPI_Allreduce(src, dst.cast(), n, datatype, op, raw)),
                    (Ranks::Only(root), _) => {
                        call!(PMPI_Reduce(src, dst.cast(), n, datatype, op, root as i32, raw))
                    }
                }
            })?;
            let may_differ = window.len <= REPLICATED && !reduction.element().is_integer();
            if plan.receives() && (may_differ || reduction.op() == Op::Avg) {
                // SAFETY: a fold of the result alone, which divides an average and makes NaNs canonical.
                unsafe { fold(reduction, plan.size, &[dst], dst, window.len, Stores::Cached) };
            }
        }
        Ok(())
    }
}

/// MPI's point-to-point calls as a [`Wire`].
struct Transfers<'a> {
    comm: &'a Comm,
    pending: &'a mut Vec<Pending>,
    sources: &'a mut Sources,
}

impl Wire for Transfers<'_> {
    unsafe fn send(&mut self, to: usize, src: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the contract of `Wire`.
        self.pending
            .push(or_abort(unsafe { Pending::send(self.comm, to, tags::PAIRWISE, src, bytes) }));
        Ok(())
    }

    unsafe fn receive(&mut self, from: usize, dst: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the contract of `Wire`, and both ends of a plan agree on the length.
        self.pending.push(or_abort(unsafe {
            Pending::receive(self.comm, Some(from), tags::PAIRWISE, dst, bytes)
        }));
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        or_abort(self.comm.watch().blocking(|| Pending::wait_all(self.pending)));
        self.pending.clear();
        Ok(())
    }

    unsafe fn copy(&mut self, src: *const u8, dst: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the contract of `Wire`.
        unsafe { copy(src, dst, bytes, Stores::Cached) };
        Ok(())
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
        let ranks = self.comm.size();
        let sources = self.sources.of((0..count).map(|index| first.wrapping_add(index * stride)));
        // SAFETY: the contract of `Wire`.
        unsafe { fold(reduction, ranks, sources, dst, bytes, Stores::Cached) };
        Ok(())
    }
}
