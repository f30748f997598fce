//! UCX's objects, the lifeline beside them, and single transfers between two of its endpoints.

pub mod channel;
pub mod context;
pub mod lifeline;
pub mod link;
