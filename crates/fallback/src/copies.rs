//! A round's copies between the arrays and the ring. Those that are adjacent at both ends are joined.

use allcomm_device::kernel::CopyPiece;
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use crate::ring::{Ring, Round};

/// Has `enqueue` make the copies. A driver call costs microseconds, and a short call's blocks usually lie side by side.
fn enqueue_joined(
    copies: impl Iterator<Item = CopyPiece>,
    enqueue: impl Fn(CopyPiece) -> Result<()>,
) -> Result<()> {
    let mut copies = copies.filter(|copy| copy.bytes > 0).peekable();
    while let Some(mut joined) = copies.next() {
        while let Some(next) = copies.next_if(|next| {
            next.src == joined.src.wrapping_add(joined.bytes)
                && next.dst == joined.dst.wrapping_add(joined.bytes)
        }) {
            joined.bytes += next.bytes;
        }
        enqueue(joined)?;
    }
    Ok(())
}

/// Has `enqueue` copy the round's window of this rank's blocks to its payload.
pub(crate) fn download(
    ring: &Ring,
    plan: &Plan,
    round: Round,
    enqueue: impl Fn(CopyPiece) -> Result<()>,
) -> Result<()> {
    if !plan.sends() {
        return Ok(());
    }
    let payload = ring.payload(plan.rank, round);
    let copies = (0..plan.outgoing_blocks()).map(|to| {
        let piece = plan.outgoing(to).clip(round.window);
        let dst = payload.wrapping_add(to * round.window.len);
        CopyPiece { src: plan.src_at(piece), dst, bytes: piece.len }
    });
    enqueue_joined(copies, enqueue)
}

/// Has `enqueue` copy what the exchange has left in the ring to the round's window of the destination.
pub(crate) fn upload(
    ring: &Ring,
    plan: &Plan,
    round: Round,
    enqueue: impl Fn(CopyPiece) -> Result<()>,
) -> Result<()> {
    if !plan.receives() {
        return Ok(());
    }
    let is_in_place = |from| plan.pattern.fold.is_none() && from == plan.rank && plan.in_place();
    let senders = plan.senders().take(plan.incoming_blocks()).filter(|&from| !is_in_place(from));
    let copies = senders.map(|from| {
        let piece = plan.incoming(from).clip(round.window);
        CopyPiece {
            src: ring.arrival(plan, from, round),
            dst: plan.dst_at(piece),
            bytes: piece.len,
        }
    });
    enqueue_joined(copies, enqueue)
}
