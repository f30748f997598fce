//! The `shm+mpi` route: shared memory inside each node, and the network between nodes.
//!
//! The nodes [agree](super::agreement::nodes), which is all of a short call. A longer one then runs in
//! [two levels](super::two_level), or from rank to rank where collecting a node's data would save nothing.

use std::sync::Arc;
use std::task::Poll;

use allcomm_shm::{Header, Node, NodeMemory, Segment, Verdict};
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use super::agreement::nodes::NodeAgreement;
use super::agreement::payloads::{MAX_PIGGYBACK, Payloads};
use super::network::Network;
use super::transfers::Among;
use super::two_level::TwoLevel;
use super::two_level::area::NodeArea;
use crate::model::route::Route;
use crate::model::settings::Settings;
use crate::model::stages;
use crate::model::topology::Topology;
use crate::progress::waits::waiter::{Waiter, waited};

/// One rank's state for the `shm+mpi` route.
#[derive(Debug)]
pub(super) struct Hierarchical {
    agreement: NodeAgreement,
    two_level: TwoLevel,
    pub network: Network,
}

impl Hierarchical {
    pub fn new(
        topology: Arc<Topology>,
        node: Node,
        area: Segment,
        network: Network,
        settings: &Settings,
    ) -> Self {
        Self {
            agreement: NodeAgreement::new(&topology),
            two_level: TwoLevel::new(topology, Some(node), area, settings),
            network,
        }
    }

    /// Gives up the node's shared memory, for a later communicator.
    pub fn into_memory(self) -> NodeMemory {
        let NodeArea { node, segment, .. } = self.two_level.area;
        NodeMemory { node: node.expect("the ranks share nodes"), area: Some(segment) }
    }

    pub fn node(&self) -> &Node {
        self.two_level.area.node.as_ref().expect("the ranks share nodes")
    }

    pub fn node_mut(&mut self) -> &mut Node {
        self.two_level.area.node.as_mut().expect("the ranks share nodes")
    }

    pub fn scratch_bytes(&self) -> usize {
        self.two_level.area.scratch_bytes() + self.network.scratch_bytes()
    }

    /// The payloads of `plan`, if it is a short call, which piggybacks on the agreement.
    #[inline]
    pub fn payloads(&self, plan: &Plan, reproducible: bool) -> Option<Payloads> {
        let position = |rank| self.two_level.area.topology.position(rank);
        Payloads::of(plan, MAX_PIGGYBACK, position, reproducible)
    }

    /// Begins the agreement on a call, which is all of a call that has `payloads`.
    ///
    /// # Safety
    /// `plan` is valid and has those payloads. The route is used for nothing else until the agreement is ready.
    #[inline]
    pub unsafe fn begin_agreement(
        &mut self,
        header: &Header,
        plan: &Plan,
        payloads: Option<Payloads>,
    ) {
        let node = self.two_level.area.node.as_mut().expect("the ranks share nodes");
        // SAFETY: the caller vouches for the plan and its payloads, and leaves the node to the agreement.
        unsafe { self.agreement.begin(header, plan, payloads, node) };
    }

    /// Goes on with the agreement.
    ///
    /// # Safety
    /// It was [begun](Self::begin_agreement) with this `plan` and these `payloads`, and has not yet been ready. The plan is
    /// still valid, and matches those of ranks with the same header.
    #[inline]
    pub unsafe fn poll_agreement(
        &mut self,
        plan: &Plan,
        payloads: Option<Payloads>,
        waiter: &mut Waiter,
    ) -> Poll<Result<Verdict>> {
        let NodeArea { node, topology, .. } = &mut self.two_level.area;
        let node = node.as_mut().expect("the ranks share nodes");
        // SAFETY: the caller has begun the agreement with this valid and matching plan, and on this node.
        unsafe { self.agreement.poll(plan, payloads, node, topology, waiter) }
    }

    /// Compares `header` with the other ranks', if there is one. Unless they differ, runs `plan` and returns its route.
    ///
    /// # Safety
    /// `plan` is valid, and matches those of ranks with the same header. Without a header it matches all ranks'.
    pub unsafe fn run(
        &mut self,
        header: Option<&Header>,
        plan: &Plan,
        waiter: &mut Waiter,
    ) -> Result<Option<Route>> {
        let reproducible = waiter.member().settings.reproducible;
        if let Some(header) = header {
            let payloads = self.payloads(plan, reproducible);
            // SAFETY: the caller's plan is valid and matches the others', and these are its payloads.
            let verdict = unsafe {
                self.begin_agreement(header, plan, payloads);
                waited(self.poll_agreement(plan, payloads, waiter))?
            };
            if verdict == Verdict::Differed {
                return Ok(None);
            }
            if payloads.is_some() {
                return Ok(Some(Route::ShmMpi));
            }
        }
        if let Some(stages) = stages::choose(plan, self.two_level.area.counts, reproducible) {
            // SAFETY: the headers or else the caller vouch that the valid plans match, and the stages were chosen for them.
            unsafe { self.two_level.run(stages, plan, &mut self.network, waiter) }?;
            return Ok(Some(Route::ShmMpi));
        }
        // SAFETY: the headers or else the caller vouch that the valid plans match.
        unsafe {
            if !self.network.run_in_mpi(plan, waiter)? {
                self.network.run(plan, Among::AllRanks, waiter)?;
            }
        }
        Ok(Some(Route::Mpi))
    }
}
