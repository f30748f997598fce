//! The pipeline of a call that doesn't wait: every copy goes in the caller's stream, and the exchanges run elsewhere.
//!
//! A download is enqueued one round ahead, so that it overlaps the exchange before it. Streams of our own would let the
//! two directions overlap too, but the driver could queue them behind the very stream that waits for them.

use allcomm_device::Device;
use allcomm_device::driver::{Direction, RawStream};
use allcomm_device::kernel::CopyPiece;
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use crate::copies;
use crate::ring::{Ring, Round};

/// Host collectives that take their places in a stream.
pub trait LaterCollectives {
    /// Has `plan` run once the stream has done its work so far, and returns a number for it.
    ///
    /// # Safety
    /// `plan` is valid from then until it is over, and all ranks pass matching ones.
    unsafe fn run_later(&mut self, plan: Plan<'static>) -> Result<u32>;

    /// Holds the stream's later work until that plan is over.
    fn hold(&mut self, number: u32) -> Result<()>;
}

/// A round whose download and exchange have been enqueued.
#[derive(Clone, Copy)]
struct BegunRound {
    round: Round,
    /// The number of its exchange.
    number: u32,
}

/// Enqueues `plan`, whose addresses are on the device and whose blocks don't vary, through a private `ring`.
///
/// # Safety
/// `plan` is valid until the work is over, and all ranks pass matching ones. The stream is live, and behind all earlier
/// uses of the ring.
pub unsafe fn enqueue<E: LaterCollectives>(
    ring: &Ring,
    plan: &Plan,
    device: &Device,
    stream: RawStream,
    exchange: &mut E,
) -> Result<()> {
    assert!(plan.varying.is_none() && !ring.is_shared());
    // SAFETY: the caller keeps the arrays and the stream. The stream's order keeps a slot's download, exchange and upload
    // apart from those of the slot's next round.
    let copy = |direction, piece: CopyPiece| unsafe {
        device.driver().copy(direction, piece.src, piece.dst, piece.bytes, stream)
    };
    let finish = |exchange: &mut E, begun: BegunRound| {
        exchange.hold(begun.number)?;
        copies::upload(ring, plan, begun.round, |piece| copy(Direction::Up, piece))
    };
    let mut previous = None;
    for round in ring.rounds(plan) {
        copies::download(ring, plan, round, |piece| copy(Direction::Down, piece))?;
        let on_host = Plan {
            pattern: plan.pattern,
            block: round.window.len,
            src: ring.payload(plan.rank, round),
            dst: ring.result(round),
            ..Plan::empty(plan.rank, plan.size)
        };
        // SAFETY: the window was cut so that all blocks fit in either slot, the same on all ranks.
        let number = unsafe { exchange.run_later(on_host) }?;
        if let Some(begun) = previous.replace(BegunRound { round, number }) {
            finish(exchange, begun)?;
        }
    }
    match previous {
        Some(last) => finish(exchange, last),
        None => Ok(()),
    }
}
