//! What a stream can be given to do.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use allcomm_device::driver::{Flag, has_reached};

use crate::kernels::Launched;
use crate::nccl_kernel::NcclKernel;

/// The moment at which a stream has done so many pieces of work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    pub stream: usize,
    pub done: u64,
}

/// One piece of work in a stream. The addresses of copies are those of the host memory behind them.
#[derive(Clone, Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "a box would show in the tests that count allocations"
)]
pub enum Work {
    Copy { src: usize, dst: usize, bytes: usize },
    Fill { dst: usize, value: u8, bytes: usize },
    Kernel(Launched),
    Nccl(NcclKernel),
    Flag(Flag),
    Wait(Mark),
}

// SAFETY: the addresses belong to the GPU, not to a thread.
unsafe impl Send for Work {}

impl Work {
    /// Whether the host or another rank can see that it has run.
    pub fn signals(&self) -> bool {
        matches!(self, Self::Flag(_) | Self::Nccl(_) | Self::Kernel(Launched::Meeting { .. }))
    }

    /// Runs it, and returns whether it is over, or else must be run again.
    ///
    /// # Safety
    /// All the memory that the work names is valid, and nothing else is using it.
    pub unsafe fn run(&mut self) -> bool {
        // SAFETY: the caller keeps all the memory that the work names, which is all that each arm uses.
        unsafe {
            match *self {
                Self::Fill { dst, value, bytes } => (dst as *mut u8).write_bytes(value, bytes),
                Self::Copy { src, dst, bytes } => (src as *const u8).copy_to(dst as _, bytes),
                Self::Kernel(ref mut kernel) => return kernel.run(),
                Self::Nccl(ref mut kernel) => return kernel.run(),
                Self::Flag(Flag::WriteValue { word, value }) => {
                    AtomicU32::from_ptr(word).store(value, SeqCst);
                }
                Self::Flag(Flag::WaitValue { word, value }) => {
                    return has_reached(AtomicU32::from_ptr(word).load(SeqCst), value);
                }
                Self::Wait(_) => unreachable!("the queues follow marks"),
            }
        }
        true
    }
}
