//! The exchanges of halos whose fields are on a GPU.

pub(super) mod exchange;
mod mirror;
