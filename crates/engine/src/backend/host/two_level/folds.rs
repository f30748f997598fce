//! The calls in two levels that fold.
//!
//! If the order of the operands is free, each node folds its own ranks' data first, and the nodes fold those results. If it
//! has to be rank order, the nodes [transpose](crate::backend::host::transposed) their ranks' data instead.

use std::array::from_fn;

use allcomm_reduce::{Stores, copy, fold, narrow, widen};
use allcomm_shm::Header;
use allcomm_types::plan::{Pattern, Plan, Span, Varying};
use allcomm_types::units::{CACHE_LINE, whole_lines};
use allcomm_types::{ElementType, Op, Reduction, Result};

use super::area::{Context, NodeArea};
use crate::backend::host::transposed::{Rows, Transposed};
use crate::model::stages::{FEW, HALF_AREA, NodeCounts};

/// A 16-bit float takes this many times its bytes as an `f32`.
const WIDENING: usize = 2;

/// A reduce-scatter among nodes takes a step for each node. It saves enough bytes for that from this fraction of a stripe.
const SCATTERS_FROM_FRACTION: usize = 4;

/// Cuts the whole source of `plan`, with all its blocks, into windows of at most `width` bytes.
fn source_windows(plan: &Plan, width: usize) -> impl Iterator<Item = Span> + use<> {
    Plan { block: plan.outgoing_blocks() * plan.block, ..*plan }.windows(width)
}

/// The bytes that this rank's result has in common with a window of the folded source.
#[derive(Default)]
struct Overlap {
    in_dst: Span,
    offset_in_window: usize,
}

impl Overlap {
    fn of(plan: &Plan, window: Span) -> Self {
        let own = plan.outgoing(plan.rank);
        let start = own.at.max(window.at);
        let end = (own.at + own.len).min(window.at + window.len);
        if end <= start || !plan.receives() {
            return Self::default();
        }
        let in_dst = Span { at: start - own.at, len: end - start };
        Self { in_dst, offset_in_window: start - window.at }
    }
}

/// A reduction that is made in stages. 16-bit floats are widened to `f32` before the first, so that they round only once.
#[derive(Clone, Copy)]
struct StagedReduction {
    /// The type of the caller's elements.
    element: ElementType,
    /// The reduction on the elements as they are in the area.
    in_area: Reduction,
    /// The bytes in the area for each of the caller's: 1, or [`WIDENING`].
    growth: usize,
}

impl StagedReduction {
    fn of(reduction: Reduction) -> Result<Self> {
        let element = reduction.element();
        if reduction.rounds_once() && !reduction.is_order_free() {
            let in_area = Reduction::new(ElementType::F32, reduction.op())?;
            Ok(Self { element, in_area, growth: WIDENING })
        } else {
            Ok(Self { element, in_area: reduction, growth: 1 })
        }
    }

    fn widens(self) -> bool {
        self.growth == WIDENING
    }

    /// Folds the nodes' results by `among_nodes`, and divides an average by the number of all `ranks`.
    ///
    /// # Safety
    /// `among_nodes` is a valid plan in the area, and matches those of the other nodes.
    unsafe fn finish(self, context: &mut Context, among_nodes: &Plan, ranks: usize) -> Result<()> {
        // SAFETY: the caller's plan is valid and matches the others'.
        unsafe { context.run_among_nodes(among_nodes) }?;
        if self.in_area.op() == Op::Avg {
            let sum = among_nodes.dst;
            // SAFETY: the valid plan has just written a block there.
            unsafe { fold(self.in_area, ranks, &[sum], sum, among_nodes.block, Stores::Cached) };
        }
        Ok(())
    }

    /// Writes a `piece` of the plan's `dst` from its `result` in the area.
    ///
    /// # Safety
    /// The piece lies in the `dst` of a valid plan, and `result` has as many elements.
    unsafe fn deliver(self, result: *const u8, plan: &Plan, piece: Span) {
        if piece.len == 0 {
            return;
        }
        // SAFETY: the caller vouches for both ends, which are aligned for their elements and are separate buffers.
        unsafe {
            if self.widens() {
                narrow(self.element, result, plan.dst_at(piece), piece.len);
            } else {
                copy(result, plan.dst_at(piece), piece.len, Stores::Cached);
            }
        }
    }
}

/// The memory that folds keep between calls.
#[derive(Debug)]
pub(super) struct Folds {
    /// Whether the nodes can run a reduce-scatter: they are few, have equal runs of the ranks, and a round has room for a
    /// widened cache line for each rank.
    can_scatter: bool,
    /// This rank's 16-bit floats, widened.
    widened: Vec<f32>,
    /// Where this rank's operand for each rank of its node lies.
    operands: Vec<Span>,
    transposed: Transposed,
}

impl Folds {
    pub fn new(area: &NodeArea) -> Self {
        let NodeCounts { nodes, fullest } = area.counts;
        let can_scatter = nodes <= FEW
            && area.topology.fewest_on_a_node() == fullest
            && area.topology.is_in_order()
            && WIDENING * CACHE_LINE * nodes * fullest <= HALF_AREA;
        let transposed = Transposed::default();
        Self { can_scatter, widened: Vec::new(), operands: Vec::new(), transposed }
    }

    /// Runs a fold that may be made node by node.
    ///
    /// # Safety
    /// `plan` is valid, folds with `reduction` and is no scan, and all ranks pass matching ones.
    pub unsafe fn in_any_order(
        &mut self,
        context: &mut Context,
        plan: &Plan,
        reduction: Reduction,
    ) -> Result<()> {
        let reduction = StagedReduction::of(reduction)?;
        let is_long = SCATTERS_FROM_FRACTION * plan.bytes() >= context.area.min_stripe;
        if self.can_scatter && plan.pattern.personal && is_long {
            // SAFETY: the caller's plan is valid and matches the others', and it is a reduce-scatter that the nodes can run.
            unsafe { self.reduce_scatter(context, plan, reduction) }
        } else {
            // SAFETY: the caller's plan is valid and matches the others'.
            unsafe { self.all_reduce(context, plan, reduction) }
        }
    }

    /// Runs an all-reduce of the whole source, from which each rank takes what it needs.
    ///
    /// # Safety
    /// `plan` is valid, folds with `reduction` and is no scan, and all ranks pass matching ones.
    unsafe fn all_reduce(
        &mut self,
        context: &mut Context,
        plan: &Plan,
        reduction: StagedReduction,
    ) -> Result<()> {
        let growth = reduction.growth;
        let local_ranks = context.area.topology.node_ranks().len();
        for window in source_windows(plan, context.area.round_size / growth) {
            let area = context.area.start_round();
            // Equal shares can be read in place from a shared array, so the few bytes that are left over go separately.
            let even = window.len - window.len % (CACHE_LINE * local_ranks);
            for run in [Span { at: 0, len: even }, Span { at: even, len: window.len - even }] {
                if run.len > 0 {
                    let share_of = |local_rank| window.clip(run).share(local_rank, local_ranks);
                    let dst = area.wrapping_add(growth * run.at);
                    // SAFETY: the window lies in the valid plan's `src` and fits in the area, and all ranks cut alike.
                    unsafe { self.fold_in_node(context, reduction, plan.src, share_of, dst) }?;
                }
            }
            context.step()?;
            let whole = Span { at: 0, len: growth * window.len };
            if let Some(stripe) = context.area.stripes_for(whole.len).own_share(whole) {
                let pattern = Pattern::all_reduce(reduction.in_area.partial());
                let among_nodes = context.area.plan_among_nodes(pattern, area, stripe);
                // SAFETY: the stripe lies in the area, and matching plans cut it alike on all nodes.
                unsafe { reduction.finish(context, &among_nodes, plan.size) }?;
            }
            context.step()?;
            let Overlap { in_dst, offset_in_window } = Overlap::of(plan, window);
            // SAFETY: the overlap lies in the valid plan's `dst`, and the area has the window's result.
            unsafe { reduction.deliver(area.add(growth * offset_in_window), plan, in_dst) };
        }
        Ok(())
    }

    /// Runs a reduce-scatter in which each node gets only its own ranks' blocks. A round has the same window of every block.
    ///
    /// # Safety
    /// `plan` is a valid reduce-scatter with `reduction`, all ranks pass matching ones, and `self.can_scatter` holds.
    unsafe fn reduce_scatter(
        &mut self,
        context: &mut Context,
        plan: &Plan,
        reduction: StagedReduction,
    ) -> Result<()> {
        let NodeCounts { nodes, fullest: local_ranks } = context.area.counts;
        let width = whole_lines(context.area.round_size / reduction.growth / plan.size);
        for window in plan.windows(width) {
            let area = context.area.start_round();
            let rank_len = reduction.growth * window.len;
            let node_len = local_ranks * rank_len;
            let blocks_of = |node: usize| Span { at: node * node_len, len: node_len };
            for node in 0..nodes {
                let block_of =
                    |local_rank| plan.outgoing(node * local_ranks + local_rank).clip(window);
                let dst = area.wrapping_add(blocks_of(node).at);
                // SAFETY: the windows lie in the valid plan's `src` and together fit in the area, and all ranks cut alike.
                unsafe { self.fold_in_node(context, reduction, plan.src, block_of, dst) }?;
            }
            context.step()?;
            let stripes = context.area.stripes_for(node_len);
            if let Some(stripe) = stripes.own {
                let outgoing: [_; FEW] =
                    from_fn(|node| blocks_of(node).share(stripe, stripes.count));
                let own = outgoing[context.area.topology.node()];
                let incoming = [Span { at: 0, len: own.len }];
                let pattern = Pattern::reduce_scatter(reduction.in_area.partial());
                let among_nodes = Plan {
                    src: area,
                    varying: Some(Varying { outgoing: &outgoing[..nodes], incoming: &incoming }),
                    ..context.area.plan_among_nodes(pattern, area, own)
                };
                // SAFETY: the stripes lie in the area, and matching plans cut them alike on all nodes.
                unsafe { reduction.finish(context, &among_nodes, plan.size) }?;
            }
            context.step()?;
            // SAFETY: the window lies in the valid plan's `dst`, and the area has the result for each rank of this node.
            unsafe { reduction.deliver(area.add(plan.rank * rank_len), plan, window) };
        }
        Ok(())
    }

    /// Folds the sources of the node's ranks into the area. Each rank folds the piece that `piece_of` gives for its number,
    /// and the results lie side by side from `dst`. A step must follow before a rank reads what another has folded.
    ///
    /// # Safety
    /// The pieces lie in `src` and their results fit at `dst`. The first is the longest, and all ranks cut alike.
    unsafe fn fold_in_node(
        &mut self,
        context: &mut Context,
        reduction: StagedReduction,
        src: *const u8,
        piece_of: impl Fn(usize) -> Span,
        dst: *mut u8,
    ) -> Result<()> {
        let me = context.area.topology.local_rank();
        let local_ranks = context.area.topology.node_ranks().len();
        self.operands.clear();
        self.operands.extend((0..local_ranks).map(piece_of));
        let src = if reduction.widens() {
            // SAFETY: the caller promises that the pieces lie in `src`.
            unsafe { self.widen_operands(reduction.element, src) }
        } else {
            src
        };
        let operands = &self.operands[..];
        let first = operands[0];
        let Some(node) = &mut context.area.node else {
            // SAFETY: the one piece lies in the source, and the caller promises that it fits at `dst`.
            unsafe { copy(src.add(first.at), dst, first.len, Stores::Cached) };
            return Ok(());
        };
        let result_at = operands[..me].iter().map(|operand| operand.len).sum();
        let result = [Span { at: result_at, len: operands[me].len }];
        let plan = Plan {
            pattern: Pattern::reduce_scatter(reduction.in_area.partial()),
            block: first.len,
            varying: Some(Varying { outgoing: operands, incoming: &result }),
            src,
            dst,
            ..Plan::empty(me, local_ranks)
        };
        // SAFETY: the caller vouches for the pieces and the room, and since all ranks cut alike their plans match.
        let _same_headers = unsafe { node.run(&Header::default(), &plan, context.waiter) }?;
        Ok(())
    }

    /// Widens the operands, which are 16-bit floats of type `element`. Returns the buffer that they then lie in.
    ///
    /// # Safety
    /// `self.operands` are spans of `src`, which is aligned for the elements.
    unsafe fn widen_operands(&mut self, element: ElementType, src: *const u8) -> *const u8 {
        let bytes: usize = self.operands.iter().map(|operand| WIDENING * operand.len).sum();
        let floats = bytes / size_of::<f32>();
        if self.widened.len() < floats {
            self.widened.resize(floats, 0.0);
        }
        let widened = self.widened.as_mut_ptr().cast::<u8>();
        let mut end = 0;
        for operand in &mut self.operands {
            // SAFETY: the caller promises that the operand lies in `src`, and `widened` was just made long enough.
            unsafe { widen(element, src.add(operand.at), widened.add(end), operand.len) };
            *operand = Span { at: end, len: WIDENING * operand.len };
            end += operand.len;
        }
        widened
    }

    /// Runs a fold or a scan in rank order. The area has a row for each of the node's ranks, and a stripe is some columns.
    ///
    /// # Safety
    /// `plan` is valid and folds with `reduction`, and all ranks pass matching ones.
    pub unsafe fn in_rank_order(
        &mut self,
        context: &mut Context,
        plan: &Plan,
        reduction: Reduction,
    ) -> Result<()> {
        let topology = context.area.topology.clone();
        let me = topology.local_rank();
        let fullest = context.area.counts.fullest;
        for window in source_windows(plan, whole_lines(context.area.round_size / fullest)) {
            let area = context.area.start_round();
            let row = |local_rank: usize| area.wrapping_add(local_rank * window.len);
            // SAFETY: the window lies in the valid plan's `src`, and a row for each of the node's ranks fits in the area.
            unsafe { copy(plan.src_at(window), row(me), window.len, Stores::Cached) };
            context.step()?;
            let stripes = context.area.stripes_for(window.len * fullest);
            if let Some(columns) = stripes.own_share(Span { at: 0, len: window.len }) {
                let first = area.wrapping_add(columns.at);
                let rows = Rows { first, stride: window.len, len: columns.len };
                let wire = &mut context.transfers();
                // SAFETY: the step has brought the node's rows, and one rank of each node carries these columns.
                unsafe { self.transposed.fold(wire, &topology, plan, reduction, rows) }?;
            }
            context.step()?;
            let Overlap { in_dst, offset_in_window } = Overlap::of(plan, window);
            let results = if plan.pattern.scan.is_some() { row(me) } else { row(0) };
            let result = results.wrapping_add(offset_in_window);
            // SAFETY: the overlap lies in the valid plan's `dst`, and that row has this rank's result for the window.
            unsafe { copy(result, plan.dst_at(in_dst), in_dst.len, Stores::Cached) };
        }
        Ok(())
    }
}
