//! Sources that are read where they lie.
//!
//! A rank whose source is in an [arena](crate::arena) *lends* it: in a call's first step it says where the
//! array is, and packs nothing. Each rank decides for itself, so shared and private arrays mix. A call
//! with any loan ends with a step that comes after all reading.
//!
//! A lender that gives up waiting for that step takes its array back, perhaps under a slow reader. So it
//! first says so, and readers look before they report a result.
//!
//! Threads can lend any array. A lender that gives up then waits for its readers, through their
//! [address space](crate::address_space).

use std::sync::Arc;

use allcomm_types::plan::Plan;
use allcomm_types::{Error, ErrorKind, Result};

use crate::arena::{self, Arena};
use crate::node::Node;

impl Node {
    pub(crate) fn takes_loans(&self, plan: &Plan) -> bool {
        plan.varying.is_none() && plan.outgoing_blocks() * plan.block >= self.tuning.loans_from
    }

    /// Before a call's first step: lends the source if that is `safe` and it can, and says if it did.
    pub(crate) fn lend(&mut self, plan: &Plan, safe: bool) -> bool {
        self.loans.0.clear();
        if !self.takes_loans(plan) {
            return false;
        }
        if self.threads.is_some() {
            let lends = safe && plan.sends();
            self.set_loan([0, if lends { plan.src.expose_provenance() as u64 } else { 0 }]);
            return lends;
        }
        let offset = |arena: &Arena| plan.src.addr().wrapping_sub(arena.segment.as_ptr().addr());
        let is_mapped_by_all = |arena: &Arc<Arena>| {
            (0..self.size()).all(|rank| arena.members.binary_search(&self.token(rank)).is_ok())
        };
        let arena = (safe && plan.sends())
            .then(|| arena::find(|arena| offset(arena) < arena.segment.size()))
            .flatten()
            .filter(is_mapped_by_all);
        self.set_loan(arena.as_ref().map_or([0; 2], |arena| [arena.id, offset(arena) as u64]));
        arena.is_some()
    }

    /// After that step has agreed: finds what each rank has lent.
    pub(crate) fn take_loans(&mut self, plan: &Plan) -> Result<()> {
        for rank in 0..if self.takes_loans(plan) { plan.size } else { 0 } {
            let [id, offset] = self.loan(rank);
            let find = || {
                if self.threads.is_some() {
                    return Ok((offset as usize, None));
                }
                // It is unmapped only if its lender has given up, and then dropped the array.
                let arena = arena::find(|arena| arena.id == id).ok_or_else(aborted)?;
                Ok((arena.segment.as_ptr().expose_provenance() + offset as usize, Some(arena)))
            };
            self.loans.0.push((offset > 0).then(find).transpose()?);
        }
        Ok(())
    }

    /// After the step that follows all reading of the ranks' own arrays.
    pub(crate) fn settle(&mut self) -> Result<()> {
        self.loans.0.clear();
        if self.threads.is_none() && self.has_aborted_peer() { Err(aborted()) } else { Ok(()) }
    }
}

fn aborted() -> Error {
    Error::new(ErrorKind::PeerLeft, "a rank gave up waiting, and took its array back")
}
