//! Calls in two levels: a node's ranks put their data in an *area* of shared memory, some of them trade it with other nodes, and the
//! ranks take their results from there.
//!
//! Rank `l` of each node serves *lane* `l`, a share of the bytes, so a node sends its data once, however many ranks it has, and through
//! several at a time. A step of the node comes before and after the trade. Rounds use the area's halves in turn, so one can be filled
//! while a rank still reads the other.

mod folds;

use std::ops::Range;
use std::sync::Arc;

use allcomm_reduce::{Stores, copy};
use allcomm_shm::{Header, Node, Segment};
use allcomm_types::Result;
use allcomm_types::plan::{Pattern, Plan, Span, Varying};

use super::network::Network;
use super::transposed::Transposed;
use crate::model::settings::Settings;
use crate::model::stages::{AREA, FEW, Layout, Stages};
use crate::model::topology::Topology;
use crate::progress::waits::waiter::Waiter;

/// A few ranks are enough to fill a network link.
const MAX_LANES: usize = 4;

/// A lane is worth its messages from this many bytes.
const MIN_LANE: usize = 64 << 10;

/// The bytes of a round, few enough to stay in the cache between its stages.
const ROUND: usize = 2 << 20;

#[derive(Debug)]
pub(super) struct TwoLevel {
    pub topology: Arc<Topology>,
    pub layout: Layout,
    /// `None` where each rank counts as a node.
    pub node: Option<Node>,
    pub area: Segment,
    rounds: usize,
    /// [`ROUND`] and [`MIN_LANE`], unless the chunk size is set.
    round: usize,
    min_lane: usize,
    /// The number of lanes, and on the ranks that have one, its ranks in order of node.
    lanes: usize,
    lane: Vec<usize>,
    /// Whether the nodes are few, and have equal runs of the ranks, a widened cache line for each of which fits in a round.
    scatters: bool,
    wide: Vec<f32>,
    transposed: Transposed,
    offsets: Vec<usize>,
    spans: [Vec<Span>; 2],
}

impl TwoLevel {
    /// The `area` has [`AREA`] bytes.
    pub fn new(
        topology: Arc<Topology>,
        node: Option<Node>,
        area: Segment,
        settings: &Settings,
    ) -> Self {
        let mut lane = Vec::from_iter(topology.ranks_numbered(topology.local_rank()));
        lane.sort_by_key(|&rank| topology.node_of(rank));
        let (round, min_lane) =
            settings.chunk_size.map_or((ROUND, MIN_LANE), |chunk| (chunk / 64 * 256, 64));
        let (wide, transposed, offsets, spans) = Default::default();
        let nodes = topology.nodes();
        let fullest = topology.node_sizes().fold(0, usize::max);
        Self {
            layout: Layout { nodes, fullest },
            scatters: nodes <= FEW
                && 128 * nodes * fullest <= AREA / 2
                && topology.node_sizes().all(|size| size == fullest)
                && topology.is_in_order(),
            lanes: topology.node_sizes().fold(MAX_LANES, usize::min),
            round: round.min(AREA / 2),
            rounds: 0,
            topology,
            node,
            area,
            min_lane,
            lane,
            wide,
            transposed,
            offsets,
            spans,
        }
    }

    /// This rank's share of the area, and its own buffers.
    pub fn scratch_bytes(&self) -> usize {
        AREA / self.topology.node_ranks().len() + self.node.as_ref().map_or(0, Node::scratch_bytes)
    }

    /// # Safety
    /// `plan` is valid, all ranks pass matching ones, and the `stages` were chosen for it.
    pub unsafe fn run(
        &mut self,
        stages: Stages,
        plan: &Plan,
        network: &mut Network,
        waiter: &mut Waiter,
    ) -> Result<()> {
        if self.rounds == 0 && self.node.is_some() {
            self.area.reserve(0..AREA)?;
        }
        // SAFETY: the caller's promise.
        unsafe {
            match stages {
                // It takes a step for each node, which has to save some bytes.
                Stages::TreeFold(reduction)
                    if self.scatters
                        && plan.pattern.personal
                        && 4 * plan.bytes() >= self.min_lane =>
                {
                    self.reduce_scatter(plan, reduction, network, waiter)
                }
                Stages::TreeFold(reduction) => self.tree_fold(plan, reduction, network, waiter),
                Stages::OrderedFold(reduction) => {
                    self.ordered_fold(plan, reduction, network, waiter)
                }
                Stages::Broadcast(root) => self.broadcast(plan, root, network, waiter),
                Stages::AllGather => self.all_gather(plan, network, waiter),
                Stages::Parts => self.parts(plan, network, waiter),
            }
        }
    }

    /// The half of the area for a new round. The one before the last has been read, since all ranks have taken a step in the last.
    fn next_half(&mut self) -> *mut u8 {
        self.rounds += 1;
        self.area.as_ptr().wrapping_add(self.rounds % 2 * (AREA / 2))
    }

    fn step(&mut self, waiter: &mut Waiter) -> Result<()> {
        self.node.as_mut().map_or(Ok(()), |node| node.step(&Header::default(), waiter).map(drop))
    }

    /// The lanes for a round of so many `bytes`, and this rank's if it has one.
    fn lanes_for(&self, bytes: usize) -> (usize, Option<usize>) {
        let lanes = (bytes / self.min_lane).clamp(1, self.lanes);
        (lanes, Some(self.topology.local_rank()).filter(|&lane| lane < lanes))
    }

    /// A plan among the ranks of this rank's lane, in place.
    fn across(&self, pattern: Pattern, buffer: *mut u8, piece: Span) -> Plan<'static> {
        let dst = buffer.wrapping_add(piece.at);
        let place = Plan::empty(self.topology.node(), self.layout.nodes);
        Plan { pattern, block: piece.len, src: dst, dst, ..place }
    }

    unsafe fn broadcast(
        &mut self,
        plan: &Plan,
        root: usize,
        network: &mut Network,
        waiter: &mut Waiter,
    ) -> Result<()> {
        let home = self.topology.node_of(root);
        let is_root = plan.rank == root;
        for window in plan.windows(self.round) {
            let area = self.next_half();
            let (lanes, lane) = self.lanes_for(window.len);
            // SAFETY: the window lies in `dst`, and on the root in `src`, and it fits in the area.
            unsafe {
                is_root.then(|| copy(plan.src_at(window), area, window.len, Stores::Cached));
                // Its node waits for the root, and the others for their lanes.
                (self.topology.node() == home).then(|| self.step(waiter)).transpose()?;
                if let Some(piece) = lane.map(|lane| Span { at: 0, ..window }.share(lane, lanes)) {
                    network.run(
                        &self.across(Pattern::broadcast(home), area, piece),
                        Some(&self.lane),
                        waiter,
                    )?;
                }
                (self.topology.node() != home).then(|| self.step(waiter)).transpose()?;
                copy(
                    if is_root { plan.src_at(window) } else { area },
                    plan.dst_at(window),
                    window.len,
                    Stores::Cached,
                );
            }
        }
        Ok(())
    }

    /// A lane's region holds its share of each rank's part, with no gaps and in the order of the nodes.
    unsafe fn all_gather(
        &mut self,
        plan: &Plan,
        network: &mut Network,
        waiter: &mut Waiter,
    ) -> Result<()> {
        let topology = self.topology.clone();
        let mut at = 0;
        while at < plan.block {
            // Parts that have ended leave their room to the others.
            let parts = (0..plan.size).filter(|&rank| plan.incoming(rank).len > at).count().max(1);
            let window =
                Span { at, len: ((self.round / parts / 64).max(1) * 64).min(plan.block - at) };
            at += window.len;
            let area = self.next_half();
            let (lanes, lane) = self.lanes_for(window.len * parts);
            let piece = |part: Span, lane| part.clip(window.share(lane, lanes));
            let index = |rank, lane| lane * plan.size + topology.position(rank);
            let all = || (0..lanes).flat_map(|lane| (0..plan.size).map(move |rank| (rank, lane)));
            let mut offsets = std::mem::take(&mut self.offsets);
            offsets.clear();
            offsets.resize(lanes * plan.size + 1, 0);
            all().for_each(|(rank, lane)| {
                offsets[index(rank, lane) + 1] = piece(plan.incoming(rank), lane).len;
            });
            (1..offsets.len()).for_each(|at| offsets[at] += offsets[at - 1]);
            // SAFETY: each piece lies in its buffer, and all together fit in the area.
            unsafe {
                for (lane, own) in (0..lanes).map(|lane| (lane, piece(plan.outgoing(0), lane))) {
                    copy(
                        plan.src_at(own),
                        area.add(offsets[index(plan.rank, lane)]),
                        own.len,
                        Stores::Cached,
                    );
                }
                self.step(waiter)?;
                if let Some(lane) = lane {
                    let place = (topology.node(), topology.nodes());
                    let start = |node| offsets[lane * plan.size + topology.start(node)];
                    network
                        .among(Some(&self.lane), plan.size, waiter)
                        .all_gather(place, area, start)?;
                }
                self.step(waiter)?;
                for (rank, lane) in all() {
                    let dst = piece(plan.incoming(rank), lane);
                    let own =
                        (rank == plan.rank).then(|| plan.src_at(piece(plan.outgoing(0), lane)));
                    copy(
                        own.unwrap_or(area.add(offsets[index(rank, lane)])),
                        plan.dst_at(dst),
                        dst.len,
                        Stores::Cached,
                    );
                }
            }
            self.offsets = offsets;
        }
        Ok(())
    }

    /// The node's ranks first list the lengths of all their parts. Its message to another node has them by sender and then by receiver.
    unsafe fn parts(
        &mut self,
        plan: &Plan,
        network: &mut Network,
        waiter: &mut Waiter,
    ) -> Result<()> {
        let topology = self.topology.clone();
        let area = self.next_half();
        let local = topology.local_rank();
        let locals = topology.node_ranks().len();
        let nodes = topology.nodes();
        let length = |side: usize, local: usize, position: usize| {
            area.cast::<u32>().wrapping_add((side * locals + local) * plan.size + position)
        };
        let sent = |to| (plan.sends() && plan.receivers().contains(&to)).then(|| plan.outgoing(to));
        let received =
            |from| (plan.receives() && plan.senders().contains(&from)).then(|| plan.incoming(from));
        // SAFETY: the lists and both sides' parts fit in the area. Each rank writes its own, and reads the others' after a step.
        unsafe {
            for rank in 0..plan.size {
                for (side, part) in [sent(rank), received(rank)].into_iter().enumerate() {
                    length(side, local, topology.position(rank))
                        .write(part.map_or(0, |it| it.len as u32));
                }
            }
            self.step(waiter)?;
            self.offsets.resize(2 * plan.size, 0);
            let mut end = 8 * locals * plan.size;
            for (side, spans) in self.spans.iter_mut().enumerate() {
                spans.clear();
                for node in 0..nodes {
                    let (Range { start, end: after }, at) =
                        (topology.start(node)..topology.start(node + 1), end);
                    for index in 0..locals * (after - start) {
                        let (here, there) = match side {
                            0 => (index / (after - start), start + index % (after - start)),
                            _ => (index % locals, start + index / locals),
                        };
                        if here == local {
                            self.offsets[side * plan.size + there] = end;
                        }
                        end += length(side, here, there).read() as usize;
                    }
                    let is_ours = (node + topology.node()) % self.lanes == local;
                    spans.push(Span { at, len: if is_ours { end - at } else { 0 } });
                }
            }
            let place = |this: &Self, side: usize, rank| {
                area.add(this.offsets[side * plan.size + topology.position(rank)])
            };
            for (to, part) in (0..plan.size).filter_map(|to| Some((to, sent(to)?))) {
                copy(plan.src_at(part), place(self, 0, to), part.len, Stores::Cached);
            }
            self.step(waiter)?;
            if local < self.lanes {
                let varying = Some(Varying { outgoing: &self.spans[0], incoming: &self.spans[1] });
                let whole = self.across(Pattern::ALL_TO_ALL, area, Span { at: 0, len: AREA });
                network.run(&Plan { varying, ..whole }, Some(&self.lane), waiter)?;
            }
            self.step(waiter)?;
            for (from, part) in (0..plan.size).filter_map(|from| Some((from, received(from)?))) {
                copy(place(self, 1, from), plan.dst_at(part), part.len, Stores::Cached);
            }
        }
        Ok(())
    }
}
