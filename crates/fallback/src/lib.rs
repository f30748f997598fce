//! Collectives on device arrays, staged through pinned host memory. Knows no MPI: it is handed the
//! host [`Exchange`].

mod copies;
mod ring;
mod stager;

pub use ring::Ring;
pub use stager::{Exchange, Stager};
