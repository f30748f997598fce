//! All of allcomm that touches the CUDA driver. Programs use it through the `allcomm` crate.
//!
//! The driver is loaded at run time, so one binary runs with or without a GPU. Everything above
//! [`driver::Driver`] is plain Rust, and is tested without a GPU over a simulated driver.

mod array;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
#[doc(hidden)]
pub mod driver;
mod memory;
mod stream;
mod view;

pub use array::DeviceArray;
pub use device::Device;
#[doc(hidden)]
pub use memory::{Allocation, Pinned};
#[doc(hidden)]
pub use stream::Event;
pub use stream::Stream;
pub use view::{DeviceView, DeviceViewMut};
