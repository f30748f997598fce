//! The CUDA driver, loaded at run time.

mod context;
mod flags;
mod graphs;
mod kernels;
pub mod pointers;
mod status;

pub(crate) use context::{count, open};
