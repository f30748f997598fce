//! The start and the end of a job.
//!
//! Ranks can be MPI's processes, processes that connect by sockets, or threads. Each kind has a
//! [`Bootstrap`](start::Bootstrap), which finds the other ranks and gives a transport, and an [`Ending`](end::Ending), which
//! says how long a rank waits for the others when it is done. The steps themselves are the same for all:
//! [`start`](start::start) and [`wind_down`](end::wind_down).
//!
//! [`launch`] finds out which kind a process is. Those with no MPI swap their addresses through a launcher's store ([`stores`]),
//! or through its PMI ([`pmi`]).

mod end;
pub(crate) mod launch;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
mod pairing;
mod pmi;
pub(crate) mod sockets;
pub(crate) mod start;
pub(crate) mod stores;
pub(crate) mod threads;
