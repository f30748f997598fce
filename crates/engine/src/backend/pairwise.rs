//! Any plan from sends and receives alone, written once for MPI and NCCL.
//!
//! It serves what those libraries lack or get wrong. A fold has each rank collect its piece from all the others and
//! combine them with our own arithmetic, in rank order, so the library only moves bytes. That sends no more than the best
//! all-reduce does, but in one message for each peer.

use std::ptr::dangling_mut;

use allcomm_types::plan::{Plan, Span};
use allcomm_types::units::whole_lines;
use allcomm_types::{Reduction, Result};

/// The bytes of the longest message, which are within MPI's `int` counts.
pub(crate) const MAX_MESSAGE: usize = 1 << 30;

/// A library that moves bytes, and the arithmetic for the memory that it moves them in. Operations take effect in order,
/// except that the transfers between two flushes run together.
pub(crate) trait Wire {
    /// Starts to send `bytes` at `src` to rank `to`.
    ///
    /// # Safety
    /// They can be read until the work up to the next flush is complete.
    unsafe fn send(&mut self, to: usize, src: *const u8, bytes: usize) -> Result<()>;

    /// Starts to receive `bytes` at `dst` from rank `from`.
    ///
    /// # Safety
    /// They can be written until the work up to the next flush is complete, and that rank sends exactly as many.
    unsafe fn receive(&mut self, from: usize, dst: *mut u8, bytes: usize) -> Result<()>;

    /// Ends a group of transfers. Later operations take effect after them.
    fn flush(&mut self) -> Result<()>;

    /// Copies `bytes` from `src` to `dst`.
    ///
    /// # Safety
    /// Both are valid for that many until the work is complete, and are either equal or disjoint.
    unsafe fn copy(&mut self, src: *const u8, dst: *mut u8, bytes: usize) -> Result<()>;

    /// Folds `count` sources into `dst`. They start at `first`, `stride` bytes apart.
    ///
    /// # Safety
    /// The sources and `dst` are valid for `bytes` of whole elements until the work is complete. A source is either `dst`
    /// itself or disjoint from it.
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

/// The bytes of a message to send.
#[derive(Clone, Copy)]
pub(crate) struct SendBuffer {
    pub address: *const u8,
    pub len: usize,
}

impl SendBuffer {
    /// No message.
    pub const EMPTY: Self = Self { address: dangling_mut(), len: 0 };

    /// That `span` of `buffer`.
    pub fn within(buffer: *const u8, span: Span) -> Self {
        Self { address: buffer.wrapping_add(span.at), len: span.len }
    }
}

/// The room for a message to receive.
#[derive(Clone, Copy)]
pub(crate) struct ReceiveBuffer {
    pub address: *mut u8,
    pub len: usize,
}

impl ReceiveBuffer {
    /// No message.
    pub const EMPTY: Self = Self { address: dangling_mut(), len: 0 };

    /// That `span` of `buffer`.
    pub fn within(buffer: *mut u8, span: Span) -> Self {
        Self { address: buffer.wrapping_add(span.at), len: span.len }
    }
}

/// The span of `src` that this rank sends to rank `to`, if it sends to that rank.
pub(crate) fn block_to(plan: &Plan, to: usize) -> Option<Span> {
    if plan.sends() && plan.receivers().contains(&to) { Some(plan.outgoing(to)) } else { None }
}

/// The span of `dst` that this rank receives from rank `from`, if it receives from that rank.
pub(crate) fn block_from(plan: &Plan, from: usize) -> Option<Span> {
    if plan.receives() && plan.senders().contains(&from) { Some(plan.incoming(from)) } else { None }
}

/// The scratch memory that [`fold`] needs in order to take about `chunk` bytes a round.
pub(crate) fn scratch_size(chunk: usize, ranks: usize) -> usize {
    whole_lines(chunk / ranks) * ranks
}

/// Sends each block straight to its receiver.
///
/// # Safety
/// `plan` is valid and doesn't fold, and all ranks pass matching ones.
pub(crate) unsafe fn relay(wire: &mut impl Wire, plan: &Plan) -> Result<()> {
    for window in plan.windows(MAX_MESSAGE) {
        let outgoing = |to| match block_to(plan, to) {
            Some(block) => SendBuffer::within(plan.src, block.clip(window)),
            None => SendBuffer::EMPTY,
        };
        let incoming = |from| match block_from(plan, from) {
            Some(block) => ReceiveBuffer::within(plan.dst, block.clip(window)),
            None => ReceiveBuffer::EMPTY,
        };
        if plan.sends() && plan.receives() {
            let own = incoming(plan.rank);
            // SAFETY: both ends of this rank's block for itself lie in the valid plan's buffers.
            unsafe { wire.copy(outgoing(plan.rank).address, own.address, own.len) }?;
        }
        // SAFETY: every piece lies in a span of the valid plan, and matching plans give both ends the same length.
        unsafe { exchange(wire, plan, outgoing, incoming) }?;
    }
    Ok(())
}

/// The scratch memory of a [`fold`], which has a slot for the operand from each rank.
#[derive(Clone, Copy)]
struct Operands {
    first: *mut u8,
    stride: usize,
}

impl Operands {
    fn slot(self, rank: usize) -> *mut u8 {
        self.first.wrapping_add(rank * self.stride)
    }
}

/// Runs a plan that folds, as a reduce-scatter and then, unless that is the whole call, a gather of the results.
///
/// # Safety
/// `plan` is valid and folds with `reduction`, all ranks pass matching ones, and `scratch` holds `scratch_len` bytes, a
/// [`scratch_size`] that is the same on all ranks.
pub(crate) unsafe fn fold(
    wire: &mut impl Wire,
    plan: &Plan,
    reduction: Reduction,
    scratch: *mut u8,
    scratch_len: usize,
) -> Result<()> {
    let operands = Operands { first: scratch, stride: scratch_len / plan.size };
    // A rank folds a whole window of its own block in a reduce-scatter, and else its share of the one block's window.
    let width = if plan.pattern.personal { operands.stride } else { scratch_len };
    for window in plan.windows(width) {
        // SAFETY: the caller's plan is valid and matches the others', and at that width a rank's piece fits in a slot.
        unsafe { fold_window(wire, plan, reduction, window, operands) }?;
    }
    Ok(())
}

/// Runs one round of a [`fold`].
///
/// # Safety
/// `plan` is valid and folds with `reduction`, all ranks pass matching ones and this window, and the piece that a rank
/// folds fits in a slot of `operands`.
unsafe fn fold_window(
    wire: &mut impl Wire,
    plan: &Plan,
    reduction: Reduction,
    window: Span,
    operands: Operands,
) -> Result<()> {
    let piece_of = |rank| plan.folded_by(rank, window);
    let own = piece_of(plan.rank);
    // SAFETY: the pieces lie in the valid plan's `src`, and the caller promises that this rank's fits in each slot.
    unsafe {
        wire.copy(plan.src_at(own), operands.slot(plan.rank), own.len)?;
        let outgoing = |to| SendBuffer::within(plan.src, piece_of(to));
        let incoming = |from| ReceiveBuffer { address: operands.slot(from), len: own.len };
        exchange(wire, plan, outgoing, incoming)?;
    }

    let result = if !plan.receives() {
        operands.first
    } else if plan.pattern.personal {
        plan.dst_at(window)
    } else {
        plan.dst_at(own)
    };
    // A scan leaves the result for each rank in the slot of its last operand.
    let is_scan = plan.pattern.scan.is_some();
    let result_for = |to| if is_scan { operands.slot(plan.operands(to) - 1) } else { result };
    // SAFETY: each slot holds an operand, and `result` is the first slot or has room for one in the valid plan's `dst`.
    unsafe {
        if is_scan {
            for ranks in reduction.prefix_folds(plan.operands(plan.size - 1)) {
                let first = operands.slot(ranks.start);
                let last = operands.slot(ranks.end - 1);
                wire.fold(reduction, ranks.len(), first, operands.stride, last, own.len)?;
            }
            if plan.receives() {
                wire.copy(result_for(plan.rank), result, own.len)?;
            }
        } else {
            wire.fold(reduction, plan.size, operands.first, operands.stride, result, own.len)?;
        }
    }
    if plan.pattern.personal {
        return Ok(());
    }

    let outgoing = |to| {
        if !plan.receivers().contains(&to) {
            return SendBuffer::EMPTY;
        }
        SendBuffer { address: result_for(to), len: own.len }
    };
    let incoming = |from| {
        if !plan.receives() {
            return ReceiveBuffer::EMPTY;
        }
        ReceiveBuffer::within(plan.dst, piece_of(from))
    };
    // SAFETY: the results have just been made, and on a receiver each rank's piece lies in the valid plan's `dst`.
    unsafe { exchange(wire, plan, outgoing, incoming) }
}

/// Runs one round of transfers with every peer. Empty ones are left out at both ends.
///
/// # Safety
/// The buffers stay valid until the work is complete, and both ends of each transfer give it the same length.
unsafe fn exchange(
    wire: &mut impl Wire,
    plan: &Plan,
    outgoing: impl Fn(usize) -> SendBuffer,
    incoming: impl Fn(usize) -> ReceiveBuffer,
) -> Result<()> {
    for from in plan.peers() {
        let ReceiveBuffer { address, len } = incoming(from);
        if len > 0 {
            // SAFETY: the caller keeps the buffer valid, and promises that the peer sends this many bytes.
            unsafe { wire.receive(from, address, len) }?;
        }
    }
    for to in plan.peers() {
        let SendBuffer { address, len } = outgoing(to);
        if len > 0 {
            // SAFETY: the caller keeps the buffer valid.
            unsafe { wire.send(to, address, len) }?;
        }
    }
    wire.flush()
}
