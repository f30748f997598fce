//! The shared fold: a reduce-scatter and then an all-gather, for each window of the array.
//!
//! A window is cut into one *share* for each rank, and that rank folds it. The operands go to it in
//! [fastboxes](crate::fastboxes) and the result comes back in the same cache lines, so a window takes two steps.
//!
//! If all ranks have lent their sources, no operand has to be sent, and a window takes one step. The result is then
//! written once, to the outbox. A scan has a different result for each receiver, so it uses fastboxes even then.

use std::iter::once;

use allcomm_reduce::{Stores, copy, fold_and_echo, scan};
use allcomm_types::plan::{Plan, Span};
use allcomm_types::units::CACHE_LINE;
use allcomm_types::{Reduction, Result};

use crate::node::{Header, Node, Verdict, Wait};

/// Where a rank leaves the result of its share for the receivers.
#[derive(Clone, Copy)]
enum ResultsIn {
    Fastboxes,
    /// It is in the outbox, as a payload of this length.
    Outbox {
        len: usize,
    },
}

impl Node {
    /// Runs a plan that folds with `reduction`.
    ///
    /// # Safety
    /// `plan` is valid, is neither personal nor varying, and matches those of ranks with the same header. A thread that
    /// takes loans is inside a visit.
    pub(super) unsafe fn shared_fold(
        &mut self,
        header: &Header,
        plan: &Plan,
        reduction: Reduction,
        stores: Stores,
        wait: &mut impl Wait,
    ) -> Result<Verdict> {
        let even_share = plan.block.div_ceil(plan.size).next_multiple_of(CACHE_LINE);
        let share = even_share.min(self.tuning.share(plan.size));
        // Lending is safe even in place, since a share is overwritten only after the step that follows its fold.
        let has_lent = self.lend_source(plan);
        let mut is_all_lent = false;
        for window in plan.windows(plan.size * share) {
            if !has_lent {
                // SAFETY: the caller's plan is valid, and the window's shares fit in fastboxes.
                unsafe { self.send_operands(plan, window) };
            }
            if !is_all_lent {
                if self.step(header, wait)? == Verdict::Differed {
                    return Ok(Verdict::Differed);
                }
                self.fastboxes.trade();
            }
            if window.at == 0 {
                // SAFETY: that was the first step, and equal headers mean matching plans.
                unsafe { self.borrow_sources(plan) }?;
                is_all_lent = self.borrowed.count() == plan.size;
            }
            let results = if is_all_lent && plan.pattern.scan.is_none() {
                ResultsIn::Outbox { len: share }
            } else {
                ResultsIn::Fastboxes
            };
            // SAFETY: equal headers mean matching plans, so every peer has sent its operand of this window, or lent it.
            unsafe { self.fold_own_share(plan, window, reduction, results, stores) };
            let _same_headers = self.step(header, wait)?;
            self.fastboxes.trade();
            if plan.receives() {
                // SAFETY: every peer folded its share before that step, and chose the same place for the results.
                unsafe { self.collect_results(plan, window, results, stores) };
            }
        }
        if self.borrowed.count() > 0 {
            self.return_sources()?;
        }
        Ok(Verdict::Agreed)
    }

    /// Puts each peer's share of `window` in its fastbox.
    ///
    /// # Safety
    /// `plan` is valid, and a share of the window fits in a fastbox.
    #[inline]
    unsafe fn send_operands(&mut self, plan: &Plan, window: Span) {
        for to in plan.peers() {
            let share = plan.folded_by(to, window);
            // SAFETY: the share lies in the valid plan's `src`, and the caller promises that it fits.
            unsafe { copy(plan.src_at(share), self.fastboxes.with(to), share.len, Stores::Cached) };
        }
    }

    /// Folds this rank's share of `window`, and leaves the result for each receiver.
    ///
    /// # Safety
    /// `plan` is valid, and each peer either sent its operand before the last step, or has its source borrowed.
    unsafe fn fold_own_share(
        &mut self,
        plan: &Plan,
        window: Span,
        reduction: Reduction,
        results: ResultsIn,
        stores: Stores,
    ) {
        let share = plan.folded_by(plan.rank, window);
        let fastboxes = &self.fastboxes;
        let copies = match results {
            ResultsIn::Outbox { len } => {
                let outbox = self.outbox(len);
                self.echoes.of(once(outbox.cast_const()))
            }
            ResultsIn::Fastboxes => {
                let receivers = plan.peers().filter(|to| plan.receivers().contains(to));
                self.echoes.of(receivers.map(|to| fastboxes.with(to).cast_const()))
            }
        };
        let operand = |from: usize| {
            if from == plan.rank {
                return plan.src_at(share);
            }
            match self.borrowed.block_from(from) {
                Some(block) => block.wrapping_add(share.at),
                None => fastboxes.with(from).cast_const(),
            }
        };
        let operands = self.sources.of((0..plan.size).map(operand));
        if plan.pattern.scan.is_some() {
            let result = |to| if to == plan.rank { plan.dst_at(share) } else { fastboxes.with(to) };
            // SAFETY: each place holds a share, and a rank's fastbox holds no other rank's operand.
            unsafe { scan(plan, reduction, operands, result, share.len) };
        } else if plan.receives() {
            let dst = plan.dst_at(share);
            // SAFETY: each place holds a share, and is either one of the operands or disjoint from them all.
            unsafe {
                fold_and_echo(reduction, plan.size, operands, dst, copies, share.len, stores);
            };
        } else {
            // This rank is not the root, so the root's copy is the only result.
            let dst = copies[0].cast_mut();
            let stores = Stores::Cached;
            // SAFETY: each place holds a share, and is either one of the operands or disjoint from them all.
            unsafe { fold_and_echo(reduction, plan.size, operands, dst, &[], share.len, stores) };
        }
    }

    /// Copies the results of the peers' shares of `window` to this rank's `dst`.
    ///
    /// # Safety
    /// `plan` is valid and has this rank receive, and each peer left its result in that place before the last step.
    #[inline]
    unsafe fn collect_results(
        &self,
        plan: &Plan,
        window: Span,
        results: ResultsIn,
        stores: Stores,
    ) {
        for from in plan.peers() {
            let share = plan.folded_by(from, window);
            let result = match results {
                ResultsIn::Outbox { len } => self.inbox(from, len),
                ResultsIn::Fastboxes => self.fastboxes.with(from).cast_const(),
            };
            // SAFETY: the caller promises that the result is there, and the share lies in the valid plan's `dst`.
            unsafe { copy(result, plan.dst_at(share), share.len, stores) };
        }
    }
}
