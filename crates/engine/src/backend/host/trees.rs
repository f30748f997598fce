//! The collectives over the network that take about `log2 P` rounds: all-gather, all-reduce and broadcast.

use std::ops::Range;

use allcomm_reduce::{Stores, fold};
use allcomm_types::plan::{Plan, Span};
use allcomm_types::{Reduction, Result};

use super::butterfly;
use super::transfers::Transfers;
use crate::backend::pairwise::{ReceiveBuffer, SendBuffer, Wire};
use crate::model::stages::WORTH_A_TRANSFER;

/// Runs an all-gather in place, by recursive doubling. A member's bytes run from its `start` in `buffer` to the next one's.
///
/// # Safety
/// Those bytes can be read and written, and all members pass the same lengths.
pub(super) unsafe fn all_gather(
    wire: &mut Transfers,
    me: usize,
    members: usize,
    buffer: *mut u8,
    start: impl Fn(usize) -> usize,
) -> Result<()> {
    let bytes_of = |members: Range<usize>| {
        let at = start(members.start);
        Span { at, len: start(members.end) - at }
    };
    for swap in butterfly::swaps(me, members) {
        let sent = SendBuffer::within(buffer, bytes_of(swap.sent));
        let received = ReceiveBuffer::within(buffer, bytes_of(swap.received));
        // SAFETY: the caller vouches for the bytes and their lengths. What a client gets back has its own bytes as they were.
        unsafe { wire.swap(swap.peer, sent, received) }?;
    }
    Ok(())
}

/// How two partners divide the bytes that they both hold in one round.
#[derive(Clone, Copy)]
struct Halves {
    /// The bytes that this rank goes on with.
    kept: Span,
    /// The bytes that its partner goes on with.
    given: Span,
}

impl Halves {
    /// Cuts `span` in two. The partner with the lower number keeps the first half.
    fn of(span: Span, rank: usize, round: u32) -> Self {
        let own_half = rank >> round & 1;
        Self { kept: span.share(own_half, 2), given: span.share(1 - own_half, 2) }
    }
}

/// Runs an all-reduce of `window` among pairs of ranks.
///
/// While the data is long, partners keep half of it each (recursive halving), and at the end they hand those halves back.
/// Once it is short they swap all of it (recursive doubling). Only the first power of two of the ranks take part in those
/// rounds. Each *extra* rank hands its data to the *base* rank that is that power below it, and gets the result back. This is
/// not the pairing of a [`butterfly`], so the operands are not in rank order.
///
/// # Safety
/// `plan` is a valid all-reduce with `reduction`, and matches those of the other members. `scratch` has room for the window.
pub(super) unsafe fn all_reduce(
    wire: &mut Transfers,
    plan: &Plan,
    reduction: Reduction,
    window: Span,
    scratch: *mut u8,
) -> Result<()> {
    let me = plan.rank;
    let rounds = plan.size.ilog2();
    let base_ranks = 1 << rounds;
    let in_scratch = |span: Span| ReceiveBuffer { address: scratch, len: span.len };
    let fold_pair = |reduction: Reduction, operands: [*const u8; 2], span: Span| {
        // SAFETY: the operands below are `span` of a buffer of the caller's valid plan, and as many bytes in `scratch`.
        unsafe {
            fold(reduction, plan.size, &operands, plan.dst_at(span), span.len, Stores::Cached);
        };
    };
    let mut swap = |peer, sent, received| {
        // SAFETY: the buffers below lie in the window of the caller's valid plan, or in `scratch`, and partners cut alike.
        unsafe { wire.swap(peer, sent, received) }
    };
    if me >= base_ranks {
        let base = me - base_ranks;
        swap(base, SendBuffer::within(plan.src, window), ReceiveBuffer::EMPTY)?;
        return swap(base, SendBuffer::EMPTY, ReceiveBuffer::within(plan.dst, window));
    }

    // This is the buffer that has this rank's partial result.
    let mut total = plan.src;
    let extra = me + base_ranks;
    if extra < plan.size {
        swap(extra, SendBuffer::EMPTY, in_scratch(window))?;
        fold_pair(reduction.partial(), [plan.src_at(window), scratch], window);
        total = plan.dst;
    }
    let halvings = (window.len / WORTH_A_TRANSFER).max(1).ilog2().min(rounds);
    let span_after =
        |halvings: u32| (0..halvings).fold(window, |span, round| Halves::of(span, me, round).kept);
    for round in 0..rounds {
        let peer = me ^ (1 << round);
        let span = span_after(round.min(halvings));
        let Halves { kept, given } = if round < halvings {
            Halves::of(span, me, round)
        } else {
            Halves { kept: span, given: span }
        };
        swap(peer, SendBuffer::within(total, given), in_scratch(kept))?;
        let ours = total.wrapping_add(kept.at);
        let operands = if peer < me { [scratch, ours] } else { [ours, scratch] };
        let is_last = round + 1 == rounds;
        fold_pair(if is_last { reduction } else { reduction.partial() }, operands, kept);
        total = plan.dst;
    }
    for round in (0..halvings).rev() {
        let peer = me ^ (1 << round);
        let Halves { kept, given } = Halves::of(span_after(round), me, round);
        swap(peer, SendBuffer::within(plan.dst, kept), ReceiveBuffer::within(plan.dst, given))?;
    }
    if extra < plan.size {
        swap(extra, SendBuffer::within(plan.dst, window), ReceiveBuffer::EMPTY)?;
    }
    Ok(())
}

/// Runs a broadcast of `window` down a binary tree. Later windows follow while this one is on its way.
///
/// # Safety
/// `plan` is a valid broadcast from `root`, and matches those of the other members.
pub(super) unsafe fn broadcast(
    wire: &mut Transfers,
    plan: &Plan,
    root: usize,
    window: Span,
) -> Result<()> {
    // The root has place 0 in the tree, and the children of place `p` are at `2p + 1` and `2p + 2`.
    let place = (plan.rank + plan.size - root) % plan.size;
    let rank_at = |place: usize| (place + root) % plan.size;
    if place == 0 {
        // SAFETY: on the root of the caller's valid plan, the window lies in both buffers.
        unsafe { wire.copy(plan.src_at(window), plan.dst_at(window), window.len) }?;
    } else {
        let parent = rank_at((place - 1) / 2);
        // SAFETY: the window lies in the valid plan's `dst`, and the parent's matching plan sends as much.
        unsafe { wire.swap(parent, SendBuffer::EMPTY, ReceiveBuffer::within(plan.dst, window)) }?;
    }
    for child in [2 * place + 1, 2 * place + 2] {
        if child < plan.size {
            // SAFETY: the window lies in the valid plan's `dst`, which outlives the flush below.
            unsafe { wire.send(rank_at(child), plan.dst_at(window), window.len) }?;
        }
    }
    wire.flush()
}
