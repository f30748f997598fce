//! The routes of calls on host arrays, which do steps 2 and 4 of a call: agree, and run.
//!
//! | route | ranks agree | a long call then runs |
//! |---|---|---|
//! | `shm` | in the first step of the crate `allcomm_shm` | in that crate too |
//! | `mpi` ([`flat`]) | [in pairs](agreement::pairs) | over the [`network`] |
//! | `shm+mpi` ([`hierarchical`]) | [in each node, and then among nodes](agreement::nodes) | in [two levels](two_level) |
//!
//! Agreeing and running are one pass wherever the data is short enough to piggyback on the headers. Ranks whose calls
//! differ must still meet, so every call on a communicator agrees in the same way, whatever then carries its data.

mod agreement;
mod butterfly;
mod flat;
mod hierarchical;
mod network;
pub(crate) mod routes;
mod transfers;
mod transposed;
mod trees;
mod two_level;
