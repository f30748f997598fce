//! What is timed: our call, and the peers that it is compared with.

mod contender;
mod device;
mod entries;
mod host;
mod nccl;
mod ours;

#[cfg(test)]
pub use contender::Contender;
pub use entries::{Contenders, Entry, OUR_INDEX};
#[cfg(test)]
pub use host::PlainMpi;
