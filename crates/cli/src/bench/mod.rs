//! `allcomm bench`: times collectives beside their peers, in the same run.
//!
//! A `case` is one collective at one size. Its `contenders` are our call and its *peers*, which do
//! the same with plain MPI, NCCL or copies. They take `turns` on the same arrays. `measure` times
//! blocking calls, `in_stream` enqueued ones, and `steps` the benchmarks that have a subcommand.

mod arguments;
mod arrays;
mod barrier;
mod case;
mod collectives;
mod command;
mod composite;
mod contenders;
mod cuda;
mod exact;
mod halo;
mod in_stream;
mod kernels;
mod machine;
mod measure;
mod options;
mod peer;
mod ping_pong;
mod place;
mod plain_halo;
mod pool;
mod report;
mod resources;
mod steps;
mod turns;
mod values;

pub use arguments::Arguments;
pub use command::run;
