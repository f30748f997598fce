//! The `mpi` route: the network alone, with every rank on an equal footing.

use std::convert::identity;
use std::iter::once;
use std::sync::Arc;

use allcomm_reduce::AddressList;
use allcomm_shm::{Header, Segment, Verdict};
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use super::agreement::Agreement;
use super::network::Network;
use super::payloads::Payloads;
use super::two_level::TwoLevel;
use crate::model::stages::{self, Layout};
use crate::model::topology::Topology;
use crate::progress::waits::waiter::Waiter;
use crate::transport::comm::Comm;

#[derive(Debug)]
pub(super) struct Flat {
    agreement: Agreement,
    /// `None` before set-up, when only headers travel.
    pub network: Option<Network>,
    /// With each rank as a node, for the calls that would otherwise take a message for each rank; made at the first.
    two_level: Option<Box<TwoLevel>>,
    sources: AddressList,
}

impl Flat {
    pub fn new(comm: &Comm, network: Option<Network>) -> Self {
        Self {
            agreement: Agreement::flat(comm),
            network,
            two_level: None,
            sources: AddressList::default(),
        }
    }

    /// # Safety
    /// As for `Host::run`.
    pub unsafe fn run(
        &mut self,
        header: Option<&Header>,
        plan: &Plan,
        waiter: &mut Waiter,
    ) -> Result<Verdict> {
        let settings = &waiter.member().settings;
        // SAFETY: the caller's promise, and the outbox has room for a payload that piggybacks.
        unsafe {
            if let Some(header) = header {
                let payloads = Payloads::of(plan, (stages::WORTH_A_TRANSFER, identity), |it| {
                    stages::folds_in_pairs(it, settings.reproducible)
                });
                self.agreement.envelopes.open(header);
                payloads.inspect(|it| it.pack(plan, self.agreement.envelopes.outbox()));
                let carried = (payloads.unwrap_or(Payloads::NONE), plan.rank..plan.rank + 1);
                if self.agreement.exchange(Verdict::Agreed, carried, waiter)? == Verdict::Differed {
                    return Ok(Verdict::Differed);
                }
                if let Some(payloads) = payloads {
                    let whole = (
                        payloads.span(&(0..plan.size)),
                        self.agreement.envelopes.outbox().cast_const(),
                    );
                    payloads.deliver(plan, (once(whole), identity), &mut self.sources);
                    return Ok(Verdict::Agreed);
                }
            }
            self.run_agreed(plan, waiter)
        }
    }

    unsafe fn run_agreed(&mut self, plan: &Plan, waiter: &mut Waiter) -> Result<Verdict> {
        let network = self.network.as_mut().expect("the route is set up");
        let settings = &waiter.member().settings;
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(outcome) = network.run_in_mpi(plan, waiter) {
                return outcome.map(|()| Verdict::Agreed);
            }
            let layout = Layout { nodes: plan.size, fullest: 1 };
            match (stages::choose(plan, layout, settings.reproducible), &mut self.two_level) {
                (None, _) => network.run(plan, None, waiter)?,
                (Some(stages), Some(two_level)) => two_level.run(stages, plan, network, waiter)?,
                (Some(stages), none) => {
                    let topology = Arc::new(Topology::new(plan.rank, 0..plan.size as u32));
                    let made =
                        TwoLevel::new(topology, None, Segment::private(stages::AREA)?, settings);
                    none.insert(Box::new(made)).run(stages, plan, network, waiter)?;
                }
            }
        }
        Ok(Verdict::Agreed)
    }
}
