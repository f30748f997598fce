//! Which routes a job has, and how many cases each can afford.

use std::collections::HashSet;
use std::fmt;

use allcomm::{Config, DeviceRoute, HostRoute, Result, Route};

use super::pass::Pass;
use super::table::Table;
use super::{Scope, plain};

/// A rank's share of a tiny chunk, in bytes: two cache lines, so that it can be cut.
const TINY_SHARE: usize = 128;

/// A route to check. The host's matters to device arrays too: `staged` exchanges through it.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub host: Route,
    pub device: Option<Route>,
}

impl Target {
    /// Overrides the routes of `base` and of the environment.
    pub fn config(self, base: &Config) -> Config {
        let host = if self.host == Route::Mpi { HostRoute::Mpi } else { HostRoute::Auto };
        let device = match self.device {
            None => DeviceRoute::Auto,
            Some(Route::Nccl) => DeviceRoute::Nccl,
            Some(Route::Ipc) => DeviceRoute::Ipc,
            Some(_) => DeviceRoute::Staged,
        };
        // The refused cases need the check on.
        base.clone().host_route(host).device_route(device).checked()
    }

    /// The route that does the arithmetic.
    pub fn reducer(self) -> Route {
        self.device.filter(|&route| route != Route::Staged).unwrap_or(self.host)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.device {
            None => write!(f, "host {}", self.host),
            Some(Route::Staged) => write!(f, "device staged over {}", self.host),
            Some(route) => write!(f, "device {route}"),
        }
    }
}

/// But for the rank and the wording of a reason, this is the same on all ranks.
#[derive(Debug)]
pub struct Job {
    pub rank: usize,
    pub ranks: usize,
    pub nodes: usize,
    /// The route that host arrays take by default.
    auto: Route,
    /// Why some rank has no GPU.
    no_gpu: Option<String>,
    shares_gpus: bool,
    /// Also true if the ranks have no GPU, so that `ipc` is then reported as skipped.
    has_one_gpu: bool,
    /// Whether NCCL would see two ranks on one GPU of one host.
    nccl_refuses: bool,
}

impl Job {
    /// All ranks call it together. It opens no GPU unless `scope` needs one.
    pub fn survey(base: &Config, scope: Scope) -> Result<Self> {
        let config = base.clone().host_route(HostRoute::Auto).device_route(DeviceRoute::Auto);
        let world = allcomm::init_with(config)?;
        world.barrier()?;
        let mut job = Self {
            rank: world.rank(),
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
            let lacking = plain::first_to_deny(uuid.is_ok());
            job.no_gpu = match &uuid {
                Err(error) => Some(error.to_string()),
                Ok(_) => lacking.map(|rank| format!("rank {rank} has no GPU")),
            };
            let repeats =
                |mine| HashSet::<u64>::from_iter(plain::all_gather(mine)).len() < job.ranks;
            let (uuid, host) = (uuid.ok(), std::env::var_os("NCCL_HOSTID"));
            job.shares_gpus = repeats(plain::digest(uuid));
            job.has_one_gpu =
                plain::all_gather(plain::digest(uuid)).windows(2).all(|it| it[0] == it[1]);
            job.nccl_refuses = repeats(plain::digest((uuid, host)));
        }
        Ok(job)
    }

    pub fn targets(&self, scope: Scope) -> Vec<Target> {
        let shared = if self.nodes == 1 { Route::Shm } else { Route::ShmMpi };
        let (staged, nccl) = (Some(Route::Staged), Some(Route::Nccl));
        let table = [
            (scope.host, shared, None),
            (scope.host, Route::Mpi, None),
            (scope.staged && self.auto != Route::Mpi, shared, staged),
            (scope.staged, Route::Mpi, staged),
            (scope.ipc && self.has_one_gpu && self.nodes == 1, self.auto, Some(Route::Ipc)),
            (scope.nccl, self.auto, nccl),
        ];
        table
            .into_iter()
            .filter(|row| row.0)
            .map(|(_, host, device)| Target { host, device })
            .collect()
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

    pub fn passes(&self, target: Target, quick: bool) -> Vec<Pass> {
        // Cases with tiny and with default chunks. On a GPU that ranks share, any operation waits
        // about 0.6 ms for its turn, and a call of NCCL's takes 12 ms or more.
        let (tiny, default) = match target.device {
            // The whole table: 550 rows at 32 lengths.
            None => (550 * 32, 150),
            Some(Route::Nccl) if self.shares_gpus => (550, 40),
            Some(_) if self.shares_gpus => (550, 60),
            Some(_) => (1200, 100),
        };
        // Shared memory and `ipc` fold in rank order in either mode.
        let modes: &[bool] = if matches!(target.reducer(), Route::Shm | Route::Ipc) {
            &[false]
        } else {
            &[false, true]
        };
        let mut passes = Vec::new();
        for &reproducible in modes {
            for (chunk, cases) in [(Some(TINY_SHARE * self.ranks), tiny), (None, default)] {
                // The second mode changes only which code folds, so a third of the cases will do.
                let divisor = if reproducible { 3 } else { 1 } * if quick { 10 } else { 1 };
                let table = Table {
                    ranks: self.ranks,
                    chunk,
                    on_host: target.device.is_none(),
                    only_folds: reproducible,
                    budget: usize::div_ceil(cases, divisor),
                    seed: plain::digest((target.host, target.device, chunk, reproducible)),
                };
                passes.push(Pass { target, reproducible, table });
            }
        }
        passes
    }
}
