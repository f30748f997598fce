//! The CUDA driver, loaded at run time.

mod context;
mod kernels;
pub mod pointers;
mod status;

pub(crate) use context::{count, open};
