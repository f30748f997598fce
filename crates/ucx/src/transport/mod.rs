//! UCX's objects, and single transfers between two of its endpoints.

pub mod channel;
pub mod context;
pub mod worker;
