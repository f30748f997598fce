//! The pipeline of a call that doesn't wait: every copy goes in the caller's stream, and the exchanges run elsewhere.
//!
//! A download is enqueued one round ahead, so that it overlaps the exchange before it. Streams of our own would let the
//! two directions overlap too, but the driver could queue them behind the very stream that waits for them.

use allcomm_device::Device;
use allcomm_device::driver::{Direction, RawStream};
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use crate::copies;
use crate::ring::{DEPTH, Ring};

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

/// Enqueues `plan`, whose addresses are on the device and whose blocks don't vary, through a private `ring`.
///
/// # Safety
/// `plan` is valid until the work is over, and all ranks pass matching ones. The stream is live, and behind all earlier
/// uses of the ring.
pub unsafe fn enqueue(
    ring: &Ring,
    plan: &Plan,
    (device, stream): (&Device, RawStream),
    exchange: &mut impl LaterCollectives,
) -> Result<()> {
    assert!(plan.varying.is_none() && !ring.is_shared());
    let copy = |direction| {
        // SAFETY: the caller's promise. The stream's order keeps a slot's download, exchange and upload apart from the next.
        move |(src, dst, len)| unsafe { device.driver().copy(direction, src, dst, len, stream) }
    };
    let rounds =
        plan.windows(ring.width(plan)).enumerate().map(|(round, window)| (round % DEPTH, window));
    let mut previous = None;
    for round in rounds.map(Some).chain([None]) {
        let mut begun = None;
        if let Some((slot, window)) = round {
            copies::download(ring, plan, (slot, window), copy(Direction::Down))?;
            let src = ring.payload(plan.rank, slot);
            let dst = ring.result(slot);
            let on_host = Plan {
                pattern: plan.pattern,
                block: window.len,
                src,
                dst,
                ..Plan::empty(plan.rank, plan.size)
            };
            // SAFETY: the window was cut so that all blocks fit in either slot, the same on all ranks.
            begun = Some((unsafe { exchange.run_later(on_host) }?, (slot, window)));
        }
        if let Some((number, round)) = std::mem::replace(&mut previous, begun) {
            exchange.hold(number)?;
            copies::upload(ring, plan, round, copy(Direction::Up))?;
        }
    }
    Ok(())
}
