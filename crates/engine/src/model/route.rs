//! Step 3 of a call: which route it takes. The choices are pure functions of facts that are equal on all ranks, so that
//! all ranks choose alike.

use std::fmt;

use allcomm_types::{Error, ErrorKind, Result};

use super::config::{DeviceRoute, HostRoute};

/// The most ranks that one of our kernels can serve.
pub(crate) const IPC_RANKS: usize = allcomm_device::kernel::MAX_LISTED;

/// The way that a call's data travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// Host arrays, through shared memory.
    Shm,
    /// Host arrays, through MPI, or between threads by the messages that stand in for it.
    Mpi,
    /// Host arrays, through shared memory inside each node and MPI between nodes.
    ShmMpi,
    /// Device arrays, through NCCL.
    Nccl,
    /// Device arrays, on the one GPU that all ranks share.
    Ipc,
    /// Device arrays, through pinned host memory.
    Staged,
    /// Device arrays, by kernels that meet each other on one GPU, or across those of a node.
    Peer,
    /// Device arrays, on each GPU that ranks share and through NCCL between the GPUs.
    IpcNccl,
}

impl Route {
    /// Every route.
    pub const ALL: &[Self] = &[
        Self::Shm,
        Self::Mpi,
        Self::ShmMpi,
        Self::Nccl,
        Self::Ipc,
        Self::Staged,
        Self::Peer,
        Self::IpcNccl,
    ];
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Shm => "shm",
            Self::Mpi => "mpi",
            Self::ShmMpi => "shm+mpi",
            Self::Nccl => "nccl",
            Self::Ipc => "ipc",
            Self::Staged => "staged",
            Self::Peer => "peer",
            Self::IpcNccl => "ipc+nccl",
        })
    }
}

/// A route, and why it was taken.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Choice {
    pub route: Route,
    pub why: String,
}

fn choose(route: Route, why: impl Into<String>) -> Result<Choice> {
    Ok(Choice { route, why: why.into() })
}

fn refuse(route: Route, why: &str) -> Result<Choice> {
    Err(Error::new(ErrorKind::Unavailable, format!("the {route} route was asked for, but {why}")))
}

/// What the choice of a route for host arrays depends on.
#[derive(Clone, Debug)]
pub(crate) struct HostFacts {
    pub wanted: HostRoute,
    pub ranks: usize,
    pub nodes: usize,
    /// Why shared memory could not be set up, once that has been tried.
    pub shm_failure: Option<String>,
}

/// The route that a communicator sets up for host arrays.
pub(crate) fn for_hosts(facts: &HostFacts) -> Result<Choice> {
    let &HostFacts { wanted, ranks, nodes, .. } = facts;
    let failure =
        facts.shm_failure.as_ref().map(|why| format!("shared memory can't be set up: {why}"));
    match wanted {
        HostRoute::Mpi => choose(Route::Mpi, "it was asked for"),
        HostRoute::Shm if nodes > 1 => {
            refuse(Route::Shm, &format!("the ranks are on {nodes} nodes"))
        }
        HostRoute::Shm => match failure {
            Some(why) => refuse(Route::Shm, &why),
            None => choose(Route::Shm, "it was asked for"),
        },
        HostRoute::Auto => match failure {
            Some(why) => choose(Route::Mpi, why),
            None if nodes == 1 => choose(Route::Shm, "all ranks are on one node"),
            None if nodes == ranks => choose(Route::Mpi, "no two ranks share a node"),
            None => choose(Route::ShmMpi, format!("{ranks} ranks share {nodes} nodes")),
        },
    }
}

/// What the choice of a route for device arrays depends on.
#[derive(Clone, Debug)]
pub(crate) struct DeviceFacts {
    pub wanted: DeviceRoute,
    pub ranks: usize,
    /// The number of different GPUs that the ranks use.
    pub gpus: usize,
    /// The most ranks on one GPU.
    pub fullest: usize,
    pub nodes: usize,
    pub are_threads: bool,
    pub reproducible: bool,
    /// The routes whose set-up has been tried, and why each failed. NCCL's part of `ipc+nccl` counts as `nccl`.
    pub failures: Vec<(Route, String)>,
    /// Whether any rank has a library of NCCL's. It is known only once NCCL has failed.
    pub has_nccl: bool,
}

impl DeviceFacts {
    /// Why `route` can't serve, if it can't.
    fn objection(&self, route: Route) -> Option<String> {
        if let Some(why) = self.failure_of(route) {
            return Some(why.into());
        }
        if route == Route::IpcNccl
            && let Some(why) = self.failure_of(Route::Nccl)
        {
            return Some(why.into());
        }
        let fits_one_kernel = self.nodes == 1 && self.ranks <= IPC_RANKS;
        let processes_share_a_gpu = self.fullest > 1 && !self.are_threads;
        let serves_only = |ranks: &str| {
            Some(format!("it serves up to {IPC_RANKS} ranks {ranks}, and {}", self.describe()))
        };
        match route {
            Route::Ipc if !fits_one_kernel || self.gpus > 1 => serves_only("on one GPU"),
            // Processes take turns on a GPU, and a kernel that waits would use up its process's turn.
            Route::Peer if !fits_one_kernel || processes_share_a_gpu => {
                serves_only("of one node, as threads or with a GPU each")
            }
            Route::IpcNccl if self.fullest > IPC_RANKS => serves_only("on each GPU"),
            Route::IpcNccl if self.reproducible => {
                Some("it folds on each GPU first, which is not reproducible".into())
            }
            _ => None,
        }
    }

    fn failure_of(&self, route: Route) -> Option<&str> {
        let (_, why) = self.failures.iter().find(|(failed, _)| *failed == route)?;
        Some(why)
    }

    fn describe(&self) -> String {
        format!("{} ranks on {} node(s) use {} GPU(s)", self.ranks, self.nodes, self.gpus)
    }
}

/// The route that a communicator sets up for device arrays. Each serves every call.
pub(crate) fn for_devices(facts: &DeviceFacts) -> Result<Choice> {
    let route = match facts.wanted {
        DeviceRoute::Auto => return fastest_for_devices(facts),
        DeviceRoute::Nccl => Route::Nccl,
        DeviceRoute::Peer => Route::Peer,
        DeviceRoute::Ipc => Route::Ipc,
        DeviceRoute::IpcNccl => Route::IpcNccl,
        DeviceRoute::Staged => Route::Staged,
    };
    match facts.objection(route) {
        Some(why) => refuse(route, &why),
        None => choose(route, "it was asked for"),
    }
}

/// Whether the kernels of `route` wait for other ranks' with no help from the host. The ranks must then launch them in one
/// order, and only a notice tells a rank that a peer has given up. Threads on `peer` launch no kernel that waits before its
/// peers', and see their failures in memory.
pub(crate) fn kernels_wait_unaided(route: Route, facts: &DeviceFacts) -> bool {
    match route {
        Route::Nccl | Route::IpcNccl => facts.ranks > 1,
        Route::Peer => facts.ranks > 1 && !facts.are_threads,
        _ => false,
    }
}

fn fastest_for_devices(facts: &DeviceFacts) -> Result<Choice> {
    // Whoever has installed NCCL expects its speed, and `staged` would hide the fault for the length of a job.
    if facts.has_nccl
        && facts.ranks > 1
        && let Some(why) = facts.failure_of(Route::Nccl)
    {
        let message = format!(
            "NCCL is installed, but doesn't work: {why}. NCCL_DEBUG=WARN may say more. To pass device arrays through \
             host memory instead, which is slower, set ALLCOMM_DEVICE_ROUTE=staged"
        );
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    let Choice { route, why } = match facts.gpus {
        gpus if gpus == facts.ranks => choose(Route::Nccl, "each rank has a GPU of its own"),
        1 if facts.are_threads => choose(Route::Peer, "all ranks are threads that share one GPU"),
        1 => choose(Route::Ipc, "all ranks share one GPU"),
        _ => choose(Route::IpcNccl, facts.describe()),
    }?;
    match facts.objection(route) {
        None => choose(route, why),
        Some(objection) => {
            choose(Route::Staged, format!("{why}, but {route} can't serve: {objection}"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_routes() {
        use HostRoute::*;
        let table = [
            // The columns are: wanted, ranks, nodes, whether shared memory works, and the route.
            (Auto, 1, 1, true, Some(Route::Shm)),
            (Auto, 8, 1, true, Some(Route::Shm)),
            (Auto, 8, 1, false, Some(Route::Mpi)),
            (Auto, 8, 3, true, Some(Route::ShmMpi)),
            (Auto, 8, 3, false, Some(Route::Mpi)),
            (Auto, 8, 8, true, Some(Route::Mpi)),
            (Mpi, 8, 1, true, Some(Route::Mpi)),
            (Shm, 8, 1, true, Some(Route::Shm)),
            (Shm, 8, 1, false, None),
            (Shm, 8, 2, true, None),
        ];
        for (wanted, ranks, nodes, works, expected) in table {
            let facts =
                HostFacts { wanted, ranks, nodes, shm_failure: (!works).then(|| "no".into()) };
            assert_eq!(for_hosts(&facts).ok().map(|choice| choice.route), expected, "{facts:?}");
        }
    }

    #[test]
    fn device_routes() {
        use DeviceRoute::*;
        let table = [
            // The columns are: wanted, ranks, GPUs, nodes, whether the ranks are threads, and the route if its set-up works.
            (Auto, 1, 1, 1, true, Some(Route::Nccl)),
            (Auto, 4, 4, 2, false, Some(Route::Nccl)),
            (Auto, 4, 4, 1, true, Some(Route::Nccl)),
            (Auto, 4, 1, 1, false, Some(Route::Ipc)),
            (Auto, 4, 1, 1, true, Some(Route::Peer)),
            (Auto, 65, 1, 1, true, Some(Route::Staged)),
            (Auto, 4, 1, 2, false, Some(Route::Staged)),
            (Auto, 4, 2, 1, true, Some(Route::IpcNccl)),
            (Auto, 4, 3, 1, false, Some(Route::IpcNccl)),
            (Auto, 1024, 16, 4, false, Some(Route::IpcNccl)),
            (Auto, 130, 2, 1, false, Some(Route::Staged)),
            (Staged, 4, 4, 1, false, Some(Route::Staged)),
            (Nccl, 4, 1, 1, false, Some(Route::Nccl)),
            (Ipc, 1, 1, 1, false, Some(Route::Ipc)),
            (Ipc, 4, 2, 1, false, None),
            (Peer, 4, 4, 1, false, Some(Route::Peer)),
            (Peer, 4, 2, 1, true, Some(Route::Peer)),
            (Peer, 4, 2, 1, false, None),
            (Peer, 4, 4, 2, false, None),
            (IpcNccl, 4, 1, 1, false, Some(Route::IpcNccl)),
        ];
        let route = |facts: &DeviceFacts| for_devices(facts).ok().map(|choice| choice.route);
        for (wanted, ranks, gpus, nodes, are_threads, expected) in table {
            let fullest = usize::div_ceil(ranks, gpus);
            let reproducible = false;
            let failures = Vec::new();
            let mut facts = DeviceFacts {
                wanted,
                ranks,
                gpus,
                fullest,
                nodes,
                are_threads,
                reproducible,
                failures,
                has_nccl: false,
            };
            assert_eq!(route(&facts), expected, "{facts:?}");
            let fallback = (wanted == Auto).then_some(Route::Staged);
            let in_order = DeviceFacts { reproducible: true, ..facts.clone() };
            assert_eq!(
                route(&in_order),
                if expected == Some(Route::IpcNccl) { fallback } else { expected }
            );
            facts.failures.extend(expected.map(|route| (route, "no".into())));
            assert_eq!(route(&facts), fallback, "{facts:?}");
            if matches!(expected, Some(Route::Nccl | Route::IpcNccl)) {
                facts.failures = vec![(Route::Nccl, "no".into())];
                assert_eq!(route(&facts), fallback, "{facts:?}");
                facts.has_nccl = true;
                assert_eq!(route(&facts), if ranks == 1 { fallback } else { None }, "{facts:?}");
            }
        }
    }
}
