//! Pinned memory that a GPU and the CPU use at once, to tell each other how far they have got.

use std::sync::atomic::AtomicU32;

use allcomm_types::Result;

use crate::device::Device;
use crate::memory::Pinned;

/// Words that streams and kernels read and write while the host does.
#[derive(Debug)]
pub struct Words {
    memory: Pinned,
    on_device: usize,
}

impl Words {
    /// At least so many `bytes` of zeros.
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        Self::within(device, Pinned::new(device, bytes)?)
    }

    /// All of `memory`, which is whole pages that are only ever used as atomics.
    pub fn within(device: &Device, memory: Pinned) -> Result<Self> {
        // SAFETY: the address is the start of memory that is pinned.
        let on_device = unsafe { device.driver().address_on_device(memory.as_ptr()) }? as usize;
        Ok(Self { memory, on_device })
    }

    /// Word `index`, for the host.
    #[inline]
    pub fn at(&self, index: usize) -> &AtomicU32 {
        assert!(index < self.memory.size() / size_of::<u32>());
        // SAFETY: it lies in the memory, which is aligned, and which nobody uses otherwise.
        unsafe { AtomicU32::from_ptr(self.memory.as_ptr().cast::<u32>().add(index)) }
    }

    /// Where they start, for the host.
    #[inline]
    pub fn on_host(&self) -> *mut u8 {
        self.memory.as_ptr()
    }

    /// The GPU's address of word `index`.
    #[inline]
    pub fn on_device(&self, index: usize) -> *mut u32 {
        (self.on_device as *mut u32).wrapping_add(index)
    }
}
