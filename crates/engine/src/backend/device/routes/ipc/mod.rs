//! The `ipc` route, for ranks that all share one GPU.
//!
//! Processes take turns on a GPU, so the fewer touch it the better. The route has three algorithms:
//!
//! - A blocking call is done by rank 0 alone, on the others' mapped arrays ([`leader`]).
//! - If it is short, and some rank's array can't be mapped, it is left to the `staged` route's pipeline.
//! - An enqueued call can't wait for rank 0's host, so it takes the `peer` route's algorithms.

mod descriptors;
mod kernels;
mod leader;

use std::sync::Arc;

use allcomm_device::Device;
use allcomm_fallback::Stager;
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use super::host_rounds::HostRounds;
use super::interface::{DeviceBackend, DeviceCall, StreamCall};
use super::peer::PeerRoute;
use super::staged::set_up_stager;
use crate::backend::device::pairs::PairPath;
use crate::backend::device::shared::slabs::{Closing, PeersOn, Slabs};
use crate::backend::device::streams::turn::Turn;
use crate::backend::host::routes::Host;
use crate::model::outcome::{Outcome, Stop};
use crate::model::route::Route;
use crate::progress::team::Team;
use leader::{LeaderCalls, Served};

#[derive(Debug)]
pub(super) struct IpcRoute {
    blocking_calls: LeaderCalls,
    /// It is set up at the first enqueued call, or the first exchange of a halo.
    enqueued_calls: Option<PeerRoute>,
    /// It is set up at the first call that is left to it.
    stager: Option<Stager>,
}

impl IpcRoute {
    /// Collective.
    pub fn set_up(team: Team, device: &Device) -> Outcome<Self> {
        let blocking_calls = LeaderCalls::set_up(team, device)?;
        Ok(Self { blocking_calls, enqueued_calls: None, stager: None })
    }

    /// Collective.
    fn set_up_enqueued_calls(&mut self, team: Team, device: &Device) -> Outcome<()> {
        if self.enqueued_calls.is_none() {
            self.enqueued_calls = Some(PeerRoute::set_up(team, device, PeersOn::OneGpu)?);
        }
        Ok(())
    }

    /// Runs a call for which all ranks wait, and returns the route that it took.
    ///
    /// # Safety
    /// `plan` is valid, no work on the buffers that it uses is pending, and all ranks pass matching plans.
    unsafe fn run_blocking(
        &mut self,
        team: Team,
        host: &mut Host,
        device: &Device,
        plan: &Plan,
    ) -> Outcome<Route> {
        let mut rounds = HostRounds::new(team, host);
        // SAFETY: the caller has valid and matching plans, on whose buffers no work is pending.
        while unsafe { self.blocking_calls.run(plan, &mut rounds) }? == Served::LeftToStager {
            let stager = match &mut self.stager {
                Some(stager) => stager,
                None => match set_up_stager(team, rounds.host(), device) {
                    Ok(stager) => self.stager.insert(stager),
                    Err(Stop::Refused(_)) => {
                        self.blocking_calls.stop_staging();
                        continue;
                    }
                    Err(broken) => return Err(broken),
                },
            };
            // SAFETY: the plans are valid and matching, no work on their buffers is pending, and the ranks have just met on the host.
            unsafe { stager.run(plan, &mut rounds) }?;
            return Ok(Route::Staged);
        }
        Ok(Route::Ipc)
    }
}

impl DeviceBackend for IpcRoute {
    fn make_ready(&mut self, team: Team, device: &Device, call: &DeviceCall) -> Outcome<()> {
        if call.all_ranks_wait { Ok(()) } else { self.set_up_enqueued_calls(team, device) }
    }

    fn drives_blocking_calls(&self) -> bool {
        true
    }

    unsafe fn run_from_host(
        &mut self,
        team: Team,
        host: &mut Host,
        device: &Device,
        call: &DeviceCall,
    ) -> Outcome<Option<Route>> {
        if !call.all_ranks_wait {
            return Ok(None);
        }
        // SAFETY: the caller has valid and matching plans, whose arrays keep their streams alive, and `prepare` has drained
        // those. A rank that gets the identity receives nothing, so the run doesn't use its destination.
        let route = unsafe {
            call.fill_identity_during(device, || self.run_blocking(team, host, device, call.plan))
        }?;
        Ok(Some(route))
    }

    unsafe fn enqueue(
        &mut self,
        turn: &mut Turn,
        host: &mut Host,
        work: &StreamCall,
    ) -> Result<()> {
        let peer = self.enqueued_calls.as_mut().expect("the route has been made ready");
        // SAFETY: the caller keeps the arrays until the work is over, and has matching plans.
        unsafe { peer.enqueue(turn, host, work) }
    }

    fn set_up_pairs(&mut self, team: Team, device: &Device) -> Outcome<()> {
        self.set_up_enqueued_calls(team, device)
    }

    fn pair_path(&self) -> PairPath<'_> {
        self.enqueued_calls.as_ref().expect("pairs have been set up").pair_path()
    }

    fn slabs(&self) -> Option<&Arc<Slabs>> {
        self.enqueued_calls.as_ref()?.slabs()
    }

    fn other_scratch_bytes(&self) -> usize {
        self.blocking_calls.scratch_bytes() + self.stager.as_ref().map_or(0, Stager::scratch_bytes)
    }

    fn release(&mut self, closing: Closing) {
        self.blocking_calls.unmap(closing);
    }
}
