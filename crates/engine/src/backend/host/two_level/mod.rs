//! Long calls among ranks that share nodes, in two levels. Each round of such a call has three stages:
//!
//! 1. The ranks of a node put their data together in an [`area`] of shared memory, folding it if the call folds.
//! 2. A few of them exchange the area's contents with the other nodes.
//! 3. All of them copy their results out of the area.
//!
//! A step of the node separates the stages. So a node sends its data once, however many ranks it has. `model::stages` picks
//! what happens in the second stage.

pub(super) mod area;
mod folds;
mod gathers;
mod parts;

use std::sync::Arc;

use allcomm_shm::{Node, Segment};
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use super::network::Network;
use crate::model::settings::Settings;
use crate::model::stages::Stages;
use crate::model::topology::Topology;
use crate::progress::waits::waiter::Waiter;
use area::{Context, NodeArea};
use folds::Folds;
use gathers::AllGather;
use parts::PartExchange;

/// One rank's state for calls in two levels. The algorithms keep lists in it, so that a repeated call doesn't allocate.
#[derive(Debug)]
pub(super) struct TwoLevel {
    pub area: NodeArea,
    folds: Folds,
    all_gather: AllGather,
    parts: PartExchange,
}

impl TwoLevel {
    /// The `area` has `stages::AREA` bytes. There is no `node` where each rank counts as a node of its own.
    pub fn new(
        topology: Arc<Topology>,
        node: Option<Node>,
        area: Segment,
        settings: &Settings,
    ) -> Self {
        let area = NodeArea::new(topology, node, area, settings);
        Self {
            folds: Folds::new(&area),
            all_gather: AllGather::default(),
            parts: PartExchange::default(),
            area,
        }
    }

    /// Runs `plan` in those `stages`.
    ///
    /// # Safety
    /// `plan` is valid, all ranks pass matching ones, and `stages::choose` picked the `stages` for it.
    pub unsafe fn run(
        &mut self,
        stages: Stages,
        plan: &Plan,
        network: &mut Network,
        waiter: &mut Waiter,
    ) -> Result<()> {
        self.area.reserve_once()?;
        let context = &mut Context { area: &mut self.area, network, waiter };
        // SAFETY: the caller's plan is valid and matches the others', and has the pattern and the length that its stages need.
        unsafe {
            match stages {
                Stages::TreeFold(reduction) => self.folds.in_any_order(context, plan, reduction),
                Stages::OrderedFold(reduction) => {
                    self.folds.in_rank_order(context, plan, reduction)
                }
                Stages::Broadcast(root) => gathers::broadcast(context, plan, root),
                Stages::AllGather => self.all_gather.run(context, plan),
                Stages::Parts => self.parts.run(context, plan),
            }
        }
    }
}
