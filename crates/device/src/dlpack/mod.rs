//! Arrays to and from other libraries through DLPack, with no copy.
//!
//! ```
//! # use allcomm_device::dlpack::Tensor;
//! # use allcomm_types::HostArray;
//! let pointer = Tensor::from(HostArray::from(vec![1.0f32, 2.0])).into_versioned();
//! // In Python, that goes in a capsule named "dltensor_versioned".
//! // SAFETY: it is a valid tensor, and ours.
//! let tensor = unsafe { Tensor::from_versioned(pointer) }?;
//! assert_eq!(tensor.as_slice::<f32>()?, [1.0, 2.0]);
//! # Ok::<(), allcomm_types::Error>(())
//! ```

mod abi;
mod exchange;
mod tensor;

pub use tensor::{Location, Tensor};
