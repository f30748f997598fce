//! The two halves of any collective whose blocks pass through memory that the receivers can read.
//!
//! A sender [`pack`]s one window of each of its blocks into a *payload*, side by side. Once the
//! payloads have travelled, by whatever means, a receiver [`deliver`]s its blocks from them. A rank's
//! block for itself never enters a payload.

use allcomm_types::plan::{Plan, Ranks, Span};

use crate::copy::{Stores, copy, copy_over_read_lines};
use crate::fold::fold;

/// Room for the addresses of a fold's sources, kept between calls so that none allocates.
#[derive(Debug, Default)]
pub struct AddressList(Vec<*const u8>);

// SAFETY: the addresses are replaced before each use, so they are only numbers in between.
unsafe impl Send for AddressList {}

impl AddressList {
    /// Replaces the list by `addresses`, and returns them as a slice.
    #[inline]
    pub fn of(&mut self, addresses: impl Iterator<Item = *const u8>) -> &[*const u8] {
        self.0.clear();
        self.0.extend(addresses);
        &self.0
    }
}

/// Copies `window` of this rank's blocks for its peers to `payload`.
///
/// # Safety
/// `plan` is valid, and `payload` has room for `plan.outgoing_blocks() * window.len` bytes.
#[inline]
pub unsafe fn pack(plan: &Plan, window: Span, payload: *mut u8) {
    if !plan.sends() || plan.size == 1 || plan.pattern.to == Ranks::Only(plan.rank) {
        return;
    }
    for to in plan.peers().take(plan.outgoing_blocks()) {
        let piece = plan.outgoing(to).clip(window);
        let place = payload.wrapping_add(plan.outgoing_index(to) * window.len);
        // SAFETY: the piece lies in an outgoing span, and is no longer than the window.
        unsafe { copy_over_read_lines(plan.src_at(piece), place, piece.len) };
    }
}

/// Copies or folds `window` of this rank's incoming blocks into its `dst`.
///
/// # Safety
/// `plan` is valid, and for each peer that sends, `payload(peer)` holds what that peer packed for
/// this window, and doesn't change meanwhile.
#[inline]
pub unsafe fn deliver(
    plan: &Plan,
    window: Span,
    payload: impl Fn(usize) -> *const u8,
    sources: &mut AddressList,
    stores: Stores,
) {
    // Without the second test a bare agreement, which has no data, would loop over all ranks.
    if !plan.receives() || window.len == 0 {
        return;
    }
    let block_from = |from: usize| {
        if from == plan.rank {
            plan.src_at(plan.outgoing(from).clip(window))
        } else {
            payload(from).wrapping_add(plan.outgoing_index(plan.rank) * window.len)
        }
    };
    if let Some(reduction) = plan.pattern.fold {
        let piece = plan.incoming(0).clip(window);
        let sources = sources.of((0..plan.operands(plan.rank)).map(block_from));
        // SAFETY: the caller promises that every source holds the window, and only this rank's own can be the destination.
        unsafe { fold(reduction, plan.size, sources, plan.dst_at(piece), piece.len, stores) };
        return;
    }
    // This rank's own block goes first, while packing has left it in the cache.
    let senders = plan.senders();
    let from_this_rank_on = plan.rank.max(senders.start)..senders.end;
    let before_this_rank = senders.start..plan.rank.min(senders.end);
    for from in from_this_rank_on.chain(before_this_rank) {
        let piece = plan.incoming(from).clip(window);
        // SAFETY: the piece lies in an incoming span, and its sender packed as many bytes.
        unsafe { copy(block_from(from), plan.dst_at(piece), piece.len, stores) };
    }
}
