//! The benchmarks whose `steps` call us and MPI in the same few lines. A build without MPI has none of them.

mod command;
mod composite;
mod halo;
mod ping_pong;
mod plain_halo;
mod steps;

pub use command::Program;
