//! The pipeline of a call that doesn't wait: every copy goes in the caller's stream, and the exchanges run elsewhere.
//!
//! A download is enqueued one round ahead, so that it overlaps the exchange before it. Streams of our own would let the
//! two directions overlap too, but the driver could queue them behind the very stream that waits for them.

use allcomm_device::Device;
use allcomm_device::driver::{Direction, RawStream};
use allcomm_device::kernel::CopyPiece;
use allcomm_types::Result;
use allcomm_types::plan::{Plan, Span, Varying};

use crate::copies;
use crate::ring::{Ring, Round, lay_out_in_slot};

/// A round's collective on the host, which owns its spans.
#[derive(Debug)]
pub struct HostRound {
    /// It has no spans.
    plan: Plan<'static>,
    /// Both are empty unless the blocks vary.
    outgoing: Vec<Span>,
    incoming: Vec<Span>,
}

impl HostRound {
    /// The exchange of one `round` of a call's `plan`, between its two slots in the `ring`.
    fn new(ring: &Ring, plan: &Plan, round: Round) -> Self {
        let mut outgoing = Vec::new();
        let mut incoming = Vec::new();
        if let Some(whole) = plan.varying {
            lay_out_in_slot(whole.outgoing.iter().copied(), round.window, &mut outgoing);
            lay_out_in_slot(whole.incoming.iter().copied(), round.window, &mut incoming);
        }
        let plan = Plan {
            pattern: plan.pattern,
            block: round.window.len,
            src: ring.payload(plan.rank, round),
            dst: ring.result(round),
            ..Plan::empty(plan.rank, plan.size)
        };
        Self { plan, outgoing, incoming }
    }

    /// What the host route runs.
    pub fn plan(&self) -> Plan<'_> {
        let Self { plan, outgoing, incoming } = self;
        let is_varying = !(outgoing.is_empty() && incoming.is_empty());
        Plan { varying: is_varying.then_some(Varying { outgoing, incoming }), ..*plan }
    }
}

/// Host collectives that take their places in a stream.
pub trait LaterCollectives {
    /// Has `round` run once the stream has done its work so far, and returns a number for it.
    ///
    /// # Safety
    /// Its plan is valid from then until it is over, and all ranks pass matching ones.
    unsafe fn run_later(&mut self, round: HostRound) -> Result<u32>;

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

/// Enqueues `plan`, whose addresses are on the device and which folds no varying blocks, through a private `ring`.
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
    assert!((plan.varying.is_none() || plan.pattern.fold.is_none()) && !ring.is_shared());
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
        let on_host = HostRound::new(ring, plan, round);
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
