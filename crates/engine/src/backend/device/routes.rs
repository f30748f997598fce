//! Making a communicator's device route, and running a call on it.

use std::sync::Arc;

use allcomm_device::Device;
use allcomm_fallback::Stager;
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use super::enqueued::Enqueued;
use super::ipc::Ipc;
use super::nccl::Nccl;
use super::staged::{self, Rounds};
use crate::backend::host::routes::Host;
use crate::model::describe::DeviceArrays;
use crate::model::outcome::{Outcome, Stop};
use crate::model::route::{self, Choice, DeviceFacts, Route};
use crate::progress::team::Team;

#[derive(Debug)]
pub(crate) struct Devices {
    pub choice: Choice,
    /// The number of different GPUs that the ranks use.
    pub gpus: usize,
    backend: DeviceBackend,
}

#[derive(Debug)]
enum DeviceBackend {
    Nccl(Nccl),
    Ipc(Ipc),
    Staged(Stager),
}

impl Devices {
    /// Once all ranks are known to have a GPU.
    pub fn set_up(team: Team, host: &Host, device: &Device) -> Outcome<Self> {
        let mut uuids = team.all_gather(device.uuid())?;
        uuids.sort_unstable();
        uuids.dedup();
        let (wanted, nodes) = (team.member.settings.device_route, team.member.topology.nodes());
        let mut facts = DeviceFacts {
            wanted,
            ranks: team.comm().size(),
            gpus: uuids.len(),
            nodes,
            failure: None,
        };
        loop {
            let choice = route::for_devices(&facts).map_err(Stop::Refused)?;
            let backend = match choice.route {
                Route::Nccl => Nccl::set_up(team, device).map(DeviceBackend::Nccl),
                Route::Ipc => Ipc::set_up(team, device).map(DeviceBackend::Ipc),
                _ => Ok(DeviceBackend::Staged(staged::set_up(team, host, device)?)),
            };
            match backend {
                Err(Stop::Refused(error)) => facts.failure = Some(error.to_string()),
                backend => return Ok(Self { choice, gpus: facts.gpus, backend: backend? }),
            }
        }
    }

    /// Lets go of the other ranks' memory, before this one leaves.
    pub fn unmap(&mut self, orderly: bool) {
        if let DeviceBackend::Ipc(ipc) = &mut self.backend {
            ipc.unmap(orderly);
        }
    }

    /// The work that calls have left in streams, if any have.
    pub fn enqueued(&self) -> Option<Arc<Enqueued>> {
        if let DeviceBackend::Nccl(nccl) = &self.backend { nccl.enqueued.clone() } else { None }
    }

    pub fn scratch_bytes(&self) -> usize {
        match &self.backend {
            DeviceBackend::Ipc(ipc) => ipc.scratch_bytes(),
            DeviceBackend::Nccl(nccl) => nccl.scratch_bytes(),
            DeviceBackend::Staged(stager) => stager.scratch_bytes(),
        }
    }

    /// # Safety
    /// `plan` is valid, all ranks pass matching ones, and [`prepare`] has accepted `arrays`.
    pub unsafe fn run(
        &mut self,
        team: Team,
        host: &mut Host,
        plan: &Plan,
        arrays: DeviceArrays,
    ) -> Outcome<Route> {
        let mut rounds = Rounds { host, waiter: team.waiter() };
        // SAFETY: the caller's promise. The agreement was the barrier that the stager needs.
        unsafe {
            match &mut self.backend {
                DeviceBackend::Nccl(nccl) => nccl.run(team, plan, arrays)?,
                DeviceBackend::Ipc(ipc) => ipc.run(plan, &mut rounds)?,
                DeviceBackend::Staged(stager) => stager.run(plan, &mut rounds)?,
            }
        }
        Ok(self.choice.route)
    }
}

/// This rank's part before the agreement, so that its failures join it: waits for the streams of arrays on
/// its `device`, unless the route runs on them.
pub(crate) fn prepare(
    devices: Option<&Devices>,
    device: &Device,
    arrays: DeviceArrays,
) -> Result<()> {
    if devices.is_some_and(|devices| devices.choice.route == Route::Nccl) {
        return Ok(());
    }
    let [from, to] = arrays.streams;
    // SAFETY: the buffers are borrowed for the call, and keep their streams alive.
    unsafe {
        device.driver().synchronize_stream(from)?;
        if to == from { Ok(()) } else { device.driver().synchronize_stream(to) }
    }
}
