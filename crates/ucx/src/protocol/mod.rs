//! How two ends meet, and messages made of transfers: framing, matching, flow control and closing.

pub mod connection;
pub mod handshake;
mod matching;
mod operation;
mod reader;
mod staging;
mod writer;
