//! The handles that users hold.

mod call;
pub mod endpoint;
pub mod listener;
pub mod ucx;
