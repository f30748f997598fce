//! The `mpi` route: the network alone, with every rank on an equal footing.

use std::convert::identity;
use std::iter::once;
use std::sync::Arc;
use std::task::{Poll, ready};

use allcomm_reduce::AddressList;
use allcomm_shm::{Header, Segment, Verdict};
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use super::agreement::pairs::PairAgreement;
use super::agreement::payloads::{MergedPiece, Payloads};
use super::network::Network;
use super::transfers::Among;
use super::two_level::TwoLevel;
use crate::model::stages::{self, NodeCounts, WORTH_A_TRANSFER};
use crate::model::topology::Topology;
use crate::progress::waits::waiter::{Waiter, waited};
use crate::transport::comm::Comm;

/// One rank's state for the `mpi` route.
#[derive(Debug)]
pub(super) struct Flat {
    agreement: PairAgreement,
    /// It is `None` before the route is set up, when only headers travel.
    pub network: Option<Network>,
    /// The algorithms for nodes, with each rank as a node of its own. They serve the calls that would otherwise take a
    /// message for each rank, and the first of those makes this.
    two_level: Option<Box<TwoLevel>>,
    sources: AddressList,
}

impl Flat {
    pub fn new(comm: &Comm, network: Option<Network>) -> Self {
        Self {
            agreement: PairAgreement::of_ranks(comm),
            network,
            two_level: None,
            sources: AddressList::default(),
        }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.network.as_ref().map_or(0, Network::scratch_bytes)
    }

    /// Compares `header` with the other ranks', if there is one, and runs `plan` unless they differ.
    ///
    /// # Safety
    /// `plan` is valid, and matches those of ranks with the same header. Without a header it matches all ranks'.
    pub unsafe fn run(
        &mut self,
        header: Option<&Header>,
        plan: &Plan,
        waiter: &mut Waiter,
    ) -> Result<Verdict> {
        if let Some(header) = header {
            if let Some(payloads) = Self::payloads(plan, waiter.member().settings.reproducible) {
                // SAFETY: the caller's plan is valid and matches the others', and these are its payloads.
                return unsafe {
                    self.begin_short(header, plan, payloads);
                    waited(self.poll_short(plan, payloads, waiter))
                };
            }
            self.agreement.begin(header);
            let verdict = waited(self.agreement.poll_exchange(Payloads::NONE, waiter))?;
            if verdict == Verdict::Differed {
                return Ok(verdict);
            }
        }
        // SAFETY: the caller's plan is valid, and the headers or else the caller vouch that all ranks' match.
        unsafe { self.run_agreed(plan, waiter) }?;
        Ok(Verdict::Agreed)
    }

    /// The payloads of `plan`, if it is a short call, which piggybacks on the agreement.
    #[inline]
    pub fn payloads(plan: &Plan, reproducible: bool) -> Option<Payloads> {
        Payloads::of(plan, WORTH_A_TRANSFER, identity, reproducible)
    }

    /// Begins a short call.
    ///
    /// # Safety
    /// `plan` is valid, and has these `payloads`.
    #[inline]
    pub unsafe fn begin_short(&mut self, header: &Header, plan: &Plan, payloads: Payloads) {
        self.agreement.begin(header);
        // SAFETY: the caller's plan is valid and has these payloads, for which the buffer has room.
        unsafe { payloads.pack(plan, self.agreement.buffer()) };
    }

    /// Goes on with a short call.
    ///
    /// # Safety
    /// The call was [begun](Self::begin_short) with this `plan` and these `payloads`, and has not yet been ready. The plan
    /// is still valid, and matches those of ranks with the same header.
    #[inline]
    pub unsafe fn poll_short(
        &mut self,
        plan: &Plan,
        payloads: Payloads,
        waiter: &mut Waiter,
    ) -> Poll<Result<Verdict>> {
        let verdict = ready!(self.agreement.poll_exchange(payloads, waiter))?;
        if verdict == Verdict::Agreed {
            let span = payloads.span(&(0..plan.size));
            let whole = MergedPiece { span, address: self.agreement.buffer() };
            // SAFETY: the ranks have agreed, so the buffer now has all their payloads.
            unsafe { payloads.deliver(plan, once(whole), identity, &mut self.sources) };
        }
        Poll::Ready(Ok(verdict))
    }

    /// Runs a call that is too long to piggyback.
    ///
    /// # Safety
    /// `plan` is valid, and all ranks pass matching ones.
    unsafe fn run_agreed(&mut self, plan: &Plan, waiter: &mut Waiter) -> Result<()> {
        let network = self.network.as_mut().expect("the route is set up");
        // SAFETY: the caller's plan is valid and matches the others'.
        if unsafe { network.run_in_mpi(plan, waiter) }? {
            return Ok(());
        }
        let settings = &waiter.member().settings;
        let counts = NodeCounts { nodes: plan.size, fullest: 1 };
        let Some(stages) = stages::choose(plan, counts, settings.reproducible) else {
            // SAFETY: the caller's plan is valid and matches the others'.
            return unsafe { network.run(plan, Among::AllRanks, waiter) };
        };
        let two_level = match &mut self.two_level {
            Some(two_level) => two_level,
            None => {
                let topology = Arc::new(Topology::new(plan.rank, 0..plan.size as u32));
                let area = Segment::private(stages::AREA)?;
                self.two_level.insert(Box::new(TwoLevel::new(topology, None, area, settings)))
            }
        };
        // SAFETY: the caller's plan is valid and matches the others', and the stages were chosen for it.
        unsafe { two_level.run(stages, plan, network, waiter) }
    }
}
