//! Named device memory that other processes can open, as in Triton's CUDA shared memory.

mod contents;
mod named;
mod strings;

pub use contents::Contents;
pub use named::Region;
pub use strings::encode_strings;
