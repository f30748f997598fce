//! `allcomm bench`: times collectives beside their peers, in the same run.
//!
//! A *case* is one of the `collectives` at one size. The `contenders`, which are our call and
//! its peers, take turns on the same arrays; `measure` explains how the turns are kept fair.

mod arguments;
mod arrays;
mod barrier;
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
mod nccl;
mod options;
mod peer;
mod ping_pong;
mod place;
mod plain_halo;
mod pool;
mod report;
mod resources;
mod steps;
mod values;

pub use arguments::Arguments;
pub use command::run;
