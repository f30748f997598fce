//! Several nodes: shared memory inside each, and MPI between them.
//!
//! The nodes [agree](super::node_agreement), which is all of a short call. A longer one then runs in [two levels](super::two_level).

use std::sync::Arc;

use allcomm_shm::{Header, Node, NodeMemory, Segment, Verdict};
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use super::network::Network;
use super::node_agreement::NodeAgreement;
use super::payloads::{PIGGYBACK, Payloads};
use super::two_level::TwoLevel;
use crate::model::route::Route;
use crate::model::settings::Settings;
use crate::model::stages;
use crate::model::topology::Topology;
use crate::progress::waits::waiter::Waiter;

#[derive(Debug)]
pub(super) struct Hierarchical {
    two_level: TwoLevel,
    agreement: NodeAgreement,
    network: Network,
}

impl Hierarchical {
    pub fn new(
        topology: Arc<Topology>,
        (node, area): (Node, Segment),
        network: Network,
        settings: &Settings,
    ) -> Self {
        let agreement = NodeAgreement::new(&topology);
        Self { two_level: TwoLevel::new(topology, Some(node), area, settings), agreement, network }
    }

    pub fn into_memory(self) -> NodeMemory {
        NodeMemory {
            node: self.two_level.node.expect("the ranks share nodes"),
            area: Some(self.two_level.area),
        }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.two_level.scratch_bytes() + self.network.scratch_bytes()
    }

    /// # Safety
    /// As for `Host::run`.
    pub unsafe fn run(
        &mut self,
        header: Option<&Header>,
        plan: &Plan,
        waiter: &mut Waiter,
    ) -> Result<(Verdict, Route)> {
        let reproducible = waiter.member().settings.reproducible;
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(header) = header {
                let TwoLevel { node: Some(node), topology, .. } = &mut self.two_level else {
                    unreachable!("the ranks share nodes")
                };
                let payloads =
                    Payloads::of(plan, (PIGGYBACK, |root| topology.position(root)), |it| {
                        stages::folds_in_pairs(it, reproducible)
                    });
                let verdict =
                    self.agreement.run((header, plan, payloads), (node, topology), waiter)?;
                if verdict == Verdict::Differed || payloads.is_some() {
                    return Ok((verdict, Route::ShmMpi));
                }
            }
            let Some(stages) = stages::choose(plan, self.two_level.layout, reproducible) else {
                self.network
                    .run_in_mpi(plan, waiter)
                    .unwrap_or_else(|| self.network.run(plan, None, waiter))?;
                return Ok((Verdict::Agreed, Route::Mpi));
            };
            self.two_level
                .run(stages, plan, &mut self.network, waiter)
                .map(|()| (Verdict::Agreed, Route::ShmMpi))
        }
    }
}
