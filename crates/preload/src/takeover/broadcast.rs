//! The broadcast. A receiver may have more room than the root uses.

use allcomm_engine::interpose::{Arrays, CommonArguments, MAX_EAGER};
use allcomm_types::Result;

use super::context::{Contribution, End, INVALID, MAX_PACKED, Ranks, Takeover, UsedBuffers};
use crate::blocks::Block;
use crate::packing::Reach;
use crate::tally::Handling;

impl Takeover<'_> {
    #[inline(always)]
    pub(super) fn broadcast(
        &mut self,
        ranks: Ranks,
        mut common: CommonArguments,
    ) -> Result<Handling> {
        let Some(block) = self.whole(End::Dst, 1) else { return Ok(INVALID) };
        let is_root = common.root == Some(ranks.rank);
        common.block = block.len();
        let is_eager = ranks.interposer.is_eager();
        if is_eager {
            let transfer = |payload, len| {
                self.bring_to_host()?;
                let block = block.at(self.call.dst.address);
                // SAFETY: the program lends its block, and the interposer gives a payload that fits it.
                unsafe {
                    if is_root {
                        block.pack(payload, len, self.reach)
                    } else {
                        block.unpack(payload, len, self.reach)
                    }
                }
            };
            common.block = ranks.interposer.broadcast_eagerly(&common, transfer)?;
        }
        let handling = if is_eager && common.block <= MAX_EAGER {
            Handling::TakenOver
        } else {
            self.broadcast_with_all(ranks, &mut common, block)?
        };
        if common.block < block.len() {
            self.filled.push(common.block);
        }
        Ok(handling)
    }

    /// Broadcasts `block` in a compared call, and leaves the root's count of bytes in `common`.
    #[inline(always)]
    fn broadcast_with_all(
        &mut self,
        ranks: Ranks,
        common: &mut CommonArguments,
        block: Block,
    ) -> Result<Handling> {
        let is_root = common.root == Some(ranks.rank);
        let is_short = common.block <= MAX_PACKED;
        let mut packed_result = None;
        let offer = |this: &mut Self, gpu: Option<usize>| {
            let block = block.at(this.call.dst.address);
            let dst = match block.as_run() {
                Some(run) => run,
                None if !is_short => return Ok(Contribution::Decline),
                None if gpu.is_some() => return Ok(Contribution::NeedsHost),
                // SAFETY: the program lends its block, which is on the host.
                None if is_root => unsafe { this.copies.pack(&block, Reach::Cpu) }?,
                None => *packed_result.insert(this.copies.room(block.len())?),
            };
            Ok(Contribution::Arrays(Arrays { src: None, dst, gpu }))
        };
        let used = UsedBuffers { src: false, dst: true };
        // SAFETY: the offer is the program's block where it is, or on the host a copy that is as long.
        let handling = unsafe { self.call_with_all(ranks, used, common, offer) }?;
        if handling == Handling::TakenOver
            && let Some(packed) = packed_result
        {
            // SAFETY: the program lends its block, which has room for the bytes that came into the copy.
            unsafe { block.at(self.call.dst.address).unpack(packed, common.block, Reach::Cpu) }?;
        }
        Ok(handling)
    }
}
