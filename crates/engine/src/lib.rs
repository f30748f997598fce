//! The engine of allcomm, behind one untyped entry, [`raw`]. Programs use the `allcomm` crate.
//!
//! The layers are listed from the lowest, and each uses only those before it.

mod sys;

mod model;

mod transport;

mod p2p;

mod progress;

mod backend;

mod engine;

mod redistribution;

mod checkpoint;

mod migration;

mod halo;

mod bootstrap;

pub mod raw;

#[cfg(all(feature = "mpi", feature = "cuda"))]
pub mod interpose;
