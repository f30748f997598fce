//! `MPI_Allgatherv`, in which every rank knows every block's length.

use allcomm_engine::interpose::{Arrays, CommonArguments};
use allcomm_types::Result;
use allcomm_types::plan::Span;

use super::context::{Contribution, End, INVALID, MAX_PACKED, Ranks, Takeover, UsedBuffers};
use crate::packing::Reach;
use crate::tally::Handling;

impl Takeover<'_> {
    /// Makes the call, whose buffers are on the host.
    pub(super) fn all_gather_varying(
        &mut self,
        ranks: Ranks,
        common: CommonArguments,
    ) -> Result<Handling> {
        let spans = &mut ranks.lists.borrow_mut().spans;
        spans.clear();
        // SAFETY: every rank of an all-gather receives a block from each.
        let dst_blocks = |this: &Self| unsafe { this.blocks(End::Dst, ranks.size) };
        let mut dst = self.call.dst.address.cast::<u8>();
        // The destination is flat if each block is one run, at or after its address.
        let mut is_flat = true;
        let mut total = 0usize;
        for block in dst_blocks(self) {
            let Some(block) = block else { return Ok(INVALID) };
            let offset = block.as_run().and_then(|run| run.addr().checked_sub(dst.addr()));
            is_flat &= offset.is_some() || block.len() == 0;
            total = total.saturating_add(block.len());
            spans.push(Span { at: offset.unwrap_or(0), len: block.len() });
        }
        let src = if self.call.src.is_in_place() {
            dst_blocks(self).flatten().nth(ranks.rank)
        } else {
            self.whole(End::Src, 1)
        };
        let Some(src) = src else { return Ok(INVALID) };
        let src_run = src.as_run();
        let has_gaps = !is_flat || src_run.is_none();
        let declines = src.len() != spans[ranks.rank].len || (has_gaps && total > MAX_PACKED);
        if !is_flat && !declines {
            dst = self.copies.room(total)?;
            lay_end_to_end(spans);
        }

        let block = spans.iter().map(|span| span.len).fold(0, usize::max);
        let mut common = CommonArguments { block, parts: Some(spans), ..common };
        let offer = |this: &mut Self, gpu| {
            if declines {
                return Ok(Contribution::Decline);
            }
            let src = match src_run {
                Some(run) => run,
                // SAFETY: the program lends the block that holds its input, which is on the host.
                None => unsafe { this.copies.pack(&src, Reach::Cpu) }?,
            };
            Ok(Contribution::Arrays(Arrays { src: Some(src), dst, gpu }))
        };
        // SAFETY: the offer's source is as long as this rank's span, and its destination has all the
        // spans. Both are on the host.
        let handling = unsafe { self.call_with_all(ranks, UsedBuffers::BOTH, &mut common, offer) }?;
        if handling == Handling::TakenOver && !is_flat {
            for (block, span) in dst_blocks(self).flatten().zip(spans.iter()) {
                // SAFETY: the program lends each block, which is as long as its span of the copy.
                unsafe { block.unpack(dst.add(span.at), span.len, Reach::Cpu) }?;
            }
        }
        Ok(handling)
    }
}

/// Moves the `spans` so that each starts where the one before it ends.
fn lay_end_to_end(spans: &mut [Span]) {
    let mut end = 0;
    for span in spans {
        span.at = end;
        end += span.len;
    }
}
