//! Which routes a check covers, and how thoroughly.

use crate::ranks::Ranks;

/// What to run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scope {
    /// The routes for host arrays.
    pub host: bool,
    /// The `staged` route, over each host route.
    pub staged: bool,
    /// The `ipc` and `peer` routes, where they suit the ranks.
    pub ipc: bool,
    /// The `nccl` and `ipc+nccl` routes, which need a real GPU.
    pub nccl: bool,
    /// Whether a device route that can't run is a failure.
    pub require_gpu: bool,
    /// A tenth of the cases.
    pub quick: bool,
    /// Processes or threads.
    pub ranks: Ranks,
}
