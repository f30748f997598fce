//! `allcomm bench`: times collectives beside their peers, in the same run.
//!
//! A `case` is one collective at one size. Its `contenders` are our call and its *peers*, which do
//! the same with plain MPI, NCCL or copies. They take `turns` on the same arrays. `measure` times
//! blocking calls, `in_stream` enqueued ones, and `programs` messages, halos, transposes,
//! composite calls and the whole table of calls.

mod arguments;
mod arrays;
mod barrier;
mod case;
mod collectives;
mod command;
mod contenders;
mod cuda;
mod exact;
mod in_stream;
mod kernels;
mod machine;
mod measure;
mod options;
mod peer;
mod place;
mod pool;
#[cfg(feature = "mpi")]
mod programs;
mod report;
mod resources;
mod turns;
mod values;

pub use arguments::Arguments;
pub use command::run;
