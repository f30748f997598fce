//! The CUDA driver, loaded at run time.

mod context;
mod copies;
mod flags;
mod graphs;
mod kernels;
pub mod pointers;
mod start;
mod status;

pub(crate) use context::open;
pub(crate) use start::count;
