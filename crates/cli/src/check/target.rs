//! A route to check, and the settings that force it.

use std::fmt;

use allcomm::{Config, DeviceRoute, HostRoute, Route};

/// A route to check. The host's matters to device arrays too: `staged` exchanges through it.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub host: Route,
    pub device: Option<Route>,
    /// Ranks that share one GPU act as if each so many had their own.
    pub ranks_per_gpu: Option<usize>,
}

impl Target {
    /// Overrides the routes of `base` and of the environment.
    pub fn config(self, base: &Config) -> Config {
        let host = if self.host == Route::Mpi { HostRoute::Mpi } else { HostRoute::Auto };
        let device = match self.device {
            None => DeviceRoute::Auto,
            Some(Route::Nccl) => DeviceRoute::Nccl,
            Some(Route::Ipc) => DeviceRoute::Ipc,
            Some(Route::Peer) => DeviceRoute::Peer,
            Some(Route::IpcNccl) => DeviceRoute::IpcNccl,
            Some(_) => DeviceRoute::Staged,
        };
        let config = base.clone().host_route(host).device_route(device);
        self.ranks_per_gpu.into_iter().fold(config, Config::ranks_per_gpu)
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
        }?;
        self.ranks_per_gpu.map_or(Ok(()), |ranks| write!(f, " as if {ranks} rank(s) to a GPU"))
    }
}
