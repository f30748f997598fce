//! Enqueues a round's copies between the arrays and the ring, joining those that are adjacent at both ends.

use allcomm_types::Result;
use allcomm_types::plan::{Plan, Span};

use crate::ring::Ring;

/// A source, a destination and a length.
type Copy = (*const u8, *mut u8, usize);

/// A driver call costs microseconds, and a short call's blocks usually lie side by side.
fn joined(copies: impl Iterator<Item = Copy>, enqueue: impl Fn(Copy) -> Result<()>) -> Result<()> {
    let mut copies = copies.filter(|copy| copy.2 > 0).peekable();
    while let Some((src, dst, mut len)) = copies.next() {
        while let Some(next) = copies
            .next_if(|next| next.0 == src.wrapping_add(len) && next.1 == dst.wrapping_add(len))
        {
            len += next.2;
        }
        enqueue((src, dst, len))?;
    }
    Ok(())
}

/// Has `enqueue` copy a `window` of this rank's blocks to its payload in `slot`.
pub(crate) fn download(
    ring: &Ring,
    plan: &Plan,
    (slot, window): (usize, Span),
    enqueue: impl Fn(Copy) -> Result<()>,
) -> Result<()> {
    let copy = |to| {
        let piece = plan.outgoing(to).clip(window);
        (plan.src_at(piece), ring.payload(plan.rank, slot).wrapping_add(to * window.len), piece.len)
    };
    joined((0..plan.outgoing_blocks()).filter(|_| plan.sends()).map(copy), enqueue)
}

/// Has `enqueue` copy what the exchange has left in `slot` to a `window` of the destination.
pub(crate) fn upload(
    ring: &Ring,
    plan: &Plan,
    (slot, window): (usize, Span),
    enqueue: impl Fn(Copy) -> Result<()>,
) -> Result<()> {
    let is_there = |from| plan.pattern.fold.is_none() && from == plan.rank && plan.in_place();
    let senders = plan.senders().take(plan.incoming_blocks());
    let copy = |from| {
        let piece = plan.incoming(from).clip(window);
        (ring.arrival(plan, from, slot, window), plan.dst_at(piece), piece.len)
    };
    joined(senders.filter(|&from| plan.receives() && !is_there(from)).map(copy), enqueue)
}
