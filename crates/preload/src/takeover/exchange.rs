//! The eager calls that move blocks: short gathers and scatters, varying ones of any length, and the
//! varying all-to-all. Their buffers are on the host.

use allcomm_engine::interpose::{ByteRun, CommonArguments};
use allcomm_engine::raw::{Definition, Who};
use allcomm_types::Result;

use super::context::{End, INVALID, Ranks, Takeover};
use crate::blocks::Block;
use crate::communicators::Lists;
use crate::datatypes::Measure;
use crate::packing::Reach;
use crate::tally::Handling;

/// How many blocks this rank sends and receives, and what it has in place.
#[derive(Clone, Copy)]
struct Traffic {
    sent: usize,
    received: usize,
    in_place: InPlaceMeaning,
}

/// What `MPI_IN_PLACE` means on this rank.
#[derive(Clone, Copy, PartialEq, Eq)]
enum InPlaceMeaning {
    No,
    /// The root of a gather has its own block in the destination.
    OwnBlockInDst,
    /// The root of a scatter leaves its own block in the source.
    OwnBlockInSrc,
    /// A rank of an all-to-all sends the blocks that it then overwrites.
    AllBlocks,
}

impl Takeover<'_> {
    #[inline(always)]
    pub(super) fn exchange(
        &mut self,
        row: Definition,
        ranks: Ranks,
        common: CommonArguments,
    ) -> Result<Handling> {
        let Some(traffic) = self.traffic(row, ranks, common.root) else { return Ok(INVALID) };
        let lists = &mut *ranks.lists.borrow_mut();
        let is_usual =
            traffic.in_place == InPlaceMeaning::No && self.reach == Reach::Cpu && !self.is_staged();
        // SAFETY: this rank uses so many blocks of each buffer.
        let is_plain = is_usual
            && unsafe {
                self.list_plain(End::Src, traffic.sent, &mut lists.outgoing)
                    && self.list_plain(End::Dst, traffic.received, &mut lists.incoming)
            };
        if !is_plain {
            return self.exchange_with_copies(ranks, &common, traffic, lists);
        }
        // SAFETY: the runs are the blocks that the program lends, which MPI forbids to overlap.
        unsafe {
            ranks.interposer.exchange_eagerly(&common, &lists.outgoing, &mut lists.incoming)
        }?;
        Ok(Handling::TakenOver)
    }

    /// Returns `None` if this rank has passed `MPI_IN_PLACE` where MPI refuses it.
    #[inline(always)]
    fn traffic(&self, row: Definition, ranks: Ranks, root: Option<usize>) -> Option<Traffic> {
        let sends = row.senders.includes(ranks.rank, root.unwrap_or(0));
        let receives = row.receivers.includes(ranks.rank, root.unwrap_or(0));
        let is_scatter = row.senders == Who::Root;
        let lacks_src = sends && self.call.src.is_in_place();
        let lacks_dst = receives && self.call.dst.is_in_place();
        let in_place = if !lacks_src && !lacks_dst {
            InPlaceMeaning::No
        } else if !(sends && receives) || (lacks_src && is_scatter) || (lacks_dst && !is_scatter) {
            return None;
        } else if is_scatter {
            InPlaceMeaning::OwnBlockInSrc
        } else if row.takes_root() {
            InPlaceMeaning::OwnBlockInDst
        } else {
            InPlaceMeaning::AllBlocks
        };
        Some(Traffic {
            sent: if sends { row.source_blocks(ranks.size) } else { 0 },
            received: if receives { row.destination_blocks(ranks.size) } else { 0 },
            in_place,
        })
    }

    /// Lists the blocks of a buffer in `runs`, and returns whether they are valid and of a predefined type.
    /// This halves the cost of a short call.
    ///
    /// # Safety
    /// This rank uses so many `blocks` of that buffer.
    #[inline(always)]
    unsafe fn list_plain(&self, end: End, blocks: usize, runs: &mut Vec<ByteRun>) -> bool {
        runs.clear();
        if blocks == 0 {
            return true;
        }
        let buffer = self.buffer(end);
        // SAFETY: the arguments are valid, so the type of a buffer that is used is null or live.
        let measure = unsafe { self.layer.types.measure(buffer.datatype) };
        let Some(Measure { size, is_plain: true, .. }) = measure else { return false };
        for index in 0..blocks {
            // SAFETY: the arguments are valid, so a list has an entry for each block that the caller uses.
            let count = unsafe { buffer.counts.at(index) }.unwrap_or(buffer.count);
            let Ok(count) = u32::try_from(count) else { return false };
            // SAFETY: the arguments are valid, so a list has an entry for each block that the caller uses.
            let offset = match unsafe { buffer.offsets.at(index) } {
                Some(offset) => offset as usize,
                None => index * count as usize,
            };
            let address = buffer.address.cast::<u8>().wrapping_add(offset.wrapping_mul(size));
            runs.push(ByteRun { address, len: count as usize * size });
        }
        true
    }

    /// Returns the address of a block's data, if allcomm can use them where they are.
    #[inline(always)]
    fn usable_run(&self, block: &Block) -> Option<*mut u8> {
        if self.reach == Reach::Cpu || block.len() == 0 { block.as_run() } else { None }
    }

    /// Makes any such call, with packed copies of the blocks that can't be used where they are.
    #[inline(always)]
    fn exchange_with_copies(
        &mut self,
        ranks: Ranks,
        common: &CommonArguments,
        traffic: Traffic,
        lists: &mut Lists,
    ) -> Result<Handling> {
        let Traffic { sent, received, in_place } = traffic;
        let Lists { outgoing, incoming, .. } = lists;
        outgoing.clear();
        incoming.clear();
        let src_end = if in_place == InPlaceMeaning::AllBlocks { End::Dst } else { End::Src };
        let src_blocks = if in_place == InPlaceMeaning::OwnBlockInDst { 0 } else { sent };
        let dst_blocks = if in_place == InPlaceMeaning::OwnBlockInSrc { 0 } else { received };

        // SAFETY: this rank sends so many blocks from that buffer.
        for block in unsafe { self.blocks(src_end, src_blocks) } {
            let Some(block) = block else { return Ok(INVALID) };
            let address = match self.usable_run(&block) {
                Some(run) if in_place != InPlaceMeaning::AllBlocks => run,
                // SAFETY: the program lends each block that it sends.
                _ => unsafe { self.copies.pack(&block, self.reach) }?,
            };
            outgoing.push(ByteRun { address, len: block.len() });
        }
        let mut unpacks = false;
        // SAFETY: this rank receives so many blocks.
        for block in unsafe { self.blocks(End::Dst, dst_blocks) } {
            let Some(block) = block else { return Ok(INVALID) };
            let address = match self.usable_run(&block) {
                Some(run) => run,
                None => {
                    unpacks = true;
                    self.copies.room(block.len())?
                }
            };
            incoming.push(ByteRun { address, len: block.len() });
        }
        // A root's own block is sent to where it is.
        match in_place {
            InPlaceMeaning::OwnBlockInDst => outgoing.push(incoming[ranks.rank]),
            InPlaceMeaning::OwnBlockInSrc => incoming.push(outgoing[ranks.rank]),
            InPlaceMeaning::No | InPlaceMeaning::AllBlocks => {}
        }
        // SAFETY: the runs are blocks that the program lends, or copies. Only a root's own block is both
        // outgoing and incoming.
        unsafe { ranks.interposer.exchange_eagerly(common, outgoing, incoming) }?;

        if unpacks {
            // SAFETY: this rank receives so many blocks.
            for (from, block) in unsafe { self.blocks(End::Dst, dst_blocks) }.flatten().enumerate()
            {
                let stays = in_place == InPlaceMeaning::OwnBlockInDst && from == ranks.rank;
                if !stays && self.usable_run(&block).is_none() {
                    let ByteRun { address, len } = incoming[from];
                    // SAFETY: the program lends the block, which has room for what came into its copy.
                    unsafe { block.unpack(address, len, self.reach) }?;
                }
            }
        }
        if self.is_staged() {
            self.filled.extend(incoming.iter().map(|run| run.len));
        }
        Ok(Handling::TakenOver)
    }
}
