//! The calls in two levels that fold.

use std::array::from_fn;

use allcomm_reduce::{Stores, copy, fold, narrow, widen};
use allcomm_shm::Header;
use allcomm_types::plan::{Pattern, Plan, Span, Varying};
use allcomm_types::{ElementType, Op, Reduction, Result};

use super::TwoLevel;
use crate::backend::host::network::Network;
use crate::backend::host::transposed::Rows;
use crate::model::stages::FEW;
use crate::progress::waits::waiter::Waiter;

/// Those of `bytes`, each at most `width` long.
fn windows(bytes: usize, width: usize) -> impl Iterator<Item = Span> {
    (0..bytes).step_by(width).map(move |at| Span { at, len: width.min(bytes - at) })
}

/// Where this rank's result of a fold meets a `window` of the whole source: the piece of `dst`, and its place in the window.
fn result_in(plan: &Plan, window: Span) -> (Span, usize) {
    let own = plan.outgoing(plan.rank);
    let first = own.at.max(window.at);
    let len = (own.at + own.len).min(window.at + window.len).saturating_sub(first);
    if len > 0 && plan.receives() {
        (Span { at: first - own.at, len }, first - window.at)
    } else {
        Default::default()
    }
}

/// A fold as a tree makes it. Halves are widened first, so that they round once.
#[derive(Clone, Copy)]
struct Tree {
    given: Reduction,
    wide: Reduction,
    /// The bytes in the area for each of the caller's.
    growth: usize,
}

impl Tree {
    fn of(given: Reduction) -> Result<Self> {
        Ok(match given.rounds_once() && !given.is_order_free() {
            true => Self { given, wide: Reduction::new(ElementType::F32, given.op())?, growth: 2 },
            false => Self { given, wide: given, growth: 1 },
        })
    }

    /// Runs a lane's plan, whose result is then that of all `ranks`.
    unsafe fn across(
        self,
        (own, lane): (&Plan, &[usize]),
        ranks: usize,
        network: &mut Network,
        waiter: &mut Waiter,
    ) -> Result<()> {
        // SAFETY: the callers' plans lie in the area, and match those of the lane.
        unsafe {
            network.run(own, Some(lane), waiter)?;
            if self.wide.op() == Op::Avg {
                fold(self.wide, ranks, &[own.dst], own.dst, own.block, Stores::Cached);
            }
        }
        Ok(())
    }

    /// Writes a `piece` of the plan's `dst` from its `result` in the area.
    unsafe fn deliver(self, result: *const u8, plan: &Plan, piece: Span) {
        // SAFETY: the callers pass a piece of `dst`, and as long a result.
        unsafe {
            match self.growth {
                _ if piece.len == 0 => {}
                1 => copy(result, plan.dst_at(piece), piece.len, Stores::Cached),
                _ => narrow(self.given.element(), result, plan.dst_at(piece), piece.len),
            }
        }
    }
}

impl TwoLevel {
    /// Folds the node's ranks' sources into `dst`, in the area. Each folds its own of the `pieces`, which come out side by side.
    /// A step must follow before one reads what another has folded.
    ///
    /// # Safety
    /// The pieces lie in the source and fit at `dst`, the first is the longest, and all ranks cut alike.
    unsafe fn fold_in_node(
        &mut self,
        (tree, mut src): (Tree, *const u8),
        pieces: impl Fn(usize) -> Span,
        dst: *mut u8,
        waiter: &mut Waiter,
    ) -> Result<()> {
        let (local, locals) = self.node.as_ref().map_or((0, 1), |node| (node.rank(), node.size()));
        let [outgoing, _] = &mut self.spans;
        let mut end = 0;
        let mut own = Span::default();
        outgoing.clear();
        for (index, piece) in (0..locals).map(pieces).enumerate() {
            let place = Span { at: end, len: tree.growth * piece.len };
            own = if index == local { place } else { own };
            end += place.len;
            outgoing.push(if tree.growth == 1 { piece } else { place });
            if tree.growth > 1 {
                self.wide.resize(self.wide.len().max(end / size_of::<f32>()), 0.0);
                // SAFETY: the piece lies in the source, and there is room for it.
                unsafe {
                    let wide = self.wide.as_mut_ptr().byte_add(place.at).cast();
                    widen(tree.given.element(), src.add(piece.at), wide, piece.len);
                }
            }
        }
        src = if tree.growth == 1 { src } else { self.wide.as_ptr().cast() };
        // SAFETY: the caller's promise.
        unsafe {
            let Some(node) = &mut self.node else {
                copy(src.add(outgoing[0].at), dst, own.len, Stores::Cached);
                return Ok(());
            };
            let pattern = Pattern::reduce_scatter(tree.wide.partial());
            let block = outgoing[0].len;
            let first = outgoing[0].at;
            let varying = Some(Varying { outgoing, incoming: &[own] });
            let mut plan = Plan { pattern, block, varying, src, dst, ..Plan::empty(local, locals) };
            // Only equal blocks with no gaps are read in place from a shared array.
            if (0..locals).all(|it| outgoing[it] == Span { at: first + it * block, len: block }) {
                plan = Plan { varying: None, src: src.add(first), dst: dst.add(own.at), ..plan };
            }
            node.run(&Header::default(), &plan, waiter).map(drop)
        }
    }

    /// An all-reduce of the whole source, from which each rank takes what it needs.
    pub(super) unsafe fn tree_fold(
        &mut self,
        plan: &Plan,
        reduction: Reduction,
        network: &mut Network,
        waiter: &mut Waiter,
    ) -> Result<()> {
        let tree = Tree::of(reduction)?;
        let locals = self.topology.node_ranks().len();
        for window in windows(plan.outgoing_blocks() * plan.block, self.round / tree.growth) {
            let area = self.next_half();
            let whole = Span { at: 0, len: tree.growth * window.len };
            let (lanes, lane) = self.lanes_for(whole.len);
            // SAFETY: the window lies in `src` and fits in the area, and all ranks cut alike.
            unsafe {
                // Equal shares, and then the few bytes that are left.
                let even = window.len - window.len % (64 * locals);
                for part in [Span { at: 0, len: even }, Span { at: even, len: window.len - even }] {
                    let pieces = |it| window.clip(part).share(it, locals);
                    let dst = area.add(tree.growth * part.at);
                    (part.len > 0)
                        .then(|| self.fold_in_node((tree, plan.src), pieces, dst, waiter))
                        .transpose()?;
                }
                self.step(waiter)?;
                if let Some(piece) = lane.map(|lane| whole.share(lane, lanes)) {
                    let own = self.across(Pattern::all_reduce(tree.wide.partial()), area, piece);
                    tree.across((&own, &self.lane), plan.size, network, waiter)?;
                }
                self.step(waiter)?;
                let (piece, at) = result_in(plan, window);
                tree.deliver(area.add(tree.growth * at), plan, piece);
            }
        }
        Ok(())
    }

    /// Among a few equal nodes, each of which gets only its own ranks' blocks. A round has the same window of every block.
    pub(super) unsafe fn reduce_scatter(
        &mut self,
        plan: &Plan,
        reduction: Reduction,
        network: &mut Network,
        waiter: &mut Waiter,
    ) -> Result<()> {
        let tree = Tree::of(reduction)?;
        let nodes = self.layout.nodes;
        let locals = self.layout.fullest;
        for window in plan.windows((self.round / tree.growth / plan.size / 64).max(1) * 64) {
            let area = self.next_half();
            let len = tree.growth * window.len;
            let of_node = |node| Span { at: node * locals * len, len: locals * len };
            let (lanes, lane) = self.lanes_for(locals * len);
            // SAFETY: the windows lie in `src` and together fit in the area, and all ranks cut alike.
            unsafe {
                for node in 0..nodes {
                    let piece = |local| plan.outgoing(node * locals + local).clip(window);
                    self.fold_in_node((tree, plan.src), piece, area.add(of_node(node).at), waiter)?;
                }
                self.step(waiter)?;
                if let Some(lane) = lane {
                    let outgoing: [_; FEW] = from_fn(|node| of_node(node).share(lane, lanes));
                    let piece = outgoing[self.topology.node()];
                    let own = Plan {
                        src: area,
                        varying: Some(Varying {
                            outgoing: &outgoing[..nodes],
                            incoming: &[Span { at: 0, ..piece }],
                        }),
                        ..self.across(Pattern::reduce_scatter(tree.wide.partial()), area, piece)
                    };
                    tree.across((&own, &self.lane), plan.size, network, waiter)?;
                }
                self.step(waiter)?;
                tree.deliver(area.add(plan.rank * len), plan, window);
            }
        }
        Ok(())
    }

    pub(super) unsafe fn ordered_fold(
        &mut self,
        plan: &Plan,
        reduction: Reduction,
        network: &mut Network,
        waiter: &mut Waiter,
    ) -> Result<()> {
        let local = self.topology.local_rank();
        let width = (self.round / self.layout.fullest / 64).max(1) * 64;
        for window in windows(plan.outgoing_blocks() * plan.block, width) {
            let area = self.next_half();
            let (lanes, lane) = self.lanes_for(window.len * self.layout.fullest);
            let row = |local: usize| area.wrapping_add(local * window.len);
            // SAFETY: the window lies in `src`, and the area has a row for each of the node's ranks.
            unsafe {
                copy(plan.src_at(window), row(local), window.len, Stores::Cached);
                self.step(waiter)?;
                if let Some(columns) = lane.map(|lane| Span { at: 0, ..window }.share(lane, lanes))
                {
                    let rows =
                        Rows { first: area.add(columns.at), stride: window.len, len: columns.len };
                    let wire = &mut network.among(Some(&self.lane), plan.size, waiter);
                    self.transposed.fold(wire, &self.topology, (plan, reduction), rows)?;
                }
                self.step(waiter)?;
                let (piece, at) = result_in(plan, window);
                let results = row(if plan.pattern.scan.is_some() { local } else { 0 });
                copy(results.add(at), plan.dst_at(piece), piece.len, Stores::Cached);
            }
        }
        Ok(())
    }
}
