//! The transport between nodes that have no MPI. UCX carries the bytes and matches them, over RDMA or TCP.
//!
//! A rank has one UCX worker for its job, and an endpoint to every rank, those of its own node too. All the job's
//! communicators share them, and are kept apart by their [`tags`].
//!
//! UCX does three things less well than the engine needs:
//!
//! - It notices a dead host only after minutes if data is on its way there, and never while a forked child holds a dead
//!   process's sockets. So each pair of ranks also has a [`lifeline`], an idle socket that the kernel watches.
//! - It can't take back a send. So a rank that gives one up asks its receiver to throw it away ([`transfer`]).
//! - It may lose a complete send if the process ends at once. So a rank leaves only after a *fence*, a message to every
//!   other that is answered when all before it have arrived.
//!
//! A thread of the job's watches the lifelines, and answers those requests while the program is computing.

pub(crate) mod lifeline;
pub(crate) mod network;
pub(crate) mod session;
mod settings;
mod tags;
mod transfer;
pub(crate) mod transport;
pub(crate) mod watcher;
