//! Untyped memory that the driver knows: device allocations and pinned host ranges.

use std::any::Any;
use std::ptr;

use allcomm_types::Result;

use crate::Device;

/// Uninitialised device memory, straight from the driver. Size 0 allocates nothing.
#[derive(Debug)]
pub struct Allocation {
    device: Device,
    address: *mut u8,
    size: usize,
}

// SAFETY: device memory belongs to the context, not to a thread, and only its address is given out.
unsafe impl Send for Allocation {}
// SAFETY: as above.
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

/// Ordinary, cached host memory that a GPU can copy to and from while the CPU does other work.
#[derive(Debug)]
pub struct Pinned {
    device: Device,
    address: *mut u8,
    size: usize,
    _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: the owner is `Send` and `Sync`, and only the memory's address is given out.
unsafe impl Send for Pinned {}
// SAFETY: as above.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// Allocates and pins at least `size` zeroed bytes.
    pub fn new(device: &Device, size: usize) -> Result<Self> {
        // Whole pages, since the driver refuses to pin a page twice.
        #[derive(Clone)]
        #[repr(align(4096))]
        struct Page(#[expect(dead_code, reason = "reached through the address")] [u8; 4096]);

        let (mut pages, count) = (Vec::new(), size.max(1).div_ceil(size_of::<Page>()));
        pages.try_reserve_exact(count).map_err(|error| {
            allcomm_types::Error::io(&format!("allocating {size} bytes of host memory"), error)
        })?;
        pages.resize(count, Page([0; 4096]));
        let (address, size) = (pages.as_mut_ptr().cast(), size_of_val(&*pages));
        // SAFETY: moving a `Vec` doesn't move its elements.
        unsafe { Self::existing(device, address, size, pages) }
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
        // SAFETY: the caller's promise; `drop` unpins before the owner goes.
        unsafe { device.driver().pin(address, size) }?;
        Ok(Self { device: device.clone(), address, size, _owner: Box::new(owner) })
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
