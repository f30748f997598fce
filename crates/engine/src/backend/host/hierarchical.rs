//! Several nodes: shared memory inside each, and MPI between them.
//!
//! To agree, a node's ranks take a step, its first rank exchanges with the other nodes' first ranks, and a second step hands out the
//! verdict and the payloads that piggybacked. A longer call then runs in [two levels](super::two_level).

use std::sync::Arc;

use allcomm_reduce::{AddressList, Stores, copy, fold};
use allcomm_shm::{Header, Node, Segment, Verdict};
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use super::agreement::{Agreement, Merge, PIGGYBACK, Payloads};
use super::network::Network;
use super::two_level::TwoLevel;
use crate::model::route::Route;
use crate::model::settings::Settings;
use crate::model::stages;
use crate::model::topology::Topology;
use crate::progress::spares::NodeMemory;
use crate::progress::waiter::Waiter;

#[derive(Debug)]
pub(super) struct Hierarchical {
    two_level: TwoLevel,
    /// On the node's first rank.
    agreement: Option<Agreement>,
    network: Network,
    sources: AddressList,
}

impl Hierarchical {
    pub fn new(
        topology: Arc<Topology>,
        (node, area): (Node, Segment),
        network: Network,
        settings: &Settings,
    ) -> Self {
        let agreement = (node.rank() == 0).then(|| Agreement::of_leaders(&topology));
        Self {
            two_level: TwoLevel::new(topology, Some(node), area, settings),
            agreement,
            network,
            sources: AddressList::default(),
        }
    }

    pub fn into_memory(self) -> NodeMemory {
        (self.two_level.node.expect("the ranks share nodes"), Some(self.two_level.area))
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
                let payloads =
                    Payloads::of(plan, PIGGYBACK, |it| stages::folds_in_pairs(it, reproducible));
                let verdict = self.agree(header, plan, payloads, waiter)?;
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

    /// Compares the headers, and runs the plan if it has `payloads` that piggyback.
    unsafe fn agree(
        &mut self,
        header: &Header,
        plan: &Plan,
        payloads: Option<Payloads>,
        waiter: &mut Waiter,
    ) -> Result<Verdict> {
        let TwoLevel { node: Some(node), topology, .. } = &mut self.two_level else {
            unreachable!("the ranks share nodes")
        };
        let mut carried = payloads.unwrap_or(Payloads::NONE);
        let (len, all, first) =
            (carried.len, carried.merged(plan.size), topology.start(topology.node()));
        // SAFETY: the plan is valid, and the outbox has room for `len` bytes.
        payloads.inspect(|it| unsafe { it.pack(plan, node.outbox(len)) });
        let mut verdict = node.step(header, waiter)?;
        if let Some(agreement) = &mut self.agreement {
            let (locals, outbox) =
                ((0..node.size()).map(|local| node.inbox(local, len)), agreement.outbox());
            // SAFETY: all payloads together fit in a message.
            unsafe {
                match &mut carried.merge {
                    Merge::Folded(it) => fold(
                        it.partial(),
                        plan.size,
                        self.sources.of(locals),
                        outbox,
                        len,
                        Stores::Cached,
                    ),
                    Merge::Gathered => locals.enumerate().for_each(|(local, payload)| {
                        copy(payload, outbox.add(local * len), len, Stores::Cached)
                    }),
                    Merge::OfRoot(root) => {
                        if topology.node_of(*root) == topology.node() {
                            copy(
                                node.inbox(topology.local_rank_of(*root), len),
                                outbox,
                                len,
                                Stores::Cached,
                            );
                        }
                        *root = topology.position(*root);
                    }
                }
            }
            verdict = agreement.exchange(
                (header, verdict),
                (carried, first..first + node.size()),
                waiter,
            )?;
            // SAFETY: all payloads together fit in a slot.
            unsafe { copy(agreement.outbox(), node.outbox(all), all, Stores::Cached) };
        }
        // A rank that knows of a difference passes it on as a header that no other rank has.
        let second = [if verdict == Verdict::Agreed { 0 } else { 1 + node.rank() as u64 }, 0, 0];
        if node.step(&second, waiter)? == Verdict::Differed || verdict == Verdict::Differed {
            return Ok(Verdict::Differed);
        }
        let merged = (node.inbox(0, all), |rank| topology.position(rank));
        // SAFETY: equal headers mean that every rank's payload has this length.
        payloads.inspect(|it| unsafe { it.deliver(plan, merged, &mut self.sources) });
        Ok(Verdict::Agreed)
    }
}
