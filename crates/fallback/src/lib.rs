//! Collectives on device arrays, staged through pinned host memory. The crate knows no MPI: it is handed the
//! [`HostCollectives`].
//!
//! A call that waits runs on a [`Stager`], and one that doesn't is put in a stream by [`enqueue`]. Both go through a [`Ring`].

mod copies;
mod enqueued;
mod ring;
mod stager;

pub use enqueued::{HostRound, LaterCollectives, enqueue};
pub use ring::Ring;
pub use stager::{HostCollectives, Stager};
