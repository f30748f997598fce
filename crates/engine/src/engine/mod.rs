//! The life of a collective call: describe, agree, route, run, record.

pub(crate) mod calls;
pub(crate) mod exact;
pub(crate) mod instance;
pub(crate) mod queue;
pub(crate) mod varying;
