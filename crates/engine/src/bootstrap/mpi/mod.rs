//! Ranks as the processes of an MPI job.

mod communicators;
pub(crate) mod process;
pub(crate) mod survey;
