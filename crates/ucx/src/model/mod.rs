//! Frames, headers and settings. Nothing here communicates.

pub mod array;
pub mod frame;
pub mod header;
pub mod options;
