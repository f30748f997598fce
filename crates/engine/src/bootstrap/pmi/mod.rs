//! Ranks with no MPI, under a launcher that serves PMI: `srun --mpi=pmi2`, MPICH's `mpiexec`, or Flux.
//!
//! Such a launcher gives each rank a socket, and behind it a key-value store with a barrier. The ranks swap their addresses
//! there, and then connect as under any other launcher with no MPI.

mod client;
mod process;
