//! Sources that are read where they lie.
//!
//! A rank whose source is in an [arena](crate::arena) *lends* it: in a call's first step it says where the
//! array is, and packs nothing. Each rank decides for itself, so shared and private arrays mix. A call
//! with any loan ends with a step that comes after all reading.
//!
//! A lender that gives up waiting for that step takes its array back, perhaps under a slow reader. So it
//! first says so, and readers look before they report a result.

use std::sync::Arc;

use allcomm_types::plan::Plan;
use allcomm_types::{Error, ErrorKind, Result};

use crate::Node;
use crate::arena::{self, Arena};

/// An arena's id and an offset in it. No array starts at offset 0, so that means no loan.
pub(crate) type Loan = [u64; 2];

/// For each rank, the source that it has lent in this call.
#[derive(Debug, Default)]
pub(crate) struct Loans(Vec<Option<(Arc<Arena>, usize)>>);

impl Loans {
    #[inline]
    pub fn source(&self, rank: usize) -> Option<*const u8> {
        let (arena, offset) = self.0.get(rank)?.as_ref()?;
        Some(arena.segment.as_ptr().wrapping_add(*offset))
    }

    pub fn count(&self) -> usize {
        self.0.iter().flatten().count()
    }
}

impl Node {
    fn takes_loans(&self, plan: &Plan) -> bool {
        plan.varying.is_none() && plan.outgoing_blocks() * plan.block >= self.tuning.loans_from
    }

    /// Before a call's first step: lends the source if that is `safe` and it can, and says if it did.
    pub(crate) fn lend(&mut self, plan: &Plan, safe: bool) -> bool {
        self.loans.0.clear();
        if !self.takes_loans(plan) {
            return false;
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
            // It is unmapped only if its lender has given up, and then dropped the array.
            let find =
                || Ok((arena::find(|arena| arena.id == id).ok_or_else(deserted)?, offset as usize));
            self.loans.0.push((offset > 0).then(find).transpose()?);
        }
        Ok(())
    }

    /// After the step that follows all reading of the ranks' own arrays.
    pub(crate) fn settle(&mut self) -> Result<()> {
        self.loans.0.clear();
        if self.has_deserter() { Err(deserted()) } else { Ok(()) }
    }
}

fn deserted() -> Error {
    Error::new(ErrorKind::PeerLeft, "a rank gave up waiting, and took its array back")
}
