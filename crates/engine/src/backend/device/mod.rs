//! Step 4 of a call on device arrays. The ranks have agreed, on the host, before any of this runs.
//!
//! A communicator makes its device route at its first device call, so a program that never passes
//! a device array never loads CUDA.

mod affinity;
pub(crate) mod backlog;
pub(crate) mod download;
mod gpus;
mod identity;
mod ipc;
mod ipc_nccl;
mod lease;
pub(crate) mod meetings;
pub(crate) mod nccl;
pub(crate) mod nccl_handle;
pub(crate) mod peer;
mod proxy;
mod rendezvous;
pub(crate) mod routes;
pub(crate) mod signals;
pub(crate) mod slabs;
mod staged;
mod watch;
mod watchman;
