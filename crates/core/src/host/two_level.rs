//! Several nodes: shared memory inside each, and MPI between them.
//!
//! To agree, a node's ranks take a step, its first rank exchanges with the other nodes' first ranks,
//! and a second step hands out the verdict and the parcels that rode. Where an all-reduce's parcels are
//! too many to ride, each node folds its own first, so a scalar still rides on 2048 nodes of any size.
//!
//! A long all-reduce is cut into *lanes*. Rank `l` of each node reduces lane `l` within the node,
//! all-reduces it with rank `l` of the other nodes, and broadcasts it within the node. Each node
//! then sends the array once, however many ranks it has, and through several ranks at a time.

use std::sync::Arc;

use allcomm_reduce::{Sources, Stores, copy, deliver, fold, pack};
use allcomm_shm::{Header, Node, Verdict};
use allcomm_types::plan::{Pattern, Plan, Ranks, Span};
use allcomm_types::{Op, Reduction, Result};

use super::network::{self, Network, Parcels};
use crate::config::Settings;
use crate::link::Waiter;
use crate::mpi::{Collectives, Comm, OwnedComm};
use crate::route::{self, Route};
use crate::topology::Topology;

/// A few ranks are enough to fill a network link.
const MAX_LANES: usize = 4;

/// A lane is worth its steps from this many bytes.
const MIN_LANE: usize = 64 << 10;

/// The bytes that a lane handles in a round, few enough to stay in the cache between its stages.
const LANE_ROUND: usize = 2 << 20;

#[derive(Debug)]
pub(super) struct TwoLevel {
    pub checks: bool,
    reproducible: bool,
    chunk: Option<usize>,
    topology: Arc<Topology>,
    node: Node,
    /// On the node's first rank.
    network: Option<Network>,
    /// The number of lanes, and on the ranks that have one, its ranks in order of node.
    lanes: usize,
    lane: Option<OwnedComm>,
    mpi: Collectives,
    sources: Sources,
}

impl TwoLevel {
    /// Collective over `comm`.
    pub fn new(
        comm: &Comm,
        topology: Arc<Topology>,
        node: Node,
        mpi: Collectives,
        settings: &Settings,
    ) -> Result<Self> {
        let lanes = topology.node_sizes().fold(MAX_LANES, usize::min);
        Ok(Self {
            checks: settings.check,
            reproducible: settings.reproducible,
            chunk: settings.chunk_size,
            network: (node.rank() == 0).then(|| Network::of_leaders(&topology)),
            lanes,
            lane: comm.split(Some(node.rank()).filter(|&lane| lane < lanes), topology.node())?,
            topology,
            node,
            mpi,
            sources: Sources::default(),
        })
    }

    pub fn scratch_bytes(&self) -> usize {
        self.node.scratch_bytes() + self.mpi.scratch_bytes()
    }

    /// # Safety
    /// As for `Host::run`.
    pub unsafe fn run(
        &mut self,
        comm: &Comm,
        header: &Header,
        plan: &Plan,
        waiter: &mut Waiter,
    ) -> Result<Option<Route>> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.checks {
                let parcels = self.riding_parcels(plan);
                let verdict = self.agree(comm, header, plan, parcels, waiter)?;
                if verdict == Verdict::Differed || parcels.is_some() {
                    return Ok(super::if_agreed(verdict, Route::ShmMpi));
                }
            }
            if plan.block == 0 || !route::splits_by_node(&plan.pattern, self.reproducible) {
                return self.mpi.run(comm, plan).map(|()| Some(Route::Mpi));
            }
            match (plan.pattern.fold, plan.pattern.from) {
                (Some(reduction), _) => self.all_reduce(plan, reduction, waiter)?,
                (None, Ranks::Only(root)) => self.broadcast(plan, root, waiter)?,
                (None, Ranks::All) => unreachable!("an all-gather is not split by node"),
            }
        }
        Ok(Some(Route::ShmMpi))
    }

    fn riding_parcels(&self, plan: &Plan) -> Option<Parcels> {
        let rides_folded = || {
            plan.pattern.fold.is_some()
                && route::splits_by_node(&plan.pattern, self.reproducible)
                && plan.block <= network::RIDE / self.topology.nodes()
        };
        let by_rank = network::riding_parcel(plan).map(Parcels::ByRank);
        by_rank.or_else(|| rides_folded().then_some(Parcels::ByMember(plan.block)))
    }

    /// Compares the headers, and runs the plan if it has `parcels` that ride.
    unsafe fn agree(
        &mut self,
        comm: &Comm,
        header: &Header,
        plan: &Plan,
        parcels: Option<Parcels>,
        waiter: &mut Waiter,
    ) -> Result<Verdict> {
        let (node, topology, whole) =
            (&mut self.node, &self.topology, Span { at: 0, len: plan.block });
        let riding = parcels.unwrap_or(Parcels::ByRank(0));
        let (len, all, folded_with) = match riding {
            Parcels::ByRank(len) => (len, plan.size * len, None),
            Parcels::ByMember(len) => (len, topology.nodes() * len, plan.pattern.fold),
        };
        if parcels.is_some() {
            // SAFETY: the plan is valid, and the outbox has room for `len` bytes.
            unsafe { pack(plan, whole, node.outbox(len)) };
        }
        let mut verdict = node.step(header, waiter)?;
        if let Some(network) = &mut self.network {
            let (locals, outbox) =
                ((0..node.size()).map(|local| node.inbox(local, len)), network.outbox());
            // SAFETY: all parcels together fit in a message, and in a slot.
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
                    None => locals.enumerate().for_each(|(local, parcel)| {
                        copy(parcel, outbox.add(local * len), len, Stores::Cached)
                    }),
                }
            }
            verdict = network.exchange(comm, header, verdict, riding, waiter)?;
            // SAFETY: as above.
            unsafe { copy(network.outbox(), node.outbox(all), all, Stores::Cached) };
        }
        // A rank that knows of a difference passes it on as a header that no other rank has.
        let second = [if verdict == Verdict::Agreed { 0 } else { 1 + node.rank() as u64 }, 0, 0];
        if node.step(&second, waiter)? == Verdict::Differed || verdict == Verdict::Differed {
            return Ok(Verdict::Differed);
        }
        let arrived = node.inbox(0, all);
        let parcel = |position, first, count| {
            arrived.wrapping_add(network::rotated(position, first, count) * len)
        };
        if let Some(reduction) = folded_with {
            let nodes = topology.nodes();
            let partials =
                self.sources.of((0..nodes).map(|from| parcel(from, topology.node(), nodes)));
            // SAFETY: equal headers mean that every node's parcel is a block, as `dst` is.
            unsafe { fold(reduction, plan.size, partials, plan.dst, len, Stores::Cached) };
        } else if parcels.is_some() {
            let first = topology.start(topology.node());
            let parcel = |from| parcel(topology.position(from), first, plan.size);
            // SAFETY: equal headers mean that every rank's parcel has this length.
            unsafe { deliver(plan, whole, parcel, &mut self.sources, Stores::Cached) };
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
                    self.across(Pattern::all_reduce(partial), plan.dst, mine)?;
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
                self.across(Pattern::broadcast(home), plan.dst, whole)?;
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
    unsafe fn across(&mut self, pattern: Pattern, buffer: *mut u8, piece: Span) -> Result<()> {
        let (lane, dst) =
            (self.lane.as_ref().expect("this rank has a lane"), buffer.wrapping_add(piece.at));
        let plan = Plan {
            pattern,
            block: piece.len,
            src: dst,
            dst,
            ..Plan::empty(lane.rank(), lane.size())
        };
        // SAFETY: the callers' promise.
        unsafe { self.mpi.run(lane, &plan) }
    }
}
