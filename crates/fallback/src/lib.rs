//! Collectives on device arrays, staged through pinned host memory. Knows no MPI: it is handed the
//! host [`HostCollectives`].

mod copies;
mod enqueued;
mod ring;
mod stager;

pub use enqueued::{LaterCollectives, enqueue};
pub use ring::Ring;
pub use stager::{HostCollectives, Stager};
