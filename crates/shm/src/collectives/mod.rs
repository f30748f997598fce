//! The algorithms that run any [`Plan`] inside a node, and the choice between them.
//!
//! | algorithm | what it does | chosen for |
//! |---|---|---|
//! | [`relay`] | senders copy their blocks into shared memory, and receivers copy or fold them out | all that the others don't take |
//! | [`shared_fold`] | each rank folds `1/P` of the elements, and receivers collect the results | long reductions and scans |
//! | [`direct`] | receivers copy each block from its sender's own buffer | long scatters and all-to-alls, and rooted calls of middling length on two ranks |
//!
//! The first two read a source in place if its owner can [lend](loans) it. Folds are in rank order, so their results are
//! the same bits whatever the algorithm and the chunk size.
//!
//! In each algorithm the first step carries the first data along with the header, and nothing is written to the caller's
//! buffer before that step has agreed. Agreement therefore costs no step of its own. A short relay is
//! [one step](one_step), whose two halves a caller may take at different times. Short parts of varying lengths
//! need none of these, since they travel with the [`notes`] in which ranks compare the lengths. Boxes of arrays, which
//! no plan describes, have an algorithm of their own ([`pieces`]).

mod direct;
mod loans;
pub(crate) mod notes;
mod one_step;
pub(crate) mod pieces;
mod relay;
mod shared_fold;

use std::sync::Arc;

use allcomm_reduce::Stores;
use allcomm_types::plan::Plan;
use allcomm_types::{Error, Result};

use crate::node::{Header, Node, Verdict, Wait};
use one_step::is_brief;
use relay::is_pairwise;

/// Fastboxes beat direct reads until a block is this many times what one holds, when the blocks leave the cache.
const FASTBOX_ROUNDS: usize = 16;

/// They do so only until a block is this many times the shortest that is read directly. On 8 Xeon cores, direct reads of
/// 128 KiB take 5% less time.
const FASTBOX_RANGE: usize = 4;

/// A scatter's root packs for all the others while they wait, so direct reads pay from blocks this many times shorter than
/// an all-to-all's.
const SCATTER_HEAD_START: usize = 4;

/// On two ranks, a broadcast or a gather is read directly until its block is this many times the shortest that is. A
/// longer one has enough rounds to keep both ranks copying.
const PAIR_DIRECT_RANGE: usize = 8;

impl Node {
    /// Compares `header` with the other ranks', and runs `plan` if they are all equal.
    ///
    /// # Safety
    /// `plan` is valid and has this node's rank and size. Ranks that pass equal headers pass *matching* plans: their
    /// patterns and block lengths are equal, and senders and receivers agree on varying lengths.
    #[inline]
    pub unsafe fn run(
        &mut self,
        header: &Header,
        plan: &Plan,
        wait: &mut impl Wait,
    ) -> Result<Verdict> {
        if is_brief(plan) {
            // SAFETY: the caller's plan is valid and matches the others', and a brief one takes one step.
            return unsafe {
                self.publish_call(header, plan);
                self.complete_call(header, plan, wait)
            };
        }
        if self.threads.is_some() && (self.direct_pays(plan) || self.takes_loans(plan)) {
            // SAFETY: the caller's plan is valid and matches the others', and the visit keeps their arrays alive.
            return self.in_visit(wait, |node, wait| unsafe { node.run_long(header, plan, wait) });
        }
        // SAFETY: the caller's plan is valid and matches the others', and no thread lends its array for it.
        unsafe { self.run_long(header, plan, wait) }
    }

    /// Whether [`run`](Self::run) can take the scan of `plan` in place. A relay can, since a rank has sent a window of its
    /// input before it folds that window.
    #[inline]
    pub fn can_scan_in_place(&self, plan: &Plan) -> bool {
        is_brief(plan) || !self.sharing_pays(plan)
    }

    /// Runs the `steps` of a call in which ranks may read each other's arrays. If they are threads, it does so inside a visit.
    fn in_visit<W: Wait>(
        &mut self,
        wait: &mut W,
        steps: impl FnOnce(&mut Self, &mut W) -> Result<Verdict>,
    ) -> Result<Verdict> {
        // The `Arc`'s count is in a cache line that all ranks share, so it is borrowed rather than cloned.
        let Some(space) = self.threads.as_ref().map(Arc::as_ptr) else { return steps(self, wait) };
        // SAFETY: the node keeps its address space for as long as it lives.
        let space = unsafe { &*space };
        let Some(visit) = space.visit(self.rank()) else {
            return Err(self.wait_for_failure(wait));
        };
        let outcome = steps(self, wait);
        drop(visit);
        if outcome.is_err() {
            space.close();
        }
        outcome
    }

    /// Waits for the error that says why another thread has given up.
    #[cold]
    fn wait_for_failure(&self, wait: &mut impl Wait) -> Error {
        let mut turn = 0;
        loop {
            if let Err(error) = wait.idle(turn, self) {
                return error;
            }
            turn += 1;
        }
    }

    /// Picks an algorithm for a plan of more than a cache line, and runs it.
    ///
    /// # Safety
    /// `plan` is valid, and matches those of ranks with the same header. If the ranks are threads and may lend their
    /// arrays for it, this rank is inside a visit.
    #[inline]
    unsafe fn run_long(
        &mut self,
        header: &Header,
        plan: &Plan,
        wait: &mut impl Wait,
    ) -> Result<Verdict> {
        let stores = self.stores_for(plan);
        // SAFETY: each algorithm needs the matching plan and the visit that the caller promises. `direct_pays` holds
        // only for a plan that doesn't fold, and `sharing_pays` only for one that is neither personal nor varying.
        unsafe {
            if self.direct_pays(plan)
                && let Some(verdict) = self.read_directly(header, plan, stores, wait)?
            {
                return Ok(verdict);
            }
            match plan.pattern.fold {
                Some(reduction) if self.sharing_pays(plan) => {
                    self.shared_fold(header, plan, reduction, stores, wait)
                }
                _ => self.relay(header, plan, stores, wait),
            }
        }
    }

    /// Whether the result of `plan` should bypass the cache.
    #[inline]
    fn stores_for(&self, plan: &Plan) -> Stores {
        // A fold in place has just read its destination, and bypassing the cache then takes twice as long.
        let is_cached = plan.pattern.fold.is_some() && plan.in_place();
        if !is_cached && plan.incoming_blocks() * plan.block >= self.tuning.streaming_from {
            Stores::Streaming
        } else {
            Stores::Cached
        }
    }

    /// Whether direct reads beat a relay. The kernel copies at about half our speed, so one of its copies beats two of
    /// ours only where a sender would have to pack a block for each rank, or would pack for a single reader.
    fn direct_pays(&self, plan: &Plan) -> bool {
        let Plan { pattern, size, block, .. } = *plan;
        let direct_from = self.tuning.direct_from;
        if pattern.fold.is_some() || size == 1 {
            return false;
        }
        if is_pairwise(plan) {
            let fastboxes_win = block < FASTBOX_ROUNDS * self.tuning.share(size)
                && block < FASTBOX_RANGE * direct_from;
            return pattern.personal && block >= direct_from && !fastboxes_win;
        }
        if pattern.personal {
            // This is a scatter.
            let packed_by_root = block.saturating_mul(size - 1);
            return block >= direct_from / SCATTER_HEAD_START && packed_by_root >= direct_from;
        }
        // An all-gather of two ranks is pairwise, so only a broadcast or a gather passes this.
        size == 2 && (direct_from..PAIR_DIRECT_RANGE * direct_from).contains(&block)
    }

    /// Whether a shared fold beats a relay. A relay has a receiver read `ranks - 1` blocks from other cores. A shared
    /// fold has it read `2 (ranks - 1) / ranks` of one, but takes a step more.
    fn sharing_pays(&self, plan: &Plan) -> bool {
        let ranks = plan.size;
        if plan.pattern.personal || plan.varying.is_some() || ranks == 1 {
            return false;
        }
        let saved_by_all_ranks = plan.block.saturating_mul((ranks - 1) * (ranks - 2));
        saved_by_all_ranks > self.tuning.one_step_extra * ranks
    }
}
