//! What a call accepts as an array, and how each kind describes itself to the engine.

mod arrays;
#[cfg(feature = "cudarc-019")]
mod cudarc;
#[cfg(feature = "ndarray-017")]
mod ndarray;
mod traits;

pub use traits::{Buffer, BufferMut, OnDevice, Owned};
pub(crate) use traits::{Wrapper, Writable, ownership_of};
