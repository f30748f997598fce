//! Which routes a job has, and why it lacks the others.

use std::collections::HashSet;
use std::env;

use allcomm::{Communicator, Config, DeviceRoute, HostRoute, Result, Route};
use allcomm_device::kernel::MAX_LISTED;

use super::digest::digest;
use super::scope::Scope;
use super::target::Target;
use crate::job::Job;

/// The facts about a job that decide its routes. They are the same on all ranks, but for the wording
/// of a reason and for who has rank 0.
#[derive(Debug)]
pub struct Survey {
    pub ranks: usize,
    pub nodes: usize,
    /// Whether this process has rank 0.
    pub has_first_rank: bool,
    /// The route that host arrays take by default.
    auto: Route,
    /// Why some rank has no GPU.
    no_gpu: Option<String>,
    pub shares_gpus: bool,
    /// Whether all ranks have the same GPU. It is also true if they have none, so that `ipc` is
    /// then reported as skipped.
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
            has_first_rank: job.rank == 0,
            auto: world.stats().last_route().expect("the barrier took a route"),
            no_gpu: None,
            shares_gpus: false,
            has_one_gpu: false,
            nccl_refuses: false,
        };
        if scope.staged || scope.ipc || scope.nccl {
            survey.add_gpus(job, world);
        }
        Ok(survey)
    }

    fn add_gpus(&mut self, job: &Job, world: &Communicator) {
        let uuid = world.device().map(|device| device.uuid());
        let first_without = job.first_to_deny(uuid.is_ok());
        self.no_gpu = match &uuid {
            Err(error) => Some(error.to_string()),
            Ok(_) => first_without.map(|rank| format!("rank {rank} has no GPU")),
        };
        let count_distinct = |own: u64| HashSet::<u64>::from_iter(job.all_gather(own)).len();
        let uuid = uuid.ok();
        let gpus = count_distinct(digest(uuid));
        let gpus_for_nccl = count_distinct(digest((uuid, env::var_os("NCCL_HOSTID"))));
        self.shares_gpus = gpus < self.ranks;
        self.has_one_gpu = gpus == 1;
        self.nccl_refuses = gpus_for_nccl < self.ranks;
    }

    /// Returns the routes in `scope`. The usual ones are listed even if they can't run, so that the
    /// report says why. The others are listed only where they suit the job.
    pub fn targets(&self, scope: Scope) -> Vec<Target> {
        let is_on_one_node = self.nodes == 1;
        let shared_memory = if is_on_one_node { Route::Shm } else { Route::ShmMpi };
        let device = |route| Target::on_device(route, self.auto);
        let mut targets = Vec::new();
        if scope.host {
            targets.push(Target::on_host(shared_memory));
            targets.push(Target::on_host(Route::Mpi));
        }
        if scope.staged {
            if self.auto != Route::Mpi {
                targets.push(Target::on_device(Route::Staged, shared_memory));
            }
            targets.push(Target::on_device(Route::Staged, Route::Mpi));
        }
        if scope.ipc && self.has_one_gpu && is_on_one_node {
            targets.push(device(Route::Ipc));
        }
        if scope.nccl {
            targets.push(device(Route::Nccl));
        }
        if self.no_gpu.is_some() || self.ranks > MAX_LISTED {
            return targets;
        }
        if scope.ipc && is_on_one_node {
            if scope.ranks.are_threads() || !self.shares_gpus {
                targets.push(device(Route::Peer));
            }
            if scope.ranks.are_threads() && self.shares_gpus {
                targets.push(device(Route::Peer).with_ranks_per_gpu(1));
            }
        }
        if scope.nccl && self.shares_gpus {
            // On one GPU, NCCL has a part to play only if the ranks act as if there were several.
            if self.has_one_gpu && self.ranks > 2 && !self.nccl_refuses {
                targets.push(device(Route::IpcNccl).with_ranks_per_gpu(2));
            } else {
                targets.push(device(Route::IpcNccl));
            }
        }
        targets
    }

    /// Tells whether `target` is one that the job would use, or fall back to, unasked.
    pub fn is_essential(&self, target: Target) -> bool {
        match target.device {
            Some(Route::Peer) => self.has_one_gpu,
            Some(Route::IpcNccl) => !self.has_one_gpu || target.ranks_per_gpu.is_some(),
            route => route.is_some(),
        }
    }

    /// Returns why `target` can't run, as far as that is known without trying.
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
