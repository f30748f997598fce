//! Halos: the exchange of ghost cells between neighbouring ranks, planned once and run many times.

pub(crate) mod cells;
pub(crate) mod decomposition;
mod exchanges;
mod fields;
mod gpu;
pub(crate) mod handle;
mod lane;
pub(crate) mod neighbours;
mod plans;
