//! Several nodes: shared memory inside each, and MPI between them.
//!
//! To agree, a node's ranks take a step, its first rank exchanges with the other nodes' first ranks,
//! and a second step hands out the verdict and the payloads that piggybacked. Where an all-reduce's payloads are
//! too many to piggyback, each node folds its own first, so a scalar still piggybacks on 2048 nodes of any size.
//!
//! A long all-reduce is cut into *lanes*. Rank `l` of each node reduces lane `l` within the node,
//! all-reduces it with rank `l` of the other nodes, and broadcasts it within the node. Each node
//! then sends the array once, however many ranks it has, and through several ranks at a time.

use std::sync::Arc;

use allcomm_reduce::{AddressList, Stores, copy, deliver, fold, pack};
use allcomm_shm::{Header, Node, Verdict};
use allcomm_types::plan::{Pattern, Plan, Ranks, Span};
use allcomm_types::{Op, Reduction, Result};

use super::agreement::{self, Agreement, Payloads};
use super::network::Network;
use crate::model::route::{self, Route};
use crate::model::settings::Settings;
use crate::model::topology::Topology;
use crate::progress::waiter::Waiter;

/// A few ranks are enough to fill a network link.
const MAX_LANES: usize = 4;

/// A lane is worth its steps from this many bytes.
const MIN_LANE: usize = 64 << 10;

/// The bytes that a lane handles in a round, few enough to stay in the cache between its stages.
const LANE_ROUND: usize = 2 << 20;

#[derive(Debug)]
pub(super) struct Hierarchical {
    reproducible: bool,
    chunk: Option<usize>,
    topology: Arc<Topology>,
    node: Node,
    /// On the node's first rank.
    agreement: Option<Agreement>,
    /// The number of lanes, and on the ranks that have one, its ranks in order of node.
    lanes: usize,
    lane: Vec<usize>,
    network: Network,
    sources: AddressList,
}

impl Hierarchical {
    pub fn new(topology: Arc<Topology>, node: Node, network: Network, settings: &Settings) -> Self {
        let mut lane = Vec::from_iter(topology.ranks_numbered(node.rank()));
        lane.sort_by_key(|&rank| topology.node_of(rank));
        Self {
            reproducible: settings.reproducible,
            chunk: settings.chunk_size,
            agreement: (node.rank() == 0).then(|| Agreement::of_leaders(&topology)),
            lanes: topology.node_sizes().fold(MAX_LANES, usize::min),
            lane,
            topology,
            node,
            network,
            sources: AddressList::default(),
        }
    }

    pub fn into_node(self) -> Node {
        self.node
    }

    pub fn scratch_bytes(&self) -> usize {
        self.node.scratch_bytes() + self.network.scratch_bytes()
    }

    /// # Safety
    /// As for `Host::run`.
    pub unsafe fn run(
        &mut self,
        header: Option<&Header>,
        plan: &Plan,
        waiter: &mut Waiter,
    ) -> Result<(Verdict, Route)> {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(header) = header {
                let payloads = self.piggybacked(plan);
                let verdict = self.agree(header, plan, payloads, waiter)?;
                if verdict == Verdict::Differed || payloads.is_some() {
                    return Ok((verdict, Route::ShmMpi));
                }
            }
            if plan.block == 0 || !route::splits_by_node(&plan.pattern, self.reproducible) {
                return self
                    .network
                    .run(plan, None, waiter)
                    .map(|()| (Verdict::Agreed, Route::Mpi));
            }
            match (plan.pattern.fold, plan.pattern.from) {
                (Some(reduction), _) => self.all_reduce(plan, reduction, waiter)?,
                (None, Ranks::Only(root)) => self.broadcast(plan, root, waiter)?,
                (None, Ranks::All) => unreachable!("an all-gather is not split by node"),
            }
        }
        Ok((Verdict::Agreed, Route::ShmMpi))
    }

    fn piggybacked(&self, plan: &Plan) -> Option<Payloads> {
        let fits_folded = || {
            plan.pattern.fold.is_some()
                && route::splits_by_node(&plan.pattern, self.reproducible)
                && plan.block <= agreement::PIGGYBACK / self.topology.nodes()
        };
        let by_rank = agreement::piggybacked(plan).map(Payloads::ByRank);
        by_rank.or_else(|| fits_folded().then_some(Payloads::ByMember(plan.block)))
    }

    /// Compares the headers, and runs the plan if it has `payloads` that piggyback.
    unsafe fn agree(
        &mut self,
        header: &Header,
        plan: &Plan,
        payloads: Option<Payloads>,
        waiter: &mut Waiter,
    ) -> Result<Verdict> {
        let (node, topology, whole) =
            (&mut self.node, &self.topology, Span { at: 0, len: plan.block });
        let carried = payloads.unwrap_or(Payloads::ByRank(0));
        let (len, all, folded_with) = match carried {
            Payloads::ByRank(len) => (len, plan.size * len, None),
            Payloads::ByMember(len) => (len, topology.nodes() * len, plan.pattern.fold),
        };
        if payloads.is_some() {
            // SAFETY: the plan is valid, and the outbox has room for `len` bytes.
            unsafe { pack(plan, whole, node.outbox(len)) };
        }
        let mut verdict = node.step(header, waiter)?;
        if let Some(agreement) = &mut self.agreement {
            let (locals, outbox) =
                ((0..node.size()).map(|local| node.inbox(local, len)), agreement.outbox());
            // SAFETY: all payloads together fit in a message.
            unsafe {
                match folded_with {
                    Some(it) => fold(
                        it.partial(),
                        plan.size,
                        self.sources.of(locals),
                        outbox,
                        len,
                        Stores::Cached,
                    ),
                    None => locals.enumerate().for_each(|(local, payload)| {
                        copy(payload, outbox.add(local * len), len, Stores::Cached)
                    }),
                }
            }
            verdict = agreement.exchange(header, verdict, carried, waiter)?;
            // SAFETY: all payloads together fit in a slot.
            unsafe { copy(agreement.outbox(), node.outbox(all), all, Stores::Cached) };
        }
        // A rank that knows of a difference passes it on as a header that no other rank has.
        let second = [if verdict == Verdict::Agreed { 0 } else { 1 + node.rank() as u64 }, 0, 0];
        if node.step(&second, waiter)? == Verdict::Differed || verdict == Verdict::Differed {
            return Ok(Verdict::Differed);
        }
        let arrived = node.inbox(0, all);
        let payload = |position, first, count| {
            arrived.wrapping_add(agreement::rotated(position, first, count) * len)
        };
        if let Some(reduction) = folded_with {
            let nodes = topology.nodes();
            let partials =
                self.sources.of((0..nodes).map(|from| payload(from, topology.node(), nodes)));
            // SAFETY: equal headers mean that every node's payload is a block, as `dst` is.
            unsafe { fold(reduction, plan.size, partials, plan.dst, len, Stores::Cached) };
        } else if payloads.is_some() {
            let first = topology.start(topology.node());
            let payload = |from| payload(topology.position(from), first, plan.size);
            // SAFETY: equal headers mean that every rank's payload has this length.
            unsafe { deliver(plan, whole, payload, &mut self.sources, Stores::Cached) };
        }
        Ok(Verdict::Agreed)
    }

    unsafe fn all_reduce(
        &mut self,
        plan: &Plan,
        reduction: Reduction,
        waiter: &mut Waiter,
    ) -> Result<()> {
        let (min_lane, round) =
            self.chunk.map_or((MIN_LANE, LANE_ROUND), |chunk| (64, chunk / 64 * 64));
        let (lanes, partial) = ((plan.block / min_lane).clamp(1, self.lanes), reduction.partial());
        for window in plan.windows(lanes * round) {
            let piece = |lane| window.share(lane, lanes);
            // SAFETY: every piece lies in both buffers, and all ranks cut alike.
            unsafe {
                for lane in 0..lanes {
                    self.within(
                        Pattern::reduce(partial, lane),
                        plan.src,
                        plan.dst,
                        piece(lane),
                        waiter,
                    )?;
                }
                if self.node.rank() < lanes {
                    let mine = piece(self.node.rank());
                    self.across(Pattern::all_reduce(partial), plan.dst, mine, waiter)?;
                    if reduction.op() == Op::Avg {
                        fold(
                            reduction,
                            plan.size,
                            &[plan.dst_at(mine)],
                            plan.dst_at(mine),
                            mine.len,
                            Stores::Cached,
                        );
                    }
                }
                for lane in 0..lanes {
                    self.within(Pattern::broadcast(lane), plan.dst, plan.dst, piece(lane), waiter)?;
                }
            }
        }
        Ok(())
    }

    unsafe fn broadcast(&mut self, plan: &Plan, root: usize, waiter: &mut Waiter) -> Result<()> {
        let (home, local_root) = (self.topology.node_of(root), self.topology.local_rank_of(root));
        let (at_home, whole) = (self.topology.node() == home, Span { at: 0, len: plan.block });
        // SAFETY: the buffers hold a block, and only the root's `src` is read.
        unsafe {
            if at_home {
                self.within(Pattern::broadcast(local_root), plan.src, plan.dst, whole, waiter)?;
            }
            if self.node.rank() == 0 {
                self.across(Pattern::broadcast(home), plan.dst, whole, waiter)?;
            }
            if !at_home {
                self.within(Pattern::broadcast(0), plan.dst, plan.dst, whole, waiter)?;
            }
        }
        Ok(())
    }

    /// Runs `pattern` on `piece` of the buffers, among the ranks of this node.
    unsafe fn within(
        &mut self,
        pattern: Pattern,
        src: *const u8,
        dst: *mut u8,
        piece: Span,
        waiter: &mut Waiter,
    ) -> Result<()> {
        let (src, dst) = (src.wrapping_add(piece.at), dst.wrapping_add(piece.at));
        let plan = Plan {
            pattern,
            block: piece.len,
            src,
            dst,
            ..Plan::empty(self.node.rank(), self.node.size())
        };
        // SAFETY: the callers' promise. The call as a whole has been agreed.
        unsafe { self.node.run(&Header::default(), &plan, waiter) }.map(drop)
    }

    /// Runs `pattern` in place on `piece` of `buffer`, among the ranks of this rank's lane.
    unsafe fn across(
        &mut self,
        pattern: Pattern,
        buffer: *mut u8,
        piece: Span,
        waiter: &mut Waiter,
    ) -> Result<()> {
        let (dst, place) = (
            buffer.wrapping_add(piece.at),
            Plan::empty(self.topology.node(), self.topology.nodes()),
        );
        let plan = Plan { pattern, block: piece.len, src: dst, dst, ..place };
        // SAFETY: the callers' promise, and every node has a rank in this lane.
        unsafe { self.network.run(&plan, Some(&self.lane), waiter) }
    }
}
