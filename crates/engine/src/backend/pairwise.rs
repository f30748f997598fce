//! Any plan from sends and receives alone, written once for MPI and NCCL.
//!
//! It serves what those libraries lack or get wrong. A fold has each rank collect its piece from
//! all the others and combine them with our own arithmetic, in rank order, so the library only moves
//! bytes. That sends no more than the best all-reduce does, but in one message for each peer.

use allcomm_types::plan::{Plan, Span};
use allcomm_types::{Reduction, Result};

/// The longest message, in bytes: within MPI's `int` counts.
const MAX_MESSAGE: usize = 1 << 30;

/// A library that moves bytes, and the arithmetic for the memory that it moves them in. Operations
/// take effect in order, except that the transfers between two flushes run together.
///
/// The methods need memory that stays valid until the work is complete.
pub(crate) trait Wire {
    unsafe fn send(&mut self, to: usize, src: *const u8, bytes: usize) -> Result<()>;
    unsafe fn receive(&mut self, from: usize, dst: *mut u8, bytes: usize) -> Result<()>;
    fn flush(&mut self) -> Result<()>;
    unsafe fn copy(&mut self, src: *const u8, dst: *mut u8, bytes: usize) -> Result<()>;
    /// Folds `count` sources, `stride` bytes apart.
    unsafe fn fold(
        &mut self,
        reduction: Reduction,
        count: usize,
        first: *const u8,
        stride: usize,
        dst: *mut u8,
        bytes: usize,
    ) -> Result<()>;
}

/// The scratch memory that [`fold`] needs in order to take about `chunk` bytes a round.
pub(crate) fn scratch_size(chunk: usize, ranks: usize) -> usize {
    (chunk / ranks / 64).max(1) * 64 * ranks
}

/// # Safety
/// `plan` is valid and doesn't fold, and all ranks pass matching ones.
pub(crate) unsafe fn relay(wire: &mut impl Wire, plan: &Plan) -> Result<()> {
    for window in plan.windows(MAX_MESSAGE) {
        let outgoing = |to| {
            (plan.sends() && plan.receivers().contains(&to)).then(|| plan.outgoing(to).clip(window))
        };
        let incoming = |from| {
            (plan.receives() && plan.senders().contains(&from))
                .then(|| plan.incoming(from).clip(window))
        };
        // SAFETY: every piece lies in a span of the plan, whose lengths both ends agree on.
        unsafe {
            if let (Some(from), Some(to)) = (outgoing(plan.rank), incoming(plan.rank)) {
                wire.copy(plan.src_at(from), plan.dst_at(to), to.len)?;
            }
            exchange(
                wire,
                plan,
                |to| outgoing(to).map(|piece| (plan.src_at(piece), piece.len)),
                |from| incoming(from).map(|piece| (plan.dst_at(piece), piece.len)),
            )?;
        }
    }
    Ok(())
}

/// # Safety
/// `plan` is valid and folds with `reduction`, all ranks pass matching ones, and `scratch` holds
/// `scratch_len` bytes, a [`scratch_size`] that is the same on all ranks.
pub(crate) unsafe fn fold(
    wire: &mut impl Wire,
    plan: &Plan,
    reduction: Reduction,
    scratch: *mut u8,
    scratch_len: usize,
) -> Result<()> {
    let me = plan.rank;
    let stride = scratch_len / plan.size;
    let place = |from: usize| scratch.wrapping_add(from * stride);
    for window in plan.windows(if plan.pattern.personal { stride } else { scratch_len }) {
        let piece = |owner| plan.folded_by(owner, window);
        let mine = piece(me);
        let result = match (plan.receives(), plan.pattern.personal) {
            (true, true) => plan.dst_at(Span { at: window.at, ..mine }),
            (true, false) => plan.dst_at(mine),
            (false, _) => scratch,
        };
        // SAFETY: a piece lies in `src` and fits in a place; unless personal, it lies in `dst` too.
        unsafe {
            wire.copy(plan.src_at(mine), place(me), mine.len)?;
            exchange(
                wire,
                plan,
                |to| Some((plan.src_at(piece(to)), piece(to).len)),
                |from| Some((place(from), mine.len)),
            )?;
            let result_of = |to| match plan.pattern.scan {
                Some(_) => place(plan.operands(to) - 1),
                None => result,
            };
            if plan.pattern.scan.is_none() {
                wire.fold(reduction, plan.size, scratch, stride, result, mine.len)?;
            } else {
                for ranks in reduction.prefix_folds(plan.operands(plan.size - 1)) {
                    let first = place(ranks.start);
                    let last = place(ranks.end - 1);
                    wire.fold(reduction, ranks.len(), first, stride, last, mine.len)?;
                }
                plan.receives().then(|| wire.copy(result_of(me), result, mine.len)).transpose()?;
            }
            if !plan.pattern.personal {
                exchange(
                    wire,
                    plan,
                    |to| {
                        plan.receivers()
                            .contains(&to)
                            .then(|| (result_of(to).cast_const(), mine.len))
                    },
                    |from| plan.receives().then(|| (plan.dst_at(piece(from)), piece(from).len)),
                )?;
            }
        }
    }
    Ok(())
}

/// One round of transfers with every peer. Empty ones are left out at both ends.
unsafe fn exchange(
    wire: &mut impl Wire,
    plan: &Plan,
    outgoing: impl Fn(usize) -> Option<(*const u8, usize)>,
    incoming: impl Fn(usize) -> Option<(*mut u8, usize)>,
) -> Result<()> {
    for from in plan.peers() {
        if let Some((dst, bytes @ 1..)) = incoming(from) {
            // SAFETY: the callers vouch for what `incoming` returns.
            unsafe { wire.receive(from, dst, bytes) }?;
        }
    }
    for to in plan.peers() {
        if let Some((src, bytes @ 1..)) = outgoing(to) {
            // SAFETY: the callers vouch for what `outgoing` returns.
            unsafe { wire.send(to, src, bytes) }?;
        }
    }
    wire.flush()
}
