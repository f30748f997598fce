//! The shared memory in which a node's ranks put their data together, and who carries it between nodes.
//!
//! The bytes of a round are cut into up to four *stripes*. Rank `s` of each node exchanges stripe `s` with rank `s` of the
//! other nodes, so several ranks drive the network at once. Rounds use the area's two halves in turn, so one half can be
//! filled while a slow rank still reads the other.

use std::sync::Arc;

use allcomm_shm::{Header, Node, Segment};
use allcomm_types::Result;
use allcomm_types::plan::{Pattern, Plan, Span};
use allcomm_types::units::{CACHE_LINE, whole_lines};

use crate::backend::host::network::Network;
use crate::backend::host::transfers::{Among, Transfers};
use crate::model::settings::Settings;
use crate::model::stages::{AREA, HALF_AREA, NodeCounts};
use crate::model::topology::Topology;
use crate::progress::waits::waiter::Waiter;

/// The most stripes. A few ranks are enough to fill a network link.
const MAX_STRIPES: usize = 4;

/// A stripe is worth its messages from this many bytes.
const MIN_STRIPE: usize = 64 << 10;

/// The bytes of a round, few enough to stay in the cache between its stages.
const ROUND: usize = 2 << 20;

/// One rank's handle on its node's area.
#[derive(Debug)]
pub(crate) struct NodeArea {
    pub topology: Arc<Topology>,
    pub counts: NodeCounts,
    /// The node's ranks. It is `None` where each rank counts as a node of its own.
    pub node: Option<Node>,
    pub segment: Segment,
    rounds_started: usize,
    /// The most bytes in a round: [`ROUND`], unless the chunk size is set.
    pub(super) round_size: usize,
    /// The fewest bytes in a stripe: [`MIN_STRIPE`], unless the chunk size is set.
    pub(super) min_stripe: usize,
    /// The most stripes for which every node has the ranks.
    pub(super) max_stripes: usize,
    /// The ranks that have this one's number on their nodes, in the order of the nodes.
    counterparts: Vec<usize>,
}

/// How the bytes of one round are cut into stripes.
#[derive(Clone, Copy)]
pub(super) struct Stripes {
    pub count: usize,
    /// The stripe that this rank carries, if it carries one.
    pub own: Option<usize>,
}

impl Stripes {
    /// This rank's stripe of `span`, if it carries one.
    pub fn own_share(self, span: Span) -> Option<Span> {
        Some(span.share(self.own?, self.count))
    }
}

impl NodeArea {
    pub(super) fn new(
        topology: Arc<Topology>,
        node: Option<Node>,
        segment: Segment,
        settings: &Settings,
    ) -> Self {
        let mut counterparts = Vec::from_iter(topology.ranks_numbered(topology.local_rank()));
        counterparts.sort_by_key(|&rank| topology.node_of(rank));
        // A chunk size that is set is that of a stripe, and even the shortest round then has several.
        let round_size =
            settings.chunk_size.map_or(ROUND, |chunk| MAX_STRIPES * whole_lines(chunk));
        let min_stripe = if settings.chunk_size.is_some() { CACHE_LINE } else { MIN_STRIPE };
        Self {
            counts: NodeCounts { nodes: topology.nodes(), fullest: topology.most_on_a_node() },
            node,
            segment,
            rounds_started: 0,
            round_size: round_size.min(HALF_AREA),
            min_stripe,
            max_stripes: topology.fewest_on_a_node().min(MAX_STRIPES),
            counterparts,
            topology,
        }
    }

    /// The bytes of this rank's share of the area, and of its slots.
    pub fn scratch_bytes(&self) -> usize {
        AREA / self.topology.node_ranks().len() + self.node.as_ref().map_or(0, Node::scratch_bytes)
    }

    /// Backs a shared area with pages before its first use, so that a communicator with only short calls never pays for it.
    pub(super) fn reserve_once(&self) -> Result<()> {
        if self.rounds_started == 0 && self.node.is_some() {
            self.segment.reserve(0..AREA)?;
        }
        Ok(())
    }

    /// Returns the half of the area for a new round. It last served the round before the previous one, which all ranks have
    /// finished reading, since all have taken a step in the previous one.
    pub(super) fn start_round(&mut self) -> *mut u8 {
        self.rounds_started += 1;
        self.segment.as_ptr().wrapping_add(self.rounds_started % 2 * HALF_AREA)
    }

    /// The stripes of a round of so many `bytes`.
    pub(super) fn stripes_for(&self, bytes: usize) -> Stripes {
        let count = (bytes / self.min_stripe).clamp(1, self.max_stripes);
        let local_rank = self.topology.local_rank();
        Stripes { count, own: (local_rank < count).then_some(local_rank) }
    }

    /// A plan among the nodes, in place, whose block is that `piece` of `buffer`.
    pub(super) fn plan_among_nodes(
        &self,
        pattern: Pattern,
        buffer: *mut u8,
        piece: Span,
    ) -> Plan<'static> {
        let block = buffer.wrapping_add(piece.at);
        let among_nodes = Plan::empty(self.topology.node(), self.counts.nodes);
        Plan { pattern, block: piece.len, src: block, dst: block, ..among_nodes }
    }
}

/// What an algorithm in two levels works with.
pub(super) struct Context<'a, 'w> {
    pub area: &'a mut NodeArea,
    pub network: &'a mut Network,
    pub waiter: &'a mut Waiter<'w>,
}

impl<'w> Context<'_, 'w> {
    /// Waits for the node's other ranks. What they wrote to the area before can then be read.
    pub fn step(&mut self) -> Result<()> {
        if let Some(node) = &mut self.area.node {
            let _same_headers = node.step(&Header::default(), self.waiter)?;
        }
        Ok(())
    }

    /// Runs `plan` among the ranks that carry this rank's stripe, one on each node.
    ///
    /// # Safety
    /// `plan` is valid, is [among the nodes](NodeArea::plan_among_nodes), and matches those that the others pass.
    pub unsafe fn run_among_nodes(&mut self, plan: &Plan) -> Result<()> {
        let among = Among::Ranks(&self.area.counterparts);
        // SAFETY: the caller's plan is valid and matches the others', and numbers the counterparts by their nodes.
        unsafe { self.network.run(plan, among, self.waiter) }
    }

    /// The transfers among the ranks that carry this rank's stripe, which are numbered by their nodes.
    pub fn transfers(&mut self) -> Transfers<'_, 'w> {
        self.network.transfers(Among::Ranks(&self.area.counterparts), self.waiter)
    }
}
