//! What keeps a rank from waiting for ever: its line to the others, apart from any collective.
//!
//! A rank that stops using a communicator, by dropping it, exiting or failing, sends a *close notice*
//! that says how many calls it completed and what error to report. A rank that is kept waiting reads its
//! packets, and gives up if a notice falls short of the call that it is in. It then sends the same cause in
//! its own notice, so the cause spreads even where a rank writes to few others.

pub(crate) mod alarm;
mod audience;
pub(crate) mod clock;
mod control;
pub(crate) mod deadline;
pub(crate) mod exchanges;
pub(crate) mod job;
pub(crate) mod link;
pub(crate) mod member;
pub(crate) mod message_wait;
pub(crate) mod notice;
pub(crate) mod peers;
mod roll_call;
pub(crate) mod spares;
pub(crate) mod sparse;
pub(crate) mod team;
pub(crate) mod waiter;
pub(crate) mod watchdog;
