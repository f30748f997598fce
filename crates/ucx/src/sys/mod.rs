//! The process that has loaded UCX, and how its threads sleep.

pub mod process;
pub mod sleep;
