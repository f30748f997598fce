//! The gathers, the scatter and the all-to-all whose blocks are all equally long.

use std::ptr;

use allcomm_engine::interpose::{Arrays, ByteRun, CommonArguments, MAX_EAGER};
use allcomm_engine::raw::Definition;
use allcomm_types::Result;

use super::context::{
    Contribution, End, INVALID, MAX_PACKED, Ranks, Takeover, UsedBuffers, overlap,
};
use crate::blocks::Block;
use crate::packing::Reach;
use crate::tally::Handling;

/// The buffers of an all-gather or an all-to-all, each as one block.
#[derive(Clone, Copy)]
struct WholeBuffers {
    /// This is `None` in place.
    src: Option<Block>,
    dst: Block,
    /// The bytes that the source must have, going by the destination.
    src_len: usize,
}

impl Takeover<'_> {
    /// Makes an all-gather or an all-to-all.
    #[inline(always)]
    pub(super) fn move_among_all(
        &mut self,
        row: Definition,
        ranks: Ranks,
        mut common: CommonArguments,
    ) -> Result<Handling> {
        let sent = row.source_blocks(ranks.size);
        let Some(dst) = self.whole(End::Dst, ranks.size) else { return Ok(INVALID) };
        let mut src = None;
        if !self.call.src.is_in_place() {
            src = self.whole(End::Src, sent);
            if src.is_none() {
                return Ok(INVALID);
            }
        }
        common.block = dst.len() / ranks.size;
        let buffers = WholeBuffers { src, dst, src_len: sent * common.block };
        let mut packed_result = None;
        let offer = |this: &mut Self, gpu| this.offer_whole(row, buffers, gpu, &mut packed_result);
        let used = UsedBuffers { src: src.is_some(), dst: true };
        // SAFETY: the offer has the program's buffers where they are, or on the host copies that are as
        // long. It declines a source of the wrong length.
        let handling = unsafe { self.call_with_all(ranks, used, &mut common, offer) }?;
        if handling == Handling::TakenOver
            && let Some(packed) = packed_result
        {
            // SAFETY: the program lends its destination, which is on the host and as long as the copy.
            unsafe { dst.at(self.call.dst.address).unpack(packed, dst.len(), Reach::Cpu) }?;
        }
        Ok(handling)
    }

    /// Offers the `buffers`, which are on that `gpu`, or copies of them. If the result will be in a copy,
    /// that is `packed_result`.
    #[inline(always)]
    fn offer_whole(
        &mut self,
        row: Definition,
        buffers: WholeBuffers,
        gpu: Option<usize>,
        packed_result: &mut Option<*mut u8>,
    ) -> Result<Contribution> {
        let src = buffers.src.map(|src| src.at(self.call.src.address));
        let dst = buffers.dst.at(self.call.dst.address);
        let mut src_run = src.and_then(|src| src.as_run());
        let dst_run = dst.as_run();
        let src_has_gaps = src.is_some() && src_run.is_none();
        let has_gaps = src_has_gaps || dst_run.is_none();
        let has_wrong_length = src.is_some_and(|src| src.len() != buffers.src_len);
        if has_wrong_length || (has_gaps && dst.len() > MAX_PACKED) {
            return Ok(Contribution::Decline);
        }
        let overlaps = match (src_run, dst_run) {
            (Some(src_run), Some(dst_run)) => overlap(
                ByteRun { address: src_run, len: buffers.src_len },
                ByteRun { address: dst_run, len: dst.len() },
            ),
            _ => false,
        };
        // allcomm has no all-to-all in place.
        let copies_src = overlaps || src_has_gaps || (src.is_none() && row.is_personal());
        if gpu.is_some() && (has_gaps || copies_src) {
            return Ok(Contribution::NeedsHost);
        }
        if copies_src {
            // SAFETY: the program lends the buffer that holds its input, which is on the host.
            src_run = Some(unsafe { self.copies.pack(&src.unwrap_or(dst), Reach::Cpu) }?);
        }
        let dst = match dst_run {
            Some(run) => run,
            None if src_run.is_some() => *packed_result.insert(self.copies.room(dst.len())?),
            // SAFETY: the program lends its destination, which is on the host and holds its own block.
            None => *packed_result.insert(unsafe { self.copies.pack(&dst, Reach::Cpu) }?),
        };
        Ok(Contribution::Arrays(Arrays { src: src_run.map(<*mut u8>::cast_const), dst, gpu }))
    }

    /// Makes a gather or a scatter, on the host. A short one is eager, and a long one is cut into rounds,
    /// with all ranks waiting.
    #[inline(always)]
    pub(super) fn gather_or_scatter(
        &mut self,
        row: Definition,
        ranks: Ranks,
        mut common: CommonArguments,
    ) -> Result<Handling> {
        // Each rank has one block at `own_end`, and the root has all ranks' blocks at `root_end`.
        let own_end = if row.gathers() { End::Src } else { End::Dst };
        let root_end = if row.gathers() { End::Dst } else { End::Src };
        let is_root = common.root == Some(ranks.rank);
        let Some(one) = self.whole(if is_root { root_end } else { own_end }, 1) else {
            return Ok(INVALID);
        };
        let block = one.len();
        if block <= MAX_EAGER {
            return self.exchange(row, ranks, common);
        }
        // Either of these is `None` if it has gaps, which makes this rank decline.
        let mut all_run = Some(ptr::null_mut());
        if is_root {
            let Some(all) = self.whole(root_end, ranks.size) else { return Ok(INVALID) };
            all_run = all.as_run();
        }
        let own_run = if is_root && self.buffer(own_end).is_in_place() {
            all_run.map(|all| all.wrapping_add(ranks.rank * block))
        } else {
            let Some(own) = self.whole(own_end, 1) else { return Ok(INVALID) };
            if own.len() == block { own.as_run() } else { None }
        };
        let offer = |_: &mut Self, gpu| {
            let (Some(own), Some(all)) = (own_run, all_run) else {
                return Ok(Contribution::Decline);
            };
            let (src, dst) = if row.gathers() { (own, all) } else { (all, own) };
            Ok(Contribution::Arrays(Arrays { src: Some(src), dst, gpu }))
        };
        common.block = block;
        // SAFETY: the offer has the program's buffers, which are on the host and have blocks of this length.
        unsafe { self.call_with_all(ranks, UsedBuffers::BOTH, &mut common, offer) }
    }
}
