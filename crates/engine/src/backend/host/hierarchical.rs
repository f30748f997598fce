//! The `shm+mpi` route: shared memory inside each node, and the network between nodes.
//!
//! The nodes [agree](super::agreement::nodes), which is all of a short call. A longer one then runs in
//! [two levels](super::two_level), or from rank to rank where collecting a node's data would save nothing.

use std::sync::Arc;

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
use crate::progress::waits::waiter::Waiter;

/// One rank's state for the `shm+mpi` route.
#[derive(Debug)]
pub(super) struct Hierarchical {
    agreement: NodeAgreement,
    two_level: TwoLevel,
    network: Network,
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

    pub fn scratch_bytes(&self) -> usize {
        self.two_level.area.scratch_bytes() + self.network.scratch_bytes()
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
            let NodeArea { node, topology, .. } = &mut self.two_level.area;
            let node = node.as_mut().expect("the ranks share nodes");
            let position = |rank| topology.position(rank);
            let payloads = Payloads::of(plan, MAX_PIGGYBACK, position, reproducible);
            // SAFETY: the caller's plan is valid and matches the others', and these are its payloads.
            let verdict =
                unsafe { self.agreement.run(header, plan, payloads, node, topology, waiter) }?;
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
            match self.network.run_in_mpi(plan, waiter) {
                Some(outcome) => outcome?,
                None => self.network.run(plan, Among::AllRanks, waiter)?,
            }
        }
        Ok(Some(Route::Mpi))
    }
}
