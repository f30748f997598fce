//! Frames, headers and settings. Nothing here communicates.

pub mod array;
pub mod frame;
pub mod header;
#[cfg(feature = "serde-1")]
mod json;
pub mod options;
