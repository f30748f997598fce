//! Which routes a check covers, and how thoroughly.

use crate::ranks::Ranks;

/// The parts of the check to run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scope {
    /// Whether to check the routes for host arrays.
    pub host: bool,
    /// Whether to check the `staged` route, over each host route.
    pub staged: bool,
    /// Whether to check the `ipc` and `peer` routes, where they suit the ranks.
    pub ipc: bool,
    /// Whether to check the `nccl` and `ipc+nccl` routes, which need a real GPU.
    pub nccl: bool,
    /// Whether a device route that can't run is a failure.
    pub require_gpu: bool,
    /// Whether to run only a tenth of the cases.
    pub quick: bool,
    /// Whether the ranks are processes or threads.
    pub ranks: Ranks,
}
