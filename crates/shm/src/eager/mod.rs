//! Eager calls, in which a sender returns before its receivers arrive. Only the preload makes them.

pub(crate) mod backlog;
pub(crate) mod calls;
pub(crate) mod state;
