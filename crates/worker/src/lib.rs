//! A worker that keeps node-shared buffers by byte size, and all-reduces through them.
//!
//! ```
//! use allcomm::Op;
//! use allcomm_worker::Worker;
//!
//! let worker = Worker::new(allcomm::init()?)?;
//! let mut gradient = vec![1.0; 32];
//! worker.all_reduce_in_place(&mut gradient, Op::Sum)?;
//! assert_eq!(gradient[0], worker.size() as f64);
//!
//! let mut scratch = worker.shared(&gradient)?;
//! scratch.copy_from_slice(&gradient);
//! assert!(worker.cache().sizes().contains(&256));
//! # Ok::<(), allcomm::Error>(())
//! ```

mod agreement;
mod all_reduce;
mod cache;
mod worker;

pub use cache::{CacheStats, Lease};
pub use worker::Worker;
