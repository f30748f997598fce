//! The pipeline of a call that waits.
//!
//! A call runs in rounds through a small [`Ring`] of pinned slots. In each round a rank *downloads*
//! a window of its blocks into a slot, the ranks *exchange* on the host, and each *uploads* what it
//! received. Downloads run `AHEAD` rounds early and uploads finish late, on streams of their own,
//! so both directions of the bus and the CPU all work at once.
//!
//! Where the ring is shared by all ranks, the exchange copies nothing: a receiver uploads straight
//! from the sender's slot, and a fold reads each slot once.

use std::iter::repeat_n;

use allcomm_device::driver::Direction;
use allcomm_device::kernel::CopyPiece;
use allcomm_device::{CopyStream, Device};
use allcomm_reduce::{AddressList, Stores, fold, scan};
use allcomm_types::plan::{Pattern, Plan, Span, Varying};
use allcomm_types::{Reduction, Result};

use crate::copies;
use crate::ring::{DEPTH, Ring, Round, lay_out_in_slot};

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
    /// The operands of a fold in a shared ring.
    sources: AddressList,
    /// Where a round's blocks lie in its slots, if they vary.
    outgoing: Vec<Span>,
    incoming: Vec<Span>,
}

impl Stager {
    /// A pipeline through `ring`.
    pub fn new(device: &Device, ring: Ring) -> Result<Self> {
        let down = CopyStream::new(device.new_stream()?)?;
        let up = CopyStream::new(device.new_stream()?)?;
        Ok(Self {
            down,
            up,
            ring,
            sources: AddressList::default(),
            outgoing: Vec::new(),
            incoming: Vec::new(),
        })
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

    /// Runs every round, and may leave copies under way.
    ///
    /// # Safety
    /// `plan` is valid until both streams have drained, no other work on its buffers is pending, and all ranks pass matching
    /// plans. No peer is still reading the ring.
    unsafe fn pipeline(&mut self, plan: &Plan, exchange: &mut impl HostCollectives) -> Result<()> {
        let is_short = self.ring.width(plan) * plan.outgoing_blocks() <= SHORT_ROUND;
        let rounds = self.ring.rounds(plan);
        let mut to_download = rounds.clone();
        let mut download_next = |this: &Self| match to_download.next() {
            // SAFETY: the caller keeps the source. A download is at most `AHEAD` rounds early, and that early only after an
            // exchange which every rank entered with its uploads from that slot complete.
            Some(round) => unsafe { this.download(plan, round) },
            None => Ok(()),
        };
        for _ in 0..if is_short { 1 } else { AHEAD } {
            download_next(self)?;
        }
        for round in rounds {
            // This waits for the upload that last used the slot of the download which is `AHEAD` of this round.
            if round.number + AHEAD >= DEPTH {
                self.up.wait(round.number + AHEAD)?;
            }
            self.down.wait(round.number)?;
            if is_short {
                download_next(self)?;
            }
            if self.ring.is_shared() {
                barrier(plan, exchange)?;
            } else {
                // SAFETY: the round's download is complete, its result slot is free, and the caller has matching plans.
                unsafe { self.exchange_privately(plan, round, exchange) }?;
            }
            if !is_short {
                download_next(self)?;
            }
            if self.ring.is_shared() {
                // SAFETY: every rank came to the barrier with the round's download complete, and has a matching plan.
                unsafe { self.fold_in_ring(plan, round, exchange) }?;
            }
            // SAFETY: the caller keeps the destination, and the round's exchange is over.
            unsafe { self.upload(plan, round) }?;
        }
        Ok(())
    }

    /// # Safety
    /// The plan's source stays valid until the copies are over, and no rank is using the round's payload slot.
    unsafe fn download(&self, plan: &Plan, round: Round) -> Result<()> {
        // SAFETY: each piece lies in the source, which the caller keeps, and the window was cut to fit the free slot.
        let add = |copy: CopyPiece| unsafe {
            self.down.add(Direction::Down, copy.src, copy.dst, copy.bytes)
        };
        copies::download(&self.ring, plan, round, add)?;
        self.down.end(round.number)
    }

    /// # Safety
    /// The plan's destination stays valid until the copies are over, and the round's exchange is over.
    unsafe fn upload(&self, plan: &Plan, round: Round) -> Result<()> {
        // SAFETY: each piece lies in the destination, which the caller keeps, and the exchange has left as many bytes.
        let add =
            |copy: CopyPiece| unsafe { self.up.add(Direction::Up, copy.src, copy.dst, copy.bytes) };
        copies::upload(&self.ring, plan, round, add)?;
        self.up.end(round.number)
    }

    /// Runs the round as a host collective from this rank's payload to its result slot.
    ///
    /// # Safety
    /// No copy is using those two slots, and all ranks pass matching plans.
    unsafe fn exchange_privately(
        &mut self,
        plan: &Plan,
        round: Round,
        exchange: &mut impl HostCollectives,
    ) -> Result<()> {
        if plan.varying.is_some()
            && let Some(reduction) = plan.pattern.fold
        {
            // SAFETY: the caller leaves the slots to this, and has matching plans.
            return unsafe { self.fold_varying_privately(plan, round, reduction, exchange) };
        }
        let mut varying = None;
        if let Some(whole) = plan.varying {
            lay_out_in_slot(whole.outgoing.iter().copied(), round.window, &mut self.outgoing);
            lay_out_in_slot(whole.incoming.iter().copied(), round.window, &mut self.incoming);
            varying = Some(Varying { outgoing: &self.outgoing, incoming: &self.incoming });
        }
        let src = self.ring.payload(plan.rank, round);
        let dst = self.ring.result(round);
        // SAFETY: the caller leaves the slots to this, and the window was cut so that all blocks fit in either, the same on
        // all ranks.
        unsafe { exchange.run(&Plan { block: round.window.len, varying, src, dst, ..*plan }) }
    }

    /// Runs a round of a reduce-scatter whose blocks vary, which not every host route can fold. So the ranks swap their
    /// blocks, and each folds its own in its result slot.
    ///
    /// # Safety
    /// No copy is using this rank's payload or its result slot, and all ranks pass matching plans.
    unsafe fn fold_varying_privately(
        &mut self,
        plan: &Plan,
        round: Round,
        reduction: Reduction,
        exchange: &mut impl HostCollectives,
    ) -> Result<()> {
        let window = round.window;
        lay_out_in_slot((0..plan.size).map(|to| plan.outgoing(to)), window, &mut self.outgoing);
        lay_out_in_slot(repeat_n(plan.outgoing(plan.rank), plan.size), window, &mut self.incoming);
        let result = self.ring.result(round);
        let swap = Plan {
            pattern: Pattern::ALL_TO_ALL,
            block: window.len,
            varying: Some(Varying { outgoing: &self.outgoing, incoming: &self.incoming }),
            src: self.ring.payload(plan.rank, round),
            dst: result,
            ..*plan
        };
        // SAFETY: the caller leaves the slots to this, and the window was cut so that a block for each rank fits in a slot.
        unsafe { exchange.run(&swap) }?;
        let operands = self.incoming.iter().map(|block| result.wrapping_add(block.at).cast_const());
        let sources = self.sources.of(operands);
        // SAFETY: the swap has filled the operands, which are equally long. The first is the result, and the rest lie apart.
        unsafe {
            fold(reduction, plan.size, sources, result, self.incoming[0].len, Stores::Cached);
        };
        Ok(())
    }

    /// Folds this rank's piece of all the payloads in a shared ring, if the plan folds.
    ///
    /// # Safety
    /// Every rank's download of the round is complete, and all ranks pass matching plans.
    unsafe fn fold_in_ring(
        &mut self,
        plan: &Plan,
        round: Round,
        exchange: &mut impl HostCollectives,
    ) -> Result<()> {
        let Some(reduction) = plan.pattern.fold else { return Ok(()) };
        let len = round.window.len;
        let piece = if plan.pattern.personal {
            Span { at: plan.rank * len, len: plan.outgoing(plan.rank).clip(round.window).len }
        } else {
            Span { at: 0, len }.share(plan.rank, plan.size)
        };
        let payload = |from| self.ring.payload(from, round).wrapping_add(piece.at);
        let sources = self.sources.of((0..plan.size).map(|from| payload(from).cast_const()));
        if plan.pattern.scan.is_some() {
            // Each rank's result replaces its payload.
            // SAFETY: the caller has every payload complete, and the ranks' pieces are disjoint.
            unsafe { scan(plan, reduction, sources, payload, piece.len) };
        } else {
            let result = self.ring.result(round).wrapping_add(piece.at);
            // Only GPUs read the result, so it bypasses the cache, which makes a call a quarter faster.
            // SAFETY: the caller has every payload complete, and the ranks' pieces are disjoint.
            unsafe { fold(reduction, plan.size, sources, result, piece.len, Stores::Streaming) };
        }
        // A rank that has folded its own block needs no other rank's piece.
        if plan.pattern.personal { Ok(()) } else { barrier(plan, exchange) }
    }
}

fn barrier(plan: &Plan, exchange: &mut impl HostCollectives) -> Result<()> {
    // SAFETY: an empty plan is valid, and the same on all ranks.
    unsafe { exchange.run(&Plan::empty(plan.rank, plan.size)) }
}
