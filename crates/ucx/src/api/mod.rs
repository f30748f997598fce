//! The handles that users hold.

mod assertions;
pub mod endpoint;
pub mod listener;
pub mod ucx;
