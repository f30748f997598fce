//! `bench calls`: every kind of public call, beside what a program would do with plain MPI.
//!
//! The `table` has a row for each call. A row makes a *workload* for each of its sizes, and `bursts` times that. A call
//! on one source and one destination is written once, and `memories` makes a workload of it on ordinary, shared or device
//! arrays. The other modules hold the calls, by kind, and those whose names begin with `plain` hold only MPI's side.

mod allocating;
mod blocks;
mod bursts;
mod collectives;
mod command;
mod extremes;
mod farm;
mod grid;
mod groups;
mod halos;
mod lists;
mod many;
mod memories;
mod mesh;
mod messages;
mod plain_collectives;
mod plain_counted;
mod redistributions;
mod scalars;
mod serde_values;
mod sizes;
mod stream;
mod strided;
mod table;

pub use command::{Arguments, benchmark};
