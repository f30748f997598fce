//! Direct reads: a receiver copies each block from its sender's own buffer, which is one copy in the place of a relay's two.
//!
//! In the first step each sender [lends](crate::peer_memory) its source, and lists the offsets of its blocks. Receivers
//! then read them, and a second step tells the senders that their buffers are free again. A site may deny reads by the
//! kernel, so the second step also says whether every read worked. If one didn't, the ranks start again with a relay, and
//! never try this again. A relay still reads shared arrays in place.

use allcomm_reduce::{Stores, copy};
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use super::loans::can_list_blocks;
use crate::node::{Header, Node, Verdict, Wait};

/// The header of the second step on a rank whose reads all worked.
const READ_ALL: Header = [1, 0, 0];

/// The header of the second step on a rank that was denied a read.
const WAS_DENIED: Header = [0, 0, 0];

impl Node {
    /// Runs `plan` by direct reads. Returns `None`, on all ranks, if it has yet to be run some other way.
    ///
    /// # Safety
    /// `plan` is valid, doesn't fold, and matches those of ranks with the same header. A thread is inside a visit.
    pub(super) unsafe fn read_directly(
        &mut self,
        header: &Header,
        plan: &Plan,
        stores: Stores,
        wait: &mut impl Wait,
    ) -> Result<Option<Verdict>> {
        if self.was_denied_a_read || !can_list_blocks(plan) {
            return Ok(None);
        }
        if plan.sends() {
            self.set_loan(self.peers.lend(plan.src, 0..plan.size));
            self.list_blocks(plan);
        }
        if self.step(header, wait)? == Verdict::Differed {
            return Ok(Some(Verdict::Differed));
        }
        // SAFETY: equal headers mean matching plans, so every sender has offered its blocks. The caller vouches for the
        // plan and the visit.
        let has_read_all = !plan.receives() || unsafe { self.read_blocks(plan, stores) }?;
        let outcome = if has_read_all { READ_ALL } else { WAS_DENIED };
        if self.step(&outcome, wait)? == Verdict::Differed || !has_read_all {
            self.was_denied_a_read = true;
            return Ok(None);
        }
        self.return_sources()?;
        Ok(Some(Verdict::Agreed))
    }

    /// Copies this rank's incoming blocks to its `dst`. Returns false if the kernel denies a read.
    ///
    /// # Safety
    /// `plan` is valid and has this rank receive. Each sender offered the blocks of a matching plan in the last step. A
    /// thread is inside a visit.
    unsafe fn read_blocks(&self, plan: &Plan, stores: Stores) -> Result<bool> {
        for from in plan.peers().filter(|peer| plan.senders().contains(peer)) {
            let block = plan.incoming(from);
            // SAFETY: the caller promises that the sender has listed an offset for each block.
            let offset = unsafe { self.listed_offset(plan, from) };
            let source = self.peers.access(from, self.loan(from))?;
            let dst = plan.dst_at(block);
            // SAFETY: a matching plan has a block of this length there, and the caller vouches for `dst` and the visit.
            if unsafe { self.peers.copy(&source, offset, dst, block.len, stores) }.is_err() {
                return Ok(false);
            }
        }
        if plan.sends() {
            let own = plan.incoming(plan.rank);
            let src = plan.src_at(plan.outgoing(plan.rank));
            // SAFETY: both ends of this rank's block for itself lie in the valid plan's buffers.
            unsafe { copy(src, plan.dst_at(own), own.len, stores) };
        }
        Ok(true)
    }
}
