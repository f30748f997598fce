//! Picking a communicator's device route, and setting it up.
//!
//! The rule is in `model/route.rs`, and uses only facts that are the same on all ranks. If a route's set-up is refused, that
//! becomes one more fact, and the rule is asked again.

use std::collections::HashMap;

use allcomm_device::Device;
use allcomm_types::Result;

use super::interface::DeviceBackend;
use super::ipc::IpcRoute;
use super::ipc_nccl::IpcNcclRoute;
use super::nccl::NcclRoute;
use super::peer::PeerRoute;
use super::staged::StagedRoute;
use crate::backend::device::nccl::library;
use crate::backend::device::shared::slabs::PeersOn;
use crate::backend::device::streams::launch_order::await_earlier_launches;
use crate::backend::host::routes::Host;
use crate::model::outcome::{Outcome, Stop};
use crate::model::route::{self, Choice, DeviceFacts, Route};
use crate::model::topology::Topology;
use crate::progress::team::Team;
use crate::sys::output::warn_once;

/// Which ranks share a GPU.
pub(crate) struct GpuSurvey {
    /// The ranks grouped by GPU. Each of this topology's nodes is a GPU.
    by_gpu: Topology,
    /// The number of different GPUs. That is less than the number of groups only where containers or namespaces put one GPU
    /// on several nodes.
    pub gpus: usize,
}

impl GpuSurvey {
    pub fn most_on_one_gpu(&self) -> usize {
        self.by_gpu.node_sizes().max().unwrap_or(1)
    }
}

/// Collective. Finds out which ranks share a GPU.
pub(crate) fn survey(team: Team, device: &Device) -> Result<GpuSurvey> {
    let member = team.member;
    // A setting can have one GPU count as several.
    let share = member.settings.ranks_per_gpu.map_or(0, |ranks| member.job.rank / ranks.max(1));
    let mut gpu_of = team.all_gather([u128::from_ne_bytes(device.uuid()), share as u128])?;
    let mut first_ranks = HashMap::new();
    let labels = (0..gpu_of.len()).map(|rank| {
        *first_ranks.entry((member.topology.node_of(rank), gpu_of[rank])).or_insert(rank as u32)
    });
    let by_gpu = Topology::new(team.comm().rank, labels);
    gpu_of.sort_unstable();
    gpu_of.dedup();
    Ok(GpuSurvey { by_gpu, gpus: gpu_of.len() })
}

/// A route that has been set up.
pub(crate) struct Chosen {
    pub choice: Choice,
    pub backend: Box<dyn DeviceBackend>,
    /// See [`route::kernels_wait_unaided`].
    pub kernels_wait_unaided: bool,
}

/// Collective. Sets up the best route that works.
pub(crate) fn choose(
    team: Team,
    host: &Host,
    device: &Device,
    survey: &GpuSurvey,
) -> Outcome<Chosen> {
    let member = team.member;
    let comm = team.comm();
    let mut facts = DeviceFacts {
        wanted: member.settings.device_route,
        ranks: comm.size(),
        gpus: survey.gpus,
        fullest: survey.most_on_one_gpu(),
        nodes: member.topology.nodes(),
        are_threads: comm.ranks_are_threads(),
        reproducible: member.settings.reproducible,
        failures: Vec::new(),
        has_nccl: false,
    };
    loop {
        let choice = route::for_devices(&facts).map_err(Stop::Refused)?;
        let kernels_wait_unaided = route::kernels_wait_unaided(choice.route, &facts);
        if kernels_wait_unaided {
            // Setting up launches kernels that wait for the other ranks, so it needs the call's place in the order.
            await_earlier_launches(team)?;
        }
        match set_up(choice.route, team, host, device, survey) {
            Ok(backend) => {
                if comm.rank == 0
                    && comm.size() > 1
                    && !facts.failures.is_empty()
                    && survey.gpus > 1
                {
                    warn_once!(
                        "device arrays will pass through host memory, which is slower: {}. To choose that without this \
                         warning, set ALLCOMM_DEVICE_ROUTE=staged",
                        choice.why
                    );
                }
                return Ok(Chosen { choice, backend, kernels_wait_unaided });
            }
            // Nothing is left to try after `staged`.
            Err(SetUpFailure { route, stop: Stop::Refused(error) }) if route != Route::Staged => {
                if route == Route::Nccl {
                    let is_installed = library::is_installed(&member.settings);
                    facts.has_nccl = team.first_where(is_installed)?.is_some();
                }
                facts.failures.push((route, error.to_string()));
            }
            Err(failure) => return Err(failure.stop),
        }
    }
}

/// Why a route could not be set up.
struct SetUpFailure {
    /// The route that is at fault. NCCL's part of `ipc+nccl` counts as `nccl`.
    route: Route,
    stop: Stop,
}

/// Collective. This is the only match on the routes.
fn set_up(
    route: Route,
    team: Team,
    host: &Host,
    device: &Device,
    survey: &GpuSurvey,
) -> Result<Box<dyn DeviceBackend>, SetUpFailure> {
    let blame = |route| move |stop| SetUpFailure { route, stop };
    let peers_on = if survey.gpus == 1 { PeersOn::OneGpu } else { PeersOn::SeveralGpus };
    Ok(match route {
        Route::Nccl => Box::new(NcclRoute::set_up(team, device).map_err(blame(route))?),
        Route::Peer => Box::new(PeerRoute::set_up(team, device, peers_on).map_err(blame(route))?),
        Route::Ipc => Box::new(IpcRoute::set_up(team, device).map_err(blame(route))?),
        Route::IpcNccl => {
            let by_gpu = survey.by_gpu.clone();
            let unconnected = IpcNcclRoute::set_up(team, device, by_gpu).map_err(blame(route))?;
            Box::new(unconnected.connect(team).map_err(blame(Route::Nccl))?)
        }
        Route::Staged => Box::new(StagedRoute::set_up(team, host, device).map_err(blame(route))?),
        Route::Shm | Route::Mpi | Route::ShmMpi => unreachable!("{route} is for host arrays"),
    })
}
