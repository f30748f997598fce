//! Messages made of transfers: framing, matching, flow control and closing.

pub mod connection;
mod matching;
mod operation;
mod reader;
mod staging;
mod writer;
