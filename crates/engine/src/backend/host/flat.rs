//! The `mpi` route: the network alone, with every rank on an equal footing.

use allcomm_reduce::{AddressList, Stores, deliver, pack};
use allcomm_shm::{Header, Verdict};
use allcomm_types::Result;
use allcomm_types::plan::{Plan, Span};

use super::agreement::{self, Agreement, Payloads};
use super::network::Network;
use crate::progress::waiter::Waiter;
use crate::transport::comm::Comm;

#[derive(Debug)]
pub(super) struct Flat {
    agreement: Agreement,
    /// `None` before set-up, when only headers travel.
    pub network: Option<Network>,
    sources: AddressList,
}

impl Flat {
    pub fn new(comm: &Comm, network: Option<Network>) -> Self {
        Self { agreement: Agreement::flat(comm), network, sources: AddressList::default() }
    }

    /// # Safety
    /// As for `Host::run`.
    pub unsafe fn run(
        &mut self,
        header: Option<&Header>,
        plan: &Plan,
        waiter: &mut Waiter,
    ) -> Result<Verdict> {
        if let Some(header) = header {
            let (payload, whole) = (agreement::piggybacked(plan), Span { at: 0, len: plan.block });
            let len = payload.unwrap_or(0);
            if payload.is_some() {
                // SAFETY: the plan is valid, and the outbox has room for a payload that piggybacks.
                unsafe { pack(plan, whole, self.agreement.outbox()) };
            }
            let verdict =
                self.agreement.exchange(header, Verdict::Agreed, Payloads::ByRank(len), waiter)?;
            if verdict == Verdict::Differed {
                return Ok(verdict);
            }
            if payload.is_some() {
                let payloads = self.agreement.outbox().cast_const();
                let payload = |from| {
                    payloads.wrapping_add(agreement::rotated(from, plan.rank, plan.size) * len)
                };
                // SAFETY: equal headers mean that every rank's payload has this length.
                unsafe { deliver(plan, whole, payload, &mut self.sources, Stores::Cached) };
                return Ok(verdict);
            }
        }
        let network = self.network.as_mut().expect("the route is set up");
        // SAFETY: the caller's promise.
        unsafe { network.run(plan, None, waiter) }.map(|()| Verdict::Agreed)
    }
}
