//! The relay: senders copy a window of their blocks into shared memory, all ranks take a step, and receivers copy or
//! fold it out. A long call repeats that for each window.

use allcomm_reduce::{Stores, copy, deliver, pack, prefetch_to_write};
use allcomm_types::Result;
use allcomm_types::plan::{Plan, Ranks, Span};
use allcomm_types::units::CACHE_LINE;

use crate::node::{Header, Node, Verdict, Wait};

/// A call with a root is cut into this many rounds, or its senders and receivers would work at different times.
const ROOTED_ROUNDS: usize = 8;

/// Each of those rounds has at least this many bytes, to pay for its step.
const MIN_ROUND: usize = 16 << 10;

/// After a call that sent no more bytes than this, a rank prefetches the cache lines that a like call would write.
const MAX_PREFETCHED: usize = 4 << 10;

/// Whether every two ranks swap blocks that no third one reads. Such a relay uses [fastboxes](crate::fastboxes), and any
/// other the senders' outboxes.
pub(super) fn is_pairwise(plan: &Plan) -> bool {
    plan.pattern.from == plan.pattern.to && (plan.pattern.personal || plan.size == 2)
}

impl Node {
    /// Relays a plan of any length.
    ///
    /// # Safety
    /// `plan` is valid, and matches those of ranks with the same header. A thread that takes loans is inside a visit.
    pub(super) unsafe fn relay(
        &mut self,
        header: &Header,
        plan: &Plan,
        stores: Stores,
        wait: &mut impl Wait,
    ) -> Result<Verdict> {
        // A fold in place would overwrite what the others are still reading.
        let has_lent = if plan.pattern.fold.is_some() && plan.in_place() {
            self.withhold_source(plan);
            false
        } else {
            self.lend_source(plan)
        };
        for window in plan.windows(self.relay_width(plan)) {
            if !has_lent {
                // SAFETY: the caller's plan is valid, and the window has the width chosen for it.
                unsafe { self.send_window(plan, window) };
            }
            if self.step(header, wait)? == Verdict::Differed {
                return Ok(Verdict::Differed);
            }
            if is_pairwise(plan) {
                self.fastboxes.trade();
            }
            if window.at == 0 {
                // SAFETY: that was the first step, and equal headers mean matching plans.
                unsafe { self.borrow_sources(plan) }?;
            }
            // If no sender packs, there is no need for rounds.
            let is_all_lent = self.borrowed.count() == plan.senders().len();
            let window = if is_all_lent { Span { at: 0, len: plan.block } } else { window };
            // SAFETY: equal headers mean matching plans, so every sender has sent this same window, or lent its source.
            unsafe { self.receive_window(plan, window, stores) };
            if is_all_lent {
                break;
            }
        }
        if self.borrowed.count() > 0 {
            // This step tells the lenders that all reading is over.
            let _same_headers = self.step(header, wait)?;
            self.return_sources()?;
        }
        self.prefetch_for_next_call(plan);
        Ok(Verdict::Agreed)
    }

    /// How many bytes of each block go in one round.
    #[inline]
    pub(super) fn relay_width(&self, plan: &Plan) -> usize {
        let room = if plan.pattern.personal || is_pairwise(plan) {
            self.tuning.share(plan.size)
        } else {
            self.tuning.chunk(plan.size)
        };
        let has_root = plan.pattern.from != plan.pattern.to;
        if !has_root {
            return room;
        }
        let round = (plan.block / ROOTED_ROUNDS).max(MIN_ROUND / plan.outgoing_blocks());
        room.min(round.max(1).next_multiple_of(CACHE_LINE))
    }

    /// Copies `window` of this rank's blocks to where their receivers will look after the next step.
    ///
    /// # Safety
    /// `plan` is valid, and the window is no longer than its [`relay_width`](Self::relay_width).
    pub(super) unsafe fn send_window(&mut self, plan: &Plan, window: Span) {
        if is_pairwise(plan) {
            for to in plan.peers() {
                let piece = plan.outgoing(to).clip(window);
                let fastbox = self.fastboxes.with(to);
                // SAFETY: the piece lies in the valid plan's `src`, and a window of that width fits in a fastbox.
                unsafe { copy(plan.src_at(piece), fastbox, piece.len, Stores::Cached) };
            }
        } else {
            let outbox = self.outbox(plan.outgoing_blocks() * window.len);
            // SAFETY: the caller's plan is valid, and the outbox has room for the window of each block.
            unsafe { pack(plan, window, outbox) };
        }
    }

    /// Copies or folds `window` of this rank's incoming blocks into its `dst`.
    ///
    /// # Safety
    /// `plan` is valid, and each sender either sent this window before the last step, or has its source borrowed.
    pub(super) unsafe fn receive_window(&mut self, plan: &Plan, window: Span, stores: Stores) {
        let mut sources = std::mem::take(&mut self.sources);
        // `deliver` looks for this rank's piece at an offset in each sender's payload. For a piece that lies elsewhere,
        // it is given the address at which such a payload would start.
        let offset_in_payload = plan.outgoing_index(plan.rank) * window.len;
        let payload = |from| match self.borrowed.block_from(from) {
            Some(block) => block.wrapping_add(window.at).wrapping_sub(offset_in_payload),
            None if is_pairwise(plan) => {
                self.fastboxes.with(from).cast_const().wrapping_sub(offset_in_payload)
            }
            None => self.inbox(from, plan.outgoing_blocks() * window.len),
        };
        // SAFETY: the caller's plan is valid, and it promises that each sender's piece is in one of those three places.
        unsafe { deliver(plan, window, payload, &mut sources, stores) };
        self.sources = sources;
    }

    /// Starts to take the cache lines that a repeat of a short call would write.
    #[inline]
    pub(super) fn prefetch_for_next_call(&self, plan: &Plan) {
        let len = plan.outgoing_blocks() * plan.block;
        if len > MAX_PREFETCHED {
            // A root that only sends is done while the others still read, and so has time for a round's worth.
            if plan.pattern.from == Ranks::Only(plan.rank) {
                let first_round = len.min(MIN_ROUND);
                prefetch_to_write(self.outbox(first_round), first_round);
            }
            return;
        }
        if is_pairwise(plan) {
            for peer in plan.peers() {
                prefetch_to_write(self.fastboxes.with(peer), plan.block);
            }
        } else if plan.sends() {
            prefetch_to_write(self.outbox(len), len);
        }
    }
}
