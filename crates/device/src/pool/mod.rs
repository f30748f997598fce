//! Pools of device memory and of pinned host memory.
//!
//! They cut blocks from the driver's plain allocations. The driver's own pools won't do: another
//! process can't open their memory through an IPC handle, and their limit is only approximate.

mod defaults;
mod free_list;
mod heap;
mod scope;
mod size;
mod stats;

pub(crate) use scope::Block;
pub use scope::{PinnedPool, Pool};
pub use size::PoolSize;
pub use stats::{PoolStats, Tally};
