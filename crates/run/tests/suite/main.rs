//! The launcher, with shell scripts for ranks. Jobs that communicate are tested with the `allcomm` crate.

mod launch;
mod nodes;
mod one_node;
mod signals;
