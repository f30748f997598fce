//! The benchmarks that call us and MPI in the same few lines. A build without MPI has none of them.

mod calls;
mod checkpoint;
mod command;
mod composite;
mod global_array;
mod halo;
mod handles;
mod ping_pong;
mod plain_gather;
mod plain_halo;
mod plain_messages;
mod plain_redistribution;
mod steps;
mod transposes;

pub use command::Program;
