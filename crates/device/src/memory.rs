//! Untyped memory that the driver knows: device allocations and pinned host ranges.

use std::any::Any;
use std::{io, ptr};

use allcomm_types::process::page_size;
use allcomm_types::{Error, Result};

use crate::device::Device;
use crate::fork::Owner;

/// Uninitialised device memory, straight from the driver. Size 0 allocates nothing.
#[derive(Debug)]
pub struct Allocation {
    device: Device,
    address: *mut u8,
    size: usize,
}

// SAFETY: device memory belongs to the context, not to a thread, and only its address is given out.
unsafe impl Send for Allocation {}
// SAFETY: its fields never change, and no method reads or writes the memory.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// Allocates `size` bytes.
    pub fn new(device: &Device, size: usize) -> Result<Self> {
        let address = if size == 0 { ptr::null_mut() } else { device.driver().allocate(size)? };
        Ok(Self { device: device.clone(), address, size })
    }

    /// Its device address.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.address
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.size
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.size > 0 {
            // SAFETY: this is its only owner, and the driver waits for work that still uses it.
            unsafe { self.device.driver().free(self.address) }
        }
    }
}

/// Whole pages of zeros, since the driver refuses to pin a page twice.
///
/// A fork leaves them out. Before Linux 5.9 it would make them copy-on-write, so that the parent's next
/// write moved it to new pages while the GPU went on using the old.
struct Pages {
    address: usize,
    size: usize,
}

impl Pages {
    fn new(size: usize) -> io::Result<Self> {
        let size = size.max(1).checked_next_multiple_of(page_size());
        let size = size.ok_or(io::ErrorKind::OutOfMemory)?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel picks the address, so no other mapping is replaced.
        let address = unsafe { libc::mmap(ptr::null_mut(), size, access, flags, -1, 0) };
        if address == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let pages = Self { address: address as usize, size };
        // The kernel then copies from them, for MPI, without looking up each small page. Pinning brings them in.
        // SAFETY: the range is the new mapping, and the advice changes no contents.
        unsafe { libc::madvise(address, size, libc::MADV_HUGEPAGE) };
        // SAFETY: the range is exactly the new mapping, and this process's view of it doesn't change.
        match unsafe { libc::madvise(address, size, libc::MADV_DONTFORK) } {
            0 => Ok(pages),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's alone, and an `Owner` keeps a child from getting here.
        unsafe { libc::munmap(self.address as _, self.size) };
    }
}

/// Ordinary, cached host memory that a GPU can copy to and from while the CPU does other work.
#[derive(Debug)]
pub struct Pinned {
    device: Device,
    address: *mut u8,
    size: usize,
    _owner: Owner,
}

// SAFETY: the owner is `Send` and `Sync`, and only the memory's address is given out.
unsafe impl Send for Pinned {}
// SAFETY: its fields never change, and no method reads or writes the memory.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// Allocates and pins at least `size` zeroed bytes. A forked child doesn't have them mapped.
    pub fn new(device: &Device, size: usize) -> Result<Self> {
        device.origin().check()?;
        let pages = Pages::new(size).map_err(|error| {
            Error::io(&format!("allocating {size} bytes of host memory"), error)
        })?;
        // SAFETY: the range is mapped until `pages` is dropped.
        unsafe { Self::existing(device, pages.address as *mut u8, pages.size, pages) }
    }

    /// Pins memory that `owner` holds.
    ///
    /// # Safety
    /// The range stays mapped while `owner` lives.
    pub unsafe fn existing(
        device: &Device,
        address: *mut u8,
        size: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        // SAFETY: the owner keeps the range mapped, and `drop` unpins it before the owner goes.
        unsafe { device.driver().pin(address, size) }?;
        Ok(Self { device: device.clone(), address, size, _owner: Owner::new(owner) })
    }

    /// Its host address.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.address
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.size
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it was pinned in `existing`, and whoever enqueued a copy on it has waited.
        unsafe { self.device.driver().unpin(self.address) }
    }
}
