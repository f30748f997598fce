//! Sources that a relay or a shared fold reads in place.
//!
//! A rank whose source all the others can [read in place](crate::peer_memory) lends it: in the call's first step it says
//! where the array is, and it packs nothing. Each rank decides for itself, so shared and private arrays mix in one call. A
//! call with any loan ends with a step that comes after all reading.
//!
//! A lender that gives up waiting for that step takes its array back, perhaps under a slow reader. A process marks the
//! step in which it gave up, and readers look for that mark before they report a result. A thread waits for its readers.

use allcomm_types::Result;
use allcomm_types::plan::Plan;

use crate::node::Node;
use crate::peer_memory::{self, Loan};

impl Node {
    /// Whether ranks may lend their sources for `plan`. The answer is the same on all ranks.
    pub(super) fn takes_loans(&self, plan: &Plan) -> bool {
        plan.varying.is_none() && plan.outgoing_blocks() * plan.block >= self.tuning.loans_from
    }

    /// Lends this rank's source if it can, and returns whether it did. It comes before a call's first step.
    pub(super) fn lend_source(&mut self, plan: &Plan) -> bool {
        if self.takes_loans(plan)
            && plan.sends()
            && let Some(loan) = self.peers.lend_in_place(plan.src, 0..plan.size)
        {
            self.set_loan(loan);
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

    /// Finds the source that each rank has lent. It comes after the call's first step has agreed.
    pub(super) fn borrow_sources(&mut self, plan: &Plan) -> Result<()> {
        self.borrowed.by_rank.clear();
        if !self.takes_loans(plan) {
            return Ok(());
        }
        for lender in 0..plan.size {
            let access = match self.loan(lender) {
                Loan::NONE => None,
                loan => Some(self.peers.access(lender, loan)?),
            };
            self.borrowed.by_rank.push(access);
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
