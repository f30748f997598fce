//! `bench composite`: the calls that do more than move or reduce one array, each beside the fastest
//! of MPI's ways to do the same.
//!
//! Inputs are small whole numbers that depend on the step, so every sum is exact. MPI gets its own
//! layout for nothing, and receives into memory that it is given, where our calls with unknown
//! counts allocate.

mod calls;
mod command;

pub use command::{Arguments, benchmark};
