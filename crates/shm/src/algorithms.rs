//! The two algorithms that serve every collective. Both fold in rank order, so their results are
//! the same bits whatever the chunk size.
//!
//! In both, the first step carries the first data along with the header, and nothing is written to
//! the caller's buffer before that step has agreed. Agreement therefore costs no step of its own.

use allcomm_reduce::{Stores, copy, deliver, fold, pack};
use allcomm_types::plan::{Plan, Span};
use allcomm_types::{Reduction, Result};

use crate::{Header, Node, Verdict, Wait};

/// With a root, senders and receivers work at different times unless the call is cut into rounds:
/// this many, as long as each has [`MIN_ROUND`] bytes to pay for its step.
const ROOTED_ROUNDS: usize = 8;
const MIN_ROUND: usize = 16 << 10;

impl Node {
    /// Compares `header` with the other ranks', and runs `plan` if they are all equal.
    ///
    /// # Safety
    /// `plan` is valid and has this node's rank and size. Ranks that pass equal headers pass plans
    /// with equal patterns and block lengths, and senders and receivers agree on varying lengths.
    #[inline]
    pub unsafe fn run(
        &mut self,
        header: &Header,
        plan: &Plan,
        wait: &mut impl Wait,
    ) -> Result<Verdict> {
        // SAFETY: the caller's promise.
        unsafe {
            if plan.outgoing_blocks() * plan.block <= 64 {
                return self.relay_briefly(header, plan, wait);
            }
            let streams = plan.incoming_blocks() * plan.block >= self.tuning.streaming_from;
            let stores = if streams { Stores::Streaming } else { Stores::Cached };
            if self.reading_pays(plan)
                && let Some(verdict) = self.relay_directly(header, plan, stores, wait)?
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

    /// The kernel copies at about half our speed, so one of its copies beats two of ours only where a
    /// sender would have to pack a block for each rank.
    fn reading_pays(&self, plan: &Plan) -> bool {
        let moves = plan.pattern.fold.is_none() && plan.size > 1;
        moves && plan.pattern.personal && plan.block >= self.tuning.direct_from
    }

    /// A relay has a receiver read `ranks - 1` blocks from other cores; a shared fold has it read
    /// `2 (ranks - 1) / ranks` of one, but takes a step more.
    fn sharing_pays(&self, plan: &Plan) -> bool {
        let ranks = plan.size;
        if plan.pattern.personal || ranks == 1 {
            return false;
        }
        let extra = plan.block.saturating_mul((ranks - 1) * (ranks - 2));
        extra > self.tuning.one_step_extra * ranks
    }

    /// Senders pack, everyone steps, receivers deliver.
    unsafe fn relay(
        &mut self,
        header: &Header,
        plan: &Plan,
        stores: Stores,
        wait: &mut impl Wait,
    ) -> Result<Verdict> {
        let mut width = match plan.pattern.personal {
            true => self.tuning.share(plan.size),
            false => self.tuning.chunk(plan.size),
        };
        if plan.pattern.from != plan.pattern.to {
            let round = (plan.block / ROOTED_ROUNDS).max(MIN_ROUND / plan.outgoing_blocks());
            width = width.min(round.max(1).next_multiple_of(64));
        }
        // A fold in place would overwrite what the others are still reading.
        let lends = self.lend(plan, plan.pattern.fold.is_none() || !plan.in_place());
        for window in plan.windows(width) {
            let len = plan.outgoing_blocks() * window.len;
            if !lends {
                // SAFETY: the plan is valid, and the outbox has room for `len` bytes.
                unsafe { pack(plan, window, self.outbox(len)) };
            }
            if self.step(header, wait)? == Verdict::Differed {
                return Ok(Verdict::Differed);
            }
            if window.at == 0 {
                self.take_loans(plan)?;
            }
            // If no sender packs, there is no need for rounds.
            let is_all_lent = self.loans.count() == plan.senders().len();
            let window = if is_all_lent { Span { at: 0, len: plan.block } } else { window };
            // SAFETY: equal headers mean that every sender packed this same window, or lent its source.
            unsafe { self.receive(plan, window, stores) };
            if is_all_lent {
                break;
            }
        }
        if self.loans.count() > 0 {
            self.step(header, wait).and_then(|_| self.settle())?;
        }
        Ok(Verdict::Agreed)
    }

    /// A relay of so few bytes that it needs no choices.
    #[inline(always)]
    unsafe fn relay_briefly(
        &mut self,
        header: &Header,
        plan: &Plan,
        wait: &mut impl Wait,
    ) -> Result<Verdict> {
        let (whole, len) = (Span { at: 0, len: plan.block }, plan.outgoing_blocks() * plan.block);
        // SAFETY: the plan is valid, and the outbox has room for `len` bytes.
        unsafe { pack(plan, whole, self.outbox(len)) };
        let verdict = self.step(header, wait)?;
        if verdict == Verdict::Agreed {
            let mut sources = std::mem::take(&mut self.sources);
            // SAFETY: equal headers mean that every sender packed as much.
            unsafe {
                deliver(plan, whole, |from| self.inbox(from, len), &mut sources, Stores::Cached)
            };
            self.sources = sources;
        }
        Ok(verdict)
    }

    unsafe fn receive(&mut self, plan: &Plan, window: Span, stores: Stores) {
        let mut sources = std::mem::take(&mut self.sources);
        // Where a parcel would have to start, for this rank's place in it to be its piece of the source.
        let shift = plan.outgoing_index(plan.rank) * (plan.block - window.len) + window.at;
        let parcel = |from| match self.loans.source(from) {
            Some(source) => source.wrapping_add(shift),
            None => self.inbox(from, plan.outgoing_blocks() * window.len),
        };
        // SAFETY: the caller's promise.
        unsafe { deliver(plan, window, parcel, &mut sources, stores) };
        self.sources = sources;
    }

    /// Each rank folds one share of every window, and the receivers collect the shares.
    ///
    /// A parcel has a place for each rank. Its sender puts there that rank's share of the coming
    /// window; and in its own place, which would otherwise stay empty, its result for the previous
    /// one. So `n` windows take `n + 1` steps.
    unsafe fn shared_fold(
        &mut self,
        header: &Header,
        plan: &Plan,
        reduction: Reduction,
        stores: Stores,
        wait: &mut impl Wait,
    ) -> Result<Verdict> {
        let me = plan.rank;
        let place =
            self.tuning.share(plan.size).min(plan.block.div_ceil(plan.size).next_multiple_of(64));
        let len = plan.size * place;
        let mut sources = std::mem::take(&mut self.sources);
        // Even in place, a share is overwritten only after the step that follows its fold.
        let (lends, mut verdict, mut previous) = (self.lend(plan, true), Verdict::Agreed, None);
        for window in plan.windows(len).map(Some).chain([None]) {
            let outbox = self.outbox(len);
            if let Some(previous) = previous {
                let (mine, result) =
                    (plan.folded_by(me, previous), outbox.wrapping_add(me * place));
                let sources =
                    sources.of((0..plan.size).map(|from| match self.loans.source(from) {
                        _ if from == me => plan.src_at(mine),
                        Some(source) => source.wrapping_add(mine.at),
                        None => self.inbox(from, len).wrapping_add(me * place),
                    }));
                // SAFETY: the last step brought every peer's share, and a share fits in a place.
                unsafe { fold(reduction, plan.size, sources, result, mine.len, Stores::Cached) };
                if plan.receives() {
                    // SAFETY: the share lies in `dst`. In place, it has been read for the last time.
                    unsafe { copy(result, plan.dst_at(mine), mine.len, stores) };
                }
            }
            if let Some(window) = window.filter(|_| !lends) {
                for to in plan.peers() {
                    let (share, there) =
                        (plan.folded_by(to, window), outbox.wrapping_add(to * place));
                    // SAFETY: the share lies in `src`, and fits in a place.
                    unsafe { copy(plan.src_at(share), there, share.len, Stores::Cached) };
                }
            }
            verdict = self.step(header, wait)?;
            if verdict == Verdict::Differed {
                break;
            }
            if previous.is_none() {
                self.take_loans(plan)?;
            }
            if let Some(previous) = previous.filter(|_| plan.receives()) {
                for from in plan.peers() {
                    let share = plan.folded_by(from, previous);
                    let result = self.inbox(from, len).wrapping_add(from * place);
                    // SAFETY: this step brought that rank's result, and the share lies in `dst`.
                    unsafe { copy(result, plan.dst_at(share), share.len, stores) };
                }
            }
            previous = window;
        }
        self.sources = sources;
        if self.loans.count() > 0 {
            self.settle()?;
        }
        Ok(verdict)
    }
}
