//! Bytes between ranks: over MPI, over Unix sockets or between threads, and inside a node through rings in shared memory.

pub(crate) mod channel;
pub(crate) mod comm;
pub(crate) mod heartbeat;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
pub(crate) mod packet;
pub(crate) mod rings;
pub(crate) mod sockets;
pub(crate) mod threads;
