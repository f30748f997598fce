//! What is timed: our call, and the peers that it is compared with.

mod contender;
mod device;
mod entries;
mod host;
mod nccl;
mod ours;
#[cfg(feature = "mpi")]
mod plain_mpi;

pub use entries::{Contenders, Entry, OUR_INDEX};
#[cfg(all(test, feature = "mpi"))]
pub use {contender::Contender, plain_mpi::PlainMpi};
