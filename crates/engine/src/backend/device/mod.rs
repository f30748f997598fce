//! Step 4 of a call on device arrays. The ranks have agreed, on the host, before any of this runs.
//!
//! A communicator makes its device route at its first device call, so a program that never passes
//! a device array never loads CUDA.

pub(crate) mod download;
pub(crate) mod enqueued;
mod ipc;
pub(crate) mod mirror;
mod nccl;
pub(crate) mod nccl_handle;
pub(crate) mod routes;
mod staged;
