//! Which routes a job has, and why it lacks the others.

use std::collections::HashSet;

use allcomm::{Communicator, Config, DeviceRoute, HostRoute, Result, Route};
use allcomm_device::kernel::MAX_LISTED;

use super::digest::digest;
use super::scope::Scope;
use super::target::Target;
use crate::job::Job;

/// But for the wording of a reason, this is the same on all ranks.
#[derive(Debug)]
pub struct Survey {
    pub ranks: usize,
    pub nodes: usize,
    /// The route that host arrays take by default.
    auto: Route,
    /// Why some rank has no GPU.
    no_gpu: Option<String>,
    pub shares_gpus: bool,
    /// Also true if the ranks have no GPU, so that `ipc` is then reported as skipped.
    pub has_one_gpu: bool,
    /// Whether NCCL would see two ranks on one GPU of one host.
    nccl_refuses: bool,
}

impl Survey {
    /// All processes call it together. It opens no GPU unless `scope` needs one.
    pub fn new(base: &Config, scope: Scope) -> Result<Self> {
        let config = base.clone().host_route(HostRoute::Auto).device_route(DeviceRoute::Auto);
        scope.ranks.run(config, |job, world| Self::of_rank(job, &world, scope))
    }

    fn of_rank(job: &Job, world: &Communicator, scope: Scope) -> Result<Self> {
        world.barrier()?;
        let mut survey = Self {
            ranks: world.size(),
            nodes: world.node_count(),
            auto: world.stats().last_route().expect("the barrier took a route"),
            no_gpu: None,
            shares_gpus: false,
            has_one_gpu: false,
            nccl_refuses: false,
        };
        if scope.staged || scope.ipc || scope.nccl {
            let uuid = world.device().map(|device| device.uuid());
            let lacking = job.first_to_deny(uuid.is_ok());
            survey.no_gpu = match &uuid {
                Err(error) => Some(error.to_string()),
                Ok(_) => lacking.map(|rank| format!("rank {rank} has no GPU")),
            };
            let repeats =
                |mine| HashSet::<u64>::from_iter(job.all_gather(mine)).len() < survey.ranks;
            let uuid = uuid.ok();
            let host = std::env::var_os("NCCL_HOSTID");
            survey.shares_gpus = repeats(digest(uuid));
            survey.has_one_gpu = job.all_gather(digest(uuid)).windows(2).all(|it| it[0] == it[1]);
            survey.nccl_refuses = repeats(digest((uuid, host)));
        }
        Ok(survey)
    }

    pub fn targets(&self, scope: Scope) -> Vec<Target> {
        let shared = if self.nodes == 1 { Route::Shm } else { Route::ShmMpi };
        let staged = Some(Route::Staged);
        let nccl = Some(Route::Nccl);
        let table = [
            (scope.host, shared, None),
            (scope.host, Route::Mpi, None),
            (scope.staged && self.auto != Route::Mpi, shared, staged),
            (scope.staged, Route::Mpi, staged),
            (scope.ipc && self.has_one_gpu && self.nodes == 1, self.auto, Some(Route::Ipc)),
            (scope.nccl, self.auto, nccl),
        ];
        let are_threads = scope.ranks.threads.is_some();
        let has_gpus = self.no_gpu.is_none();
        let suits_peer = scope.ipc && has_gpus && self.nodes == 1 && self.ranks <= MAX_LISTED;
        let in_two_levels = scope.nccl && has_gpus && self.shares_gpus && self.ranks <= MAX_LISTED;
        let splits_one_gpu = self.has_one_gpu && self.ranks > 2 && !self.nccl_refuses;
        let where_they_suit = [
            (suits_peer && (are_threads || !self.shares_gpus), Route::Peer, None),
            (suits_peer && are_threads && self.shares_gpus, Route::Peer, Some(1)),
            (in_two_levels, Route::IpcNccl, splits_one_gpu.then_some(2)),
        ];
        let table =
            table.map(|(runs, host, device)| (runs, Target { host, device, ranks_per_gpu: None }));
        let more = where_they_suit.map(|(runs, route, ranks_per_gpu)| {
            (runs, Target { host: self.auto, device: Some(route), ranks_per_gpu })
        });
        table.into_iter().chain(more).filter(|row| row.0).map(|row| row.1).collect()
    }

    /// Whether `target` is one that the job would use, or fall back to, unasked.
    pub fn is_essential(&self, target: Target) -> bool {
        match target.device {
            Some(Route::Peer) => self.has_one_gpu,
            Some(Route::IpcNccl) => !self.has_one_gpu || target.ranks_per_gpu.is_some(),
            route => route.is_some(),
        }
    }

    /// Why `target` can't run, as far as that is known without trying.
    pub fn obstacle(&self, target: Target) -> Option<String> {
        match target.device {
            None if target.host != Route::Mpi && self.auto == Route::Mpi => {
                Some("this job uses no shared memory; `allcomm info` says why".into())
            }
            None => None,
            Some(Route::Nccl) if self.no_gpu.is_none() && self.nccl_refuses => Some(
                "ranks share a GPU, which NCCL refuses unless NCCL_HOSTID differs by rank".into(),
            ),
            Some(_) => self.no_gpu.clone(),
        }
    }
}
