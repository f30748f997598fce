//! Eager calls: collectives in which a rank waits only for the ranks whose data it needs, so that a
//! sender returns before its receivers arrive. Only the preload makes them.
//!
//! - [`protocol`] says who may write and read what, and when. It touches no memory itself.
//! - `area` lays that protocol's records and payloads out in shared memory.
//! - `backlog` is a file for the calls that don't fit there, because another rank has stalled.
//! - `state` is what a rank keeps between calls.
//! - `waits` waits for other ranks' records, and `calls` publishes and receives.
//! - `started` has a second ring and backlog, for non-blocking calls.

mod area;
mod backlog;
mod calls;
pub mod protocol;
mod started;
pub(crate) mod state;
mod waits;

pub use backlog::EagerBacklog;
pub use calls::{CountRule, Received};
pub use started::{StartedRecord, StartedRing};
pub use waits::Halt;
