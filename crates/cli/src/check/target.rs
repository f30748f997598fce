//! A route to check, and the settings that force it.

use std::fmt;

use allcomm::{Config, DeviceRoute, HostRoute, Route};

/// A route to check. The host route matters to device arrays too: `staged` exchanges through it.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub host: Route,
    /// This is `None` for arrays on the host.
    pub device: Option<Route>,
    /// If this is set, ranks that share one GPU act as if each group of so many had its own.
    pub ranks_per_gpu: Option<usize>,
}

impl Target {
    pub fn on_host(host: Route) -> Self {
        Self { host, device: None, ranks_per_gpu: None }
    }

    pub fn on_device(device: Route, host: Route) -> Self {
        Self { host, device: Some(device), ranks_per_gpu: None }
    }

    pub fn with_ranks_per_gpu(self, ranks: usize) -> Self {
        Self { ranks_per_gpu: Some(ranks), ..self }
    }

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
        match self.ranks_per_gpu {
            Some(ranks) => config.ranks_per_gpu(ranks),
            None => config,
        }
    }

    /// Returns the route that does the arithmetic.
    pub fn reducer(self) -> Route {
        match self.device {
            None | Some(Route::Staged) => self.host,
            Some(route) => route,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.device {
            None => write!(f, "host {}", self.host)?,
            Some(Route::Staged) => write!(f, "device staged over {}", self.host)?,
            Some(route) => write!(f, "device {route}")?,
        }
        if let Some(ranks) = self.ranks_per_gpu {
            write!(f, " as if {ranks} rank(s) to a GPU")?;
        }
        Ok(())
    }
}
