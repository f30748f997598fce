//! The calls in two levels that give every rank the same bytes without folding: broadcast and all-gather.

use allcomm_reduce::{Stores, copy};
use allcomm_types::Result;
use allcomm_types::plan::{Pattern, Plan, Span};
use allcomm_types::units::whole_lines;

use super::area::Context;
use crate::backend::host::trees;

/// Runs a broadcast from `root`.
///
/// # Safety
/// `plan` is a valid broadcast from that root, and all ranks pass matching ones.
pub(super) unsafe fn broadcast(context: &mut Context, plan: &Plan, root: usize) -> Result<()> {
    let roots_node = context.area.topology.node_of(root);
    let is_on_roots_node = context.area.topology.node() == roots_node;
    let is_root = plan.rank == root;
    for window in plan.windows(context.area.round_size) {
        let area = context.area.start_round();
        if is_root {
            // SAFETY: the window lies in the `src` of the root's valid plan, and a round fits in the area.
            unsafe { copy(plan.src_at(window), area, window.len, Stores::Cached) };
        }
        // One step is enough for each node: the root's waits for the root, and any other for its stripes.
        if is_on_roots_node {
            context.step()?;
        }
        let stripes = context.area.stripes_for(window.len);
        if let Some(stripe) = stripes.own_share(Span { at: 0, len: window.len }) {
            let among_nodes =
                context.area.plan_among_nodes(Pattern::broadcast(roots_node), area, stripe);
            // SAFETY: the stripe lies in the area, and matching plans cut it alike on all nodes.
            unsafe { context.run_among_nodes(&among_nodes) }?;
        }
        if !is_on_roots_node {
            context.step()?;
        }
        let src = if is_root { plan.src_at(window) } else { area };
        // SAFETY: the window has come, and lies in the valid plan's `dst`.
        unsafe { copy(src, plan.dst_at(window), window.len, Stores::Cached) };
    }
    Ok(())
}

/// The list that an all-gather keeps between calls.
///
/// In a round the area has a region for each stripe. A region holds that stripe of each rank's block, with no gaps and in
/// the order of the ranks' positions, so each node's bytes are one run.
#[derive(Debug, Default)]
pub(super) struct AllGather {
    /// Where each of those pieces starts, by stripe and then by position. The last entry is the end of them all.
    offsets: Vec<usize>,
}

impl AllGather {
    /// Runs an all-gather, whose blocks may vary in length.
    ///
    /// # Safety
    /// `plan` is a valid all-gather, all ranks pass matching ones, and a cache line for each rank fits in half of the area.
    pub unsafe fn run(&mut self, context: &mut Context, plan: &Plan) -> Result<()> {
        let mut done = 0;
        while done < plan.block {
            // Blocks that have ended leave their room to the others.
            let blocks =
                (0..plan.size).filter(|&rank| plan.incoming(rank).len > done).count().max(1);
            let width = whole_lines(context.area.round_size / blocks);
            let window = Span { at: done, len: width.min(plan.block - done) };
            // SAFETY: the caller's plan is valid and matches the others', and the blocks' windows fit in a round.
            unsafe { self.run_round(context, plan, window, blocks) }?;
            done += window.len;
        }
        Ok(())
    }

    /// Gathers `window` of each block, of which so many `blocks` reach into it.
    ///
    /// # Safety
    /// `plan` is a valid all-gather, all ranks pass matching ones and this window, and those windows fit in half of the area.
    unsafe fn run_round(
        &mut self,
        context: &mut Context,
        plan: &Plan,
        window: Span,
        blocks: usize,
    ) -> Result<()> {
        let topology = context.area.topology.clone();
        let area = context.area.start_round();
        let stripes = context.area.stripes_for(window.len * blocks);
        let piece_of = |block: Span, stripe| block.clip(window.share(stripe, stripes.count));
        let own_piece = |stripe| piece_of(plan.outgoing(plan.rank), stripe);
        let index_of = |stripe: usize, position: usize| stripe * plan.size + position;

        let offsets = &mut self.offsets;
        offsets.clear();
        offsets.resize(stripes.count * plan.size + 1, 0);
        for stripe in 0..stripes.count {
            for rank in 0..plan.size {
                let len = piece_of(plan.incoming(rank), stripe).len;
                offsets[index_of(stripe, topology.position(rank)) + 1] = len;
            }
        }
        for index in 1..offsets.len() {
            offsets[index] += offsets[index - 1];
        }
        let place_of =
            |stripe, rank| area.wrapping_add(offsets[index_of(stripe, topology.position(rank))]);

        for stripe in 0..stripes.count {
            let piece = own_piece(stripe);
            let place = place_of(stripe, plan.rank);
            // SAFETY: the piece lies in the valid plan's `src`, and the caller promises that all pieces fit in the area.
            unsafe { copy(plan.src_at(piece), place, piece.len, Stores::Cached) };
        }
        context.step()?;
        if let Some(stripe) = stripes.own {
            let start = |node| offsets[index_of(stripe, topology.start(node))];
            let wire = &mut context.transfers();
            // SAFETY: the stripe's region lies in the area, and matching plans give all nodes the same offsets.
            unsafe { trees::all_gather(wire, topology.node(), topology.nodes(), area, start) }?;
        }
        context.step()?;
        for stripe in 0..stripes.count {
            for rank in 0..plan.size {
                let piece = piece_of(plan.incoming(rank), stripe);
                let is_own = rank == plan.rank;
                let src =
                    if is_own { plan.src_at(own_piece(stripe)) } else { place_of(stripe, rank) };
                // SAFETY: every piece has come, and lies in the valid plan's `dst`.
                unsafe { copy(src, plan.dst_at(piece), piece.len, Stores::Cached) };
            }
        }
        Ok(())
    }
}
