//! A simulated GPU, on which the real pools and pipelines run where there is none.
//!
//! It is as unhelpful as CUDA's rules allow, so that a missing wait shows as a wrong result:
//!
//! - Work runs late, when something waits for it, or at a random earlier moment, and streams
//!   overtake each other unless an event orders them.
//! - Fresh memory is poisoned, the CPU faults on a device address, and a copy that strays outside
//!   its allocation panics.
//! - Any call can be [made to fail](Sim::fail_after).
//!
//! A [stand-in for NCCL](nccl()) joins several of them. No setting of the product selects either; a test hands them over in code.

mod driver;
mod gpu;
mod handle;
mod kernels;
mod meeting;
mod memory;
mod nccl;
mod nccl_kernel;
mod queues;
mod work;

pub use handle::Sim;
pub use nccl::nccl;
