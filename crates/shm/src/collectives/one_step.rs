//! A [relay](super::relay) of one step, in two halves. The first waits for nothing, so a started call can take it at once.

use allcomm_reduce::{Stores, deliver, pack};
use allcomm_types::Result;
use allcomm_types::plan::{Plan, Span};
use allcomm_types::units::CACHE_LINE;

use super::relay::is_pairwise;
use crate::node::{Header, Node, Verdict, Wait};

/// Whether a rank sends so few bytes that the plan needs no choices, and always goes through the outboxes.
#[inline(always)]
pub(super) fn is_brief(plan: &Plan) -> bool {
    plan.outgoing_blocks() * plan.block <= CACHE_LINE
}

#[inline(always)]
fn whole_block(plan: &Plan) -> Span {
    Span { at: 0, len: plan.block }
}

/// The piece of a brief payload that the rank `from` publishes. One of two ranks leaves out its block for itself, so that
/// blocks of twice the length fit in the header's cache line.
#[inline(always)]
fn published_piece(plan: &Plan, from: usize) -> Span {
    if plan.pattern.personal && plan.size == 2 {
        let peer = 1 - from;
        return Span { at: peer * plan.block, len: plan.block };
    }
    Span { at: 0, len: plan.outgoing_blocks() * plan.block }
}

impl Node {
    /// Whether [`run`](Self::run) would relay `plan` in one step. The answer is the same on all ranks.
    #[inline]
    pub fn takes_one_step(&self, plan: &Plan) -> bool {
        if is_brief(plan) {
            return true;
        }
        let is_shared = plan.pattern.fold.is_some() && self.sharing_pays(plan);
        let is_relayed = !is_shared && !self.direct_pays(plan) && !self.takes_loans(plan);
        is_relayed && plan.block <= self.relay_width(plan)
    }

    /// Publishes this rank's blocks under `header`. Other ranks may [`run`](Self::run) the same call.
    ///
    /// # Safety
    /// `plan` is valid, and [takes one step](Self::takes_one_step). The node's next call is
    /// [`complete_call`](Self::complete_call).
    #[inline(always)]
    pub unsafe fn publish_call(&mut self, header: &Header, plan: &Plan) {
        // SAFETY: the caller's plan is valid, a whole block fits in one window, and the caller completes the step. Packing
        // writes only the peers' blocks, which lie in the published piece.
        unsafe {
            if is_brief(plan) {
                let piece = published_piece(plan, plan.rank);
                pack(plan, whole_block(plan), self.outbox(piece.len).wrapping_sub(piece.at));
            } else {
                self.send_window(plan, whole_block(plan));
            }
            self.publish_step(header);
        }
    }

    /// Waits for the other ranks' blocks, and writes this rank's result if all headers are equal.
    ///
    /// # Safety
    /// The node's last call [published](Self::publish_call) this `header` and `plan`. The plan is still valid, and matches
    /// those of ranks with the same header.
    #[inline(always)]
    pub unsafe fn complete_call(
        &mut self,
        header: &Header,
        plan: &Plan,
        wait: &mut impl Wait,
    ) -> Result<Verdict> {
        if self.complete_step(header, wait)? == Verdict::Differed {
            return Ok(Verdict::Differed);
        }
        if is_brief(plan) {
            let mut sources = std::mem::take(&mut self.sources);
            let payload = |from| {
                let piece = published_piece(plan, from);
                self.inbox(from, piece.len).wrapping_sub(piece.at)
            };
            // SAFETY: equal headers mean matching plans, so every sender has packed this rank's block in that piece.
            unsafe { deliver(plan, whole_block(plan), payload, &mut sources, Stores::Cached) };
            self.sources = sources;
            return Ok(Verdict::Agreed);
        }
        if is_pairwise(plan) {
            self.fastboxes.trade();
        }
        self.borrowed.by_rank.clear();
        // SAFETY: equal headers mean matching plans, so every sender has sent this same window.
        unsafe { self.receive_window(plan, whole_block(plan), self.stores_for(plan)) };
        self.prefetch_for_next_call(plan);
        Ok(Verdict::Agreed)
    }
}
