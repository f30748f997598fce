//! The kernels that the leader launches for one window of a blocking call.
//!
//! A short call costs little but its launches: with 4 ranks on an H200 it takes 14 us with one, 25 us with 4, and 78 us with 16.
//! So as many results as can share a kernel do.

use std::ops::Range;

use allcomm_device::Stream;
use allcomm_device::kernel::{CopyPiece, Fold, Kernel, Pieces, Results, Sources};
use allcomm_types::plan::{Plan, Span};
use allcomm_types::{ElementType, Op, Reduction, Result};

use super::descriptors::{BufferRole, Descriptors};
use crate::backend::device::shared::copies::copy_pieces;
use crate::model::route::IPC_RANKS;

/// In a window of up to this many bytes, launches cost more than the copies do.
const SHORT_WINDOW: usize = 256 << 10;

/// One window of a call, as the leader sees it. It is *held* if every rank's plan is valid and matches this one, the buffers'
/// starts are up to date, and no other rank touches its buffers or its scratch until the kernels are over.
pub(super) struct WindowKernels<'a> {
    pub stream: &'a Stream,
    pub descriptors: &'a Descriptors,
    /// The leader's address of each rank's two buffers.
    pub buffer_starts: &'a [[usize; 2]],
    pub plan: &'a Plan<'a>,
    pub window: Span,
}

impl WindowKernels<'_> {
    /// Enqueues the kernels.
    ///
    /// # Safety
    /// The window is held.
    pub unsafe fn launch(&self) -> Result<()> {
        if self.is_quicker_in_pieces() {
            // SAFETY: the caller holds the window, and such a plan doesn't fold.
            return unsafe { self.launch_pieces() };
        }
        let receivers = self.plan.receivers();
        for incoming in 0..self.plan.incoming_blocks() {
            if let Some(results) = self.results_of_one_kernel() {
                // SAFETY: the caller holds the window.
                unsafe { self.launch_fold(incoming, receivers.clone(), results) }?;
                continue;
            }
            for to in receivers.clone() {
                // SAFETY: the caller holds the window.
                unsafe { self.launch_fold(incoming, to..to + 1, Results::Same) }?;
            }
        }
        Ok(())
    }

    /// Whether the window is short, and takes no more launches as pieces than as a kernel for each different result.
    fn is_quicker_in_pieces(&self) -> bool {
        let plan = self.plan;
        let pieces = plan.senders().len() * plan.receivers().len();
        let results = if plan.pattern.personal { pieces } else { plan.senders().len() };
        plan.pattern.fold.is_none()
            && self.window.len <= SHORT_WINDOW
            && pieces.div_ceil(Pieces::MAX) <= results
    }

    /// How one kernel serves all receivers, if it can.
    fn results_of_one_kernel(&self) -> Option<Results> {
        let Plan { pattern, block, varying, .. } = self.plan;
        if pattern.scan.is_some() {
            return Some(Results::Prefixes);
        }
        if !pattern.personal {
            return Some(Results::Same);
        }
        // Only then do a rank's pieces follow each other, be they in its buffer or in its scratch.
        let is_whole = varying.is_none() && self.window.len == *block;
        (is_whole && pattern.fold.is_some()).then_some(Results::Blocks)
    }

    /// The leader's address of the window of block `index` in one of the buffers of `rank`.
    fn address(&self, rank: usize, role: BufferRole, index: usize) -> *mut u8 {
        let offset = if self.descriptors.of(rank).place(role).is_copied() {
            index * self.window.len
        } else {
            self.piece(rank, role, index).at
        };
        (self.buffer_starts[rank][role as usize] as *mut u8).wrapping_add(offset)
    }

    /// Where the window of block `index` lies in one of the buffers of `rank`.
    fn piece(&self, rank: usize, role: BufferRole, index: usize) -> Span {
        self.descriptors.block(self.plan, rank, role, index).clip(self.window)
    }

    /// Enqueues a copy from each sender to each receiver, many to a kernel.
    ///
    /// # Safety
    /// The window is held, and the plan doesn't fold.
    unsafe fn launch_pieces(&self) -> Result<()> {
        let plan = self.plan;
        let piece = |from: usize, to: usize| {
            let outgoing = plan.outgoing_index(to);
            CopyPiece {
                src: self.address(from, BufferRole::Source, outgoing),
                dst: self.address(to, BufferRole::Destination, plan.incoming_index(from)),
                bytes: self.piece(from, BufferRole::Source, outgoing).len,
            }
        };
        let pieces =
            plan.senders().flat_map(|from| plan.receivers().map(move |to| piece(from, to)));
        // SAFETY: each piece lies in the buffers or the scratch of its ranks, which the caller holds.
        unsafe { copy_pieces(self.stream.device(), pieces, self.stream.raw()) }
    }

    /// Enqueues one kernel that makes the block `incoming` of each of the `receivers`, whose `results` are related in that way.
    ///
    /// # Safety
    /// The window is held.
    unsafe fn launch_fold(
        &self,
        incoming: usize,
        receivers: Range<usize>,
        results: Results,
    ) -> Result<()> {
        let plan = self.plan;
        let first_sender = plan.senders().start + incoming;
        let outgoing = plan.outgoing_index(receivers.start);
        let bytes = self.piece(first_sender, BufferRole::Source, outgoing).len;
        if bytes == 0 || receivers.is_empty() {
            return Ok(());
        }
        let senders = match plan.pattern.fold {
            Some(_) => 0..plan.operands(receivers.end - 1),
            None => first_sender..first_sender + 1,
        };
        let mut sources = [std::ptr::null(); IPC_RANKS];
        let sources = &mut sources[..senders.len()];
        for (source, rank) in sources.iter_mut().zip(senders) {
            *source = self.address(rank, BufferRole::Source, outgoing);
        }
        let mut destinations = [std::ptr::null_mut(); IPC_RANKS];
        let destinations = &mut destinations[..receivers.len()];
        for (destination, rank) in destinations.iter_mut().zip(receivers) {
            *destination = self.address(rank, BufferRole::Destination, incoming);
        }
        let reduction = match plan.pattern.fold {
            Some(reduction) => reduction,
            None => copy_as_fold(sources[0], destinations, bytes)?,
        };
        let fold =
            Fold { results, ..Fold::new(reduction, Sources::Listed(sources), destinations, bytes) };
        // SAFETY: each address lies in a buffer or the scratch of a rank, which the caller holds. No scan or reduce-scatter
        // is in place on this route.
        unsafe { self.stream.device().driver().launch(Kernel::Fold(&fold), self.stream.raw()) }
    }
}

/// A fold of one source is a copy. This is the one with the widest elements that the addresses and the length allow.
fn copy_as_fold(src: *const u8, destinations: &[*mut u8], bytes: usize) -> Result<Reduction> {
    let bits = destinations.iter().fold(src.addr() | bytes, |bits, dst| bits | dst.addr());
    let element = match bits.trailing_zeros() {
        0 => ElementType::U8,
        1 => ElementType::U16,
        2 => ElementType::U32,
        _ => ElementType::U64,
    };
    Reduction::new(element, Op::BitOr)
}
