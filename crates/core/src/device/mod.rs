//! Step 4 of a call on device arrays. The ranks have agreed, on the host, before any of this runs.
//!
//! A communicator makes its device route at its first device call, so a program that never passes
//! a device array never loads CUDA.

mod enqueued;
mod ipc;
mod nccl;
mod staged;

use allcomm_device::Device;
use allcomm_fallback::Stager;
use allcomm_types::{Error, Result};

use crate::config::{DeviceRoute, Settings};
use crate::describe::OnDevice;
use crate::engine::{Outcome, Stop};
use crate::host::Host;
use crate::link::Waiter;
use crate::mpi::Comm;
use crate::route::{self, Choice, DeviceFacts, Route};
use allcomm_types::plan::Plan;
use ipc::Ipc;
pub(crate) use ipc::MAX_RANKS as IPC_RANKS;
use nccl::Nccl;
pub(crate) use nccl::version as nccl_version;

#[derive(Debug)]
pub(crate) struct Devices {
    pub choice: Choice,
    /// The number of different GPUs that the ranks use.
    pub gpus: usize,
    engine: DeviceEngine,
}

#[derive(Debug)]
enum DeviceEngine {
    Nccl(Nccl),
    Ipc(Ipc),
    Staged(Stager),
}

impl Devices {
    /// Collective over `comm`, once its ranks are known to be in the same call and to have a GPU.
    pub fn set_up(
        comm: &Comm,
        host: &Host,
        device: &Device,
        nodes: usize,
        settings: &Settings,
    ) -> Outcome<Self> {
        let mut uuids = comm.all_gather(&[device.uuid()])?;
        uuids.sort_unstable();
        uuids.dedup();
        let (wanted, ranks, gpus): (DeviceRoute, _, _) =
            (settings.device_route, comm.size(), uuids.len());
        let mut facts = DeviceFacts { wanted, ranks, gpus, nodes, failure: None };
        loop {
            let choice = route::for_devices(&facts).map_err(Stop::Refused)?;
            let engine = match choice.route {
                Route::Nccl => Nccl::set_up(comm, device, settings).map(DeviceEngine::Nccl),
                Route::Ipc => Ipc::set_up(comm, device, settings).map(DeviceEngine::Ipc),
                _ => Ok(DeviceEngine::Staged(staged::set_up(comm, host, device, settings)?)),
            };
            match engine {
                Err(Stop::Refused(error)) => facts.failure = Some(error.to_string()),
                engine => return Ok(Self { choice, gpus, engine: engine? }),
            }
        }
    }

    /// Lets go of the other ranks' memory, before this one leaves.
    pub fn hang_up(&mut self, orderly: bool) {
        if let DeviceEngine::Ipc(ipc) = &mut self.engine {
            ipc.hang_up(orderly);
        }
    }

    pub fn scratch_bytes(&self) -> usize {
        match &self.engine {
            DeviceEngine::Ipc(ipc) => ipc.scratch_bytes(),
            DeviceEngine::Nccl(nccl) => nccl.scratch_bytes(),
            DeviceEngine::Staged(stager) => stager.scratch_bytes(),
        }
    }

    /// # Safety
    /// `plan` is valid, all ranks pass matching ones, and [`prepare`] has accepted `arrays`.
    pub unsafe fn run(
        &mut self,
        comm: &Comm,
        host: &mut Host,
        plan: &Plan,
        arrays: OnDevice,
        waiter: &mut Waiter,
    ) -> Outcome<Route> {
        // SAFETY: the caller's promise. The agreement was the barrier that the stager needs.
        unsafe {
            match &mut self.engine {
                DeviceEngine::Nccl(nccl) => nccl.run(comm, plan, arrays, waiter)?,
                DeviceEngine::Ipc(ipc) => {
                    ipc.run(plan, &mut staged::Rounds { comm, host, waiter })?
                }
                DeviceEngine::Staged(stager) => {
                    stager.run(plan, &mut staged::Rounds { comm, host, waiter })?
                }
            }
        }
        Ok(self.choice.route)
    }
}

/// This rank's part before the agreement, so that its failures join it: checks the arrays' GPU, and
/// waits for their streams unless the route runs on them.
pub(crate) fn prepare(devices: Option<&Devices>, device: &Device, arrays: OnDevice) -> Result<()> {
    expect_own(device, arrays.ordinal)?;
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

/// Checks that an array on GPU `ordinal` is on this rank's `device`.
pub(crate) fn expect_own(device: &Device, ordinal: usize) -> Result<()> {
    if ordinal == device.ordinal() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the array is on GPU {ordinal}, but this rank uses GPU {}; allocate it on \
         Communicator::device, or choose the GPU with ALLCOMM_DEVICE",
        device.ordinal()
    )))
}
