//! The life of a collective call: describe, agree, route, run, record.

pub(crate) mod batch;
pub(crate) mod calls;
pub(crate) mod communicator;
pub(crate) mod counted;
pub(crate) mod custom;
pub(crate) mod exact;
pub(crate) mod queue;
mod scratch;
pub(crate) mod varying;
