//! The pipeline.
//!
//! A call runs in rounds through a small [`Ring`] of pinned slots. In each round a rank *downloads*
//! a window of its blocks into a slot, the ranks *exchange* on the host, and each *uploads* what it
//! received. Downloads run `AHEAD` rounds early and uploads finish late, on streams of their own,
//! so both directions of the bus and the CPU all work at once.
//!
//! Where the ring is shared by all ranks, the exchange copies nothing: a receiver uploads straight
//! from the sender's slot, and a fold reads each slot once.

use allcomm_device::driver::Direction;
use allcomm_device::{CopyStream, Device};
use allcomm_reduce::{AddressList, Stores, fold, scan};
use allcomm_types::Result;
use allcomm_types::plan::{Plan, Span, Varying};

use crate::copies;
use crate::ring::{DEPTH, Ring};

/// How many rounds before its exchange a download starts. It reuses the slot of `DEPTH - AHEAD`
/// rounds ago, so every rank must have finished that round's uploads.
const AHEAD: usize = 2;

/// In rounds of up to this many bytes, a download starts only when the one before it ends, which is later than [`AHEAD`] allows. The GPU
/// runs all of one process's copies before the next one's, so two at once would hold up the other ranks' first.
const SHORT_ROUND: usize = 256 << 10;

/// The host collectives among the same ranks.
pub trait HostCollectives {
    /// Runs `plan` on host memory. No rank returns before all have entered.
    ///
    /// # Safety
    /// `plan` is valid, and all ranks pass matching ones.
    unsafe fn run(&mut self, plan: &Plan) -> Result<()>;
}

/// One rank's pipeline.
#[derive(Debug)]
pub struct Stager {
    down: CopyStream<DEPTH>,
    up: CopyStream<DEPTH>,
    ring: Ring,
    sources: AddressList,
    spans: [Vec<Span>; 2],
}

impl Stager {
    /// A pipeline through `ring`.
    pub fn new(device: &Device, ring: Ring) -> Result<Self> {
        let down = CopyStream::new(device.new_stream()?)?;
        let up = CopyStream::new(device.new_stream()?)?;
        Ok(Self { down, up, ring, sources: AddressList::default(), spans: Default::default() })
    }

    /// The bytes of pinned memory that this rank contributes.
    pub fn scratch_bytes(&self) -> usize {
        self.ring.own_bytes()
    }

    /// Runs `plan`, whose addresses are on the device. On return, with an error too, no copy is
    /// still under way.
    ///
    /// # Safety
    /// `plan` is valid, no other work on its buffers is pending, and all ranks pass matching plans.
    /// Since the last call, the ranks have met in a barrier: a peer may have been reading the ring.
    pub unsafe fn run(&mut self, plan: &Plan, exchange: &mut impl HostCollectives) -> Result<()> {
        // SAFETY: the caller has a valid plan and no peer still in the ring, and both streams drain
        // before the buffers are given back.
        let outcome = unsafe { self.pipeline(plan, exchange) };
        let downloads = if outcome.is_err() { self.down.drain() } else { Ok(()) };
        let uploads = self.up.drain();
        outcome.and(downloads).and(uploads)
    }

    unsafe fn pipeline(&mut self, plan: &Plan, exchange: &mut impl HostCollectives) -> Result<()> {
        let width = self.ring.width(plan);
        let windows = plan.windows(width).enumerate();
        let is_short = width * plan.outgoing_blocks() <= SHORT_ROUND;
        let mut coming = windows.clone();
        let mut download_next = |this: &Self, is_due: bool| {
            let Some((round, window)) = is_due.then(|| coming.next()).flatten() else {
                return Ok(());
            };
            // SAFETY: the loop asks for a download only once its slot is free.
            unsafe { this.download(plan, round % DEPTH, window) }
        };
        // SAFETY: a slot is refilled only after an exchange that every rank entered with the uploads
        // from that slot complete, and is read only after its download is.
        unsafe {
            (0..AHEAD).try_for_each(|round| download_next(self, round == 0 || !is_short))?;
            for (round, window) in windows {
                let slot = round % DEPTH;
                if round + AHEAD >= DEPTH {
                    self.up.wait(round + AHEAD)?;
                }
                self.down.wait(round).and_then(|()| download_next(self, is_short))?;
                match self.ring.is_shared() {
                    true => exchange.run(&Plan::empty(plan.rank, plan.size))?,
                    false => self.exchange_privately(plan, slot, window, exchange)?,
                }
                download_next(self, !is_short)?;
                if self.ring.is_shared() {
                    self.fold_in_ring(plan, slot, window, exchange)?;
                }
                self.upload(plan, slot, window)?;
            }
        }
        Ok(())
    }

    unsafe fn download(&self, plan: &Plan, slot: usize, window: Span) -> Result<()> {
        // SAFETY: each piece lies in `src`, and the window was cut to fit the slot.
        let add = |(src, dst, len)| unsafe { self.down.add(Direction::Down, src, dst, len) };
        copies::download(&self.ring, plan, (slot, window), add).and_then(|()| self.down.end(slot))
    }

    unsafe fn upload(&self, plan: &Plan, slot: usize, window: Span) -> Result<()> {
        // SAFETY: each piece lies in `dst`, and the exchange left as many bytes at its arrival.
        let add = |(src, dst, len)| unsafe { self.up.add(Direction::Up, src, dst, len) };
        copies::upload(&self.ring, plan, (slot, window), add).and_then(|()| self.up.end(slot))
    }

    /// Runs the round as a host collective from this rank's payload to its result slot.
    unsafe fn exchange_privately(
        &mut self,
        plan: &Plan,
        slot: usize,
        window: Span,
        exchange: &mut impl HostCollectives,
    ) -> Result<()> {
        let [outgoing, incoming] = &mut self.spans;
        let varying = plan.varying.map(|whole| {
            for (spans, whole) in
                [(&mut *outgoing, whole.outgoing), (&mut *incoming, whole.incoming)]
            {
                let place = |(index, span): (usize, &Span)| Span {
                    at: index * window.len,
                    len: span.clip(window).len,
                };
                spans.clear();
                spans.extend(whole.iter().enumerate().map(place));
            }
            Varying { outgoing, incoming }
        });
        let src = self.ring.payload(plan.rank, slot);
        let dst = self.ring.result(slot);
        // SAFETY: the window was cut so that all blocks fit in either slot, the same on all ranks.
        unsafe { exchange.run(&Plan { block: window.len, varying, src, dst, ..*plan }) }
    }

    /// Folds this rank's piece of all the payloads, if the plan folds.
    unsafe fn fold_in_ring(
        &mut self,
        plan: &Plan,
        slot: usize,
        window: Span,
        exchange: &mut impl HostCollectives,
    ) -> Result<()> {
        let Some(reduction) = plan.pattern.fold else { return Ok(()) };
        let (piece, result) = self.ring.folded_by(plan, slot, window);
        let payload = |from| self.ring.payload(from, slot).wrapping_add(piece.at).cast_const();
        let sources = self.sources.of((0..plan.size).map(payload));
        // SAFETY: every rank's download is complete, and the ranks' pieces are disjoint.
        unsafe {
            match plan.pattern.scan {
                // Each rank's result replaces its payload.
                Some(_) => scan(plan, reduction, sources, |to| payload(to).cast_mut(), piece.len),
                // Only GPUs read the result, so it bypasses the cache, which makes a call a quarter faster.
                None => fold(reduction, plan.size, sources, result, piece.len, Stores::Streaming),
            }
        }
        if plan.pattern.personal {
            return Ok(());
        }
        // SAFETY: an empty plan is valid.
        unsafe { exchange.run(&Plan::empty(plan.rank, plan.size)) }
    }
}
