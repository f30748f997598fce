//! Ranks as the processes of an MPI job.

mod communicators;
mod pairing;
pub(crate) mod process;
pub(crate) mod survey;
