//! The two algorithms that serve every collective. Both fold in rank order, so their results are
//! the same bits whatever the chunk size.
//!
//! In both, the first step carries the first data along with the header, and nothing is written to
//! the caller's buffer before that step has agreed. Agreement therefore costs no step of its own.

use std::sync::Arc;

use allcomm_reduce::{Stores, copy, deliver, fold_and_echo, pack, prefetch_to_write, scan};
use allcomm_types::plan::{Plan, Span};
use allcomm_types::{Reduction, Result};

use crate::node::{Header, Node, Verdict, Wait};

/// With a root, senders and receivers work at different times unless the call is cut into rounds:
/// this many, as long as each has [`MIN_ROUND`] bytes to pay for its step.
const ROOTED_ROUNDS: usize = 8;
const MIN_ROUND: usize = 16 << 10;

/// After a call that sent no more than this, a rank readies as many lines for its next.
const READIED: usize = 4 << 10;

/// Whether a relay uses [fastboxes](crate::fastboxes): every two ranks swap blocks that no third one reads.
fn is_pairwise(plan: &Plan) -> bool {
    plan.pattern.from == plan.pattern.to && (plan.pattern.personal || plan.size == 2)
}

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
            match self.threads {
                Some(_) if self.reading_pays(plan) || self.takes_loans(plan) => {
                    self.run_visiting(header, plan, wait)
                }
                _ => self.run_long(header, plan, wait),
            }
        }
    }

    /// A call in which threads read each other's arrays.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn run_visiting(
        &mut self,
        header: &Header,
        plan: &Plan,
        wait: &mut impl Wait,
    ) -> Result<Verdict> {
        // The count is in a line that all ranks share, so it is borrowed rather than cloned.
        let space = Arc::as_ptr(self.threads.as_ref().expect("the ranks are threads"));
        // SAFETY: the node keeps its address space for as long as it lives.
        let space = unsafe { &*space };
        let Some(visit) = space.visit(self.rank()) else {
            // A rank has given up, and the wait knows why.
            return Err((0..).find_map(|turn| wait.idle(turn, self).err()).expect("it has no end"));
        };
        // SAFETY: the caller's promise, and the others' arrays last as long as the visit.
        let outcome = unsafe { self.run_long(header, plan, wait) };
        drop(visit);
        outcome.inspect_err(|_| space.close())
    }

    /// # Safety
    /// As for [`run`](Self::run). Between threads, a plan that may lend is inside a visit.
    #[inline]
    unsafe fn run_long(
        &mut self,
        header: &Header,
        plan: &Plan,
        wait: &mut impl Wait,
    ) -> Result<Verdict> {
        // SAFETY: the caller's promise.
        unsafe {
            // A fold in place has just read its destination, and bypassing the cache then takes twice as long.
            let is_cached = plan.pattern.fold.is_some() && plan.in_place();
            let streams =
                !is_cached && plan.incoming_blocks() * plan.block >= self.tuning.streaming_from;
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
    /// sender would have to pack a block for each rank. Fastboxes hold out until the blocks leave the cache.
    fn reading_pays(&self, plan: &Plan) -> bool {
        let moves = plan.pattern.fold.is_none() && plan.size > 1;
        let fastboxes_win = is_pairwise(plan) && plan.block < 16 * self.tuning.share(plan.size);
        moves && plan.pattern.personal && plan.block >= self.tuning.direct_from && !fastboxes_win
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
        let mut width = match plan.pattern.personal || is_pairwise(plan) {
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
            if !lends {
                // SAFETY: the plan is valid, and the window has the width chosen for it.
                unsafe { self.send(plan, window) };
            }
            if self.step(header, wait)? == Verdict::Differed {
                return Ok(Verdict::Differed);
            }
            if is_pairwise(plan) {
                self.fastboxes.trade();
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
        let len = plan.outgoing_blocks() * plan.block;
        if len <= READIED && is_pairwise(plan) {
            plan.peers().for_each(|peer| prefetch_to_write(self.fastboxes.with(peer), plan.block));
        } else if len <= READIED && plan.sends() {
            prefetch_to_write(self.outbox(len), len);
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
        let whole = Span { at: 0, len: plan.block };
        let len = plan.outgoing_blocks() * plan.block;
        // SAFETY: the plan is valid, and the outbox has room for `len` bytes.
        unsafe { pack(plan, whole, self.outbox(len)) };
        let verdict = self.step(header, wait)?;
        if verdict == Verdict::Agreed {
            let mut sources = std::mem::take(&mut self.sources);
            // SAFETY: equal headers mean that every sender packed as much.
            unsafe {
                deliver(plan, whole, |from| self.inbox(from, len), &mut sources, Stores::Cached);
            };
            self.sources = sources;
        }
        Ok(verdict)
    }

    unsafe fn send(&mut self, plan: &Plan, window: Span) {
        if !is_pairwise(plan) {
            // SAFETY: the plan is valid, and the outbox has room for as many bytes as it is asked for.
            return unsafe { pack(plan, window, self.outbox(plan.outgoing_blocks() * window.len)) };
        }
        for to in plan.peers() {
            let piece = plan.outgoing(to).clip(window);
            // SAFETY: the piece lies in `src`, and is no longer than a share, which fits in a fastbox.
            unsafe { copy(plan.src_at(piece), self.fastboxes.with(to), piece.len, Stores::Cached) };
        }
    }

    unsafe fn receive(&mut self, plan: &Plan, window: Span, stores: Stores) {
        let mut sources = std::mem::take(&mut self.sources);
        // A lent source or a fastbox stands in for a payload that would have this rank's piece in its place.
        let place = plan.outgoing_index(plan.rank) * window.len;
        let lent = plan.outgoing_index(plan.rank) * plan.block + window.at;
        let payload = |from| match self.loans.source(from) {
            Some(source) => source.wrapping_add(lent).wrapping_sub(place),
            None if is_pairwise(plan) => self.fastboxes.with(from).wrapping_sub(place).cast_const(),
            None => self.inbox(from, plan.outgoing_blocks() * window.len),
        };
        // SAFETY: the caller's promise.
        unsafe { deliver(plan, window, payload, &mut sources, stores) };
        self.sources = sources;
    }

    /// Each rank folds one share of every window, and the receivers collect the shares.
    ///
    /// A share goes to its folder in a fastbox, and the result comes back in the same lines, so a window
    /// takes two steps. If all ranks lend, nothing goes out; the result is then written once, to the
    /// outbox, and a window takes one step. A scan has a result for each receiver, so it always uses fastboxes.
    unsafe fn shared_fold(
        &mut self,
        header: &Header,
        plan: &Plan,
        reduction: Reduction,
        stores: Stores,
        wait: &mut impl Wait,
    ) -> Result<Verdict> {
        let share =
            self.tuning.share(plan.size).min(plan.block.div_ceil(plan.size).next_multiple_of(64));
        // Even in place, a share is overwritten only after the step that follows its fold.
        let lends = self.lend(plan, true);
        let mut is_all_lent = false;
        for window in plan.windows(plan.size * share) {
            for to in plan.peers().filter(|_| !lends) {
                let piece = plan.folded_by(to, window);
                // SAFETY: the share lies in `src`, and fits in a fastbox.
                unsafe {
                    copy(plan.src_at(piece), self.fastboxes.with(to), piece.len, Stores::Cached);
                };
            }
            if !is_all_lent {
                if self.step(header, wait)? == Verdict::Differed {
                    return Ok(Verdict::Differed);
                }
                self.fastboxes.trade();
            }
            if window.at == 0 {
                self.take_loans(plan)?;
                is_all_lent = self.loans.count() == plan.size;
            }
            let outbox = (is_all_lent && plan.pattern.scan.is_none()).then(|| self.outbox(share));
            // SAFETY: equal headers mean that every peer has sent its share of this window, or lent it.
            unsafe { self.fold_share(plan, window, reduction, outbox, stores) };
            let _same_headers = self.step(header, wait)?;
            self.fastboxes.trade();
            for from in plan.peers().filter(|_| plan.receives()) {
                let piece = plan.folded_by(from, window);
                let result = if outbox.is_some() {
                    self.inbox(from, share)
                } else {
                    self.fastboxes.with(from)
                };
                // SAFETY: the step brought that rank's result, and the share lies in `dst`.
                unsafe { copy(result, plan.dst_at(piece), piece.len, stores) };
            }
        }
        if self.loans.count() > 0 {
            self.settle()?;
        }
        Ok(Verdict::Agreed)
    }

    /// Folds this rank's share of `window`, for each receiver: into `outbox`, or else into its fastbox.
    unsafe fn fold_share(
        &mut self,
        plan: &Plan,
        window: Span,
        reduction: Reduction,
        outbox: Option<*mut u8>,
        stores: Stores,
    ) {
        let mine = plan.folded_by(plan.rank, window);
        let fastboxes = &self.fastboxes;
        let sources = self.sources.of((0..plan.size).map(|from| match self.loans.source(from) {
            _ if from == plan.rank => plan.src_at(mine),
            Some(source) => source.wrapping_add(mine.at),
            None => fastboxes.with(from).cast_const(),
        }));
        if plan.pattern.scan.is_some() {
            let result = |to| if to == plan.rank { plan.dst_at(mine) } else { fastboxes.with(to) };
            // SAFETY: each place holds a share, and a fastbox is the source of no other rank.
            return unsafe { scan(plan, reduction, sources, result, mine.len) };
        }
        let receivers = plan.peers().filter(|to| plan.receivers().contains(to));
        let echoes = match outbox {
            Some(outbox) => self.echoes.of([outbox.cast_const()].into_iter()),
            None => self.echoes.of(receivers.map(|to| fastboxes.with(to).cast_const())),
        };
        let (dst, echoes, stores) = match plan.receives() {
            true => (plan.dst_at(mine), echoes, stores),
            false => (echoes[0].cast_mut(), &echoes[1..], Stores::Cached),
        };
        // SAFETY: each place holds a share, and is either one of the sources or disjoint from them all.
        unsafe { fold_and_echo(reduction, plan.size, sources, dst, echoes, mine.len, stores) };
    }
}
