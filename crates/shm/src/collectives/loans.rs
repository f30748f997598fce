//! Sources that a relay or a shared fold reads in place.
//!
//! A rank whose source all the others can [read in place](crate::peer_memory) lends it: in the call's first step it says
//! where the array is, and it packs nothing. Each rank decides for itself, so shared and private arrays mix in one call. A
//! call with any loan ends with a step that comes after all reading. Where blocks vary in length, only their sender knows where
//! they start, so it lists their offsets in its outbox.
//!
//! A lender that gives up waiting for that step takes its array back, perhaps under a slow reader. A process marks the
//! step in which it gave up, and readers look for that mark before they report a result. A thread waits for its readers.

use allcomm_types::Result;
use allcomm_types::plan::Plan;

use crate::node::Node;
use crate::peer_memory::{self, Loan};

/// The length of the payload in which a sender lists the offset of each of its blocks.
fn list_len(plan: &Plan) -> usize {
    plan.outgoing_blocks() * size_of::<usize>()
}

/// Whether that list fits in an outbox.
pub(super) fn can_list_blocks(plan: &Plan) -> bool {
    list_len(plan) <= Node::MIN_PAYLOAD
}

impl Node {
    /// Lists the offsets of this rank's blocks in the outbox, for the coming step.
    pub(super) fn list_blocks(&mut self, plan: &Plan) {
        let offsets = self.outbox(list_len(plan)).cast::<usize>();
        for to in 0..plan.outgoing_blocks() {
            // SAFETY: the outbox is aligned, and has room for an offset for each block.
            unsafe { offsets.add(to).write(plan.outgoing(to).at) };
        }
    }

    /// The offset in the source of rank `from` of its block for this rank.
    ///
    /// # Safety
    /// That rank [listed](Self::list_blocks) the blocks of a matching plan before the last step.
    pub(super) unsafe fn listed_offset(&self, plan: &Plan, from: usize) -> usize {
        let offsets = self.inbox(from, list_len(plan)).cast::<usize>();
        // SAFETY: the caller promises that the sender has listed an offset for each block.
        unsafe { offsets.add(plan.outgoing_index(plan.rank)).read() }
    }

    /// Whether ranks may lend their sources for `plan`. The answer is the same on all ranks.
    pub(super) fn takes_loans(&self, plan: &Plan) -> bool {
        plan.outgoing_blocks() * plan.block >= self.tuning.loans_from
            && (plan.varying.is_none() || can_list_blocks(plan))
    }

    /// Lends this rank's source if it can, and returns whether it did. It comes before a call's first step.
    pub(super) fn lend_source(&mut self, plan: &Plan) -> bool {
        if self.takes_loans(plan)
            && plan.sends()
            && let Some(loan) = self.peers.lend_in_place(plan.src, 0..plan.size)
        {
            self.set_loan(loan);
            if plan.varying.is_some() {
                self.list_blocks(plan);
            }
            return true;
        }
        self.withhold_source(plan);
        false
    }

    /// Says that this rank lends nothing. It comes before a call's first step.
    pub(super) fn withhold_source(&mut self, plan: &Plan) {
        if self.takes_loans(plan) {
            self.set_loan(Loan::NONE);
        }
    }

    /// Finds this rank's block in each source that has been lent.
    ///
    /// # Safety
    /// The last step was the first of a call, in which all ranks have matching plans.
    pub(super) unsafe fn borrow_sources(&mut self, plan: &Plan) -> Result<()> {
        self.borrowed.by_rank.clear();
        if !self.takes_loans(plan) {
            return Ok(());
        }
        for lender in 0..plan.size {
            let loan = self.loan(lender);
            if loan == Loan::NONE {
                self.borrowed.by_rank.push(None);
                continue;
            }
            let offset = match plan.varying {
                // SAFETY: the caller promises a matching plan, so the lender has listed its blocks along with its loan.
                Some(_) => unsafe { self.listed_offset(plan, lender) },
                None => plan.outgoing(plan.rank).at,
            };
            let block = self.peers.access(lender, loan.advanced_by(offset))?;
            self.borrowed.by_rank.push(Some(block));
        }
        Ok(())
    }

    /// Lets go of the sources, and fails if any may have been taken back too early. It comes after the step that follows
    /// all reading.
    pub(super) fn return_sources(&mut self) -> Result<()> {
        self.borrowed.by_rank.clear();
        if self.threads.is_none() && self.has_a_rank_given_up() {
            return Err(peer_memory::revoked());
        }
        Ok(())
    }
}
