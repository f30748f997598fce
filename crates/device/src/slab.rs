//! Device allocations that another process can map, and the mappings of theirs.
//!
//! CUDA forbids freeing memory that another process still has mapped. So whoever hands out a slab's
//! handle holds a [`SlabRef`], which keeps the memory past its owner until the mapping is closed.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use allcomm_types::{Result, lock};

use crate::device::Device;
use crate::driver::{ImportedMemory, IpcHandle};
use crate::memory::Allocation;

impl Device {
    /// Its slabs, by address.
    fn slabs(&self) -> &Mutex<BTreeMap<usize, SlabRef>> {
        self.attachments().slabs.get_or_init(Mutex::default)
    }

    /// The slab of a pool or region of this process's that `address` lies in.
    #[doc(hidden)]
    pub fn slab_holding(&self, address: *const u8) -> Option<SlabRef> {
        self.origin().check().ok()?;
        let slabs = lock(self.slabs());
        let (start, slab) = slabs.range(..=address as usize).next_back()?;
        if address as usize - start < slab.size() { Some(slab.clone()) } else { None }
    }
}

/// An allocation that can be found by any address within it.
#[derive(Debug)]
pub struct Slab(SlabRef);

/// Keeps a slab's memory allocated.
#[derive(Clone, Debug)]
pub struct SlabRef(Arc<SlabState>);

#[derive(Debug)]
struct SlabState {
    memory: Allocation,
    id: u64,
    handle: OnceLock<IpcHandle>,
    is_retired: AtomicBool,
}

impl Slab {
    /// Allocates `size` bytes, which are not 0.
    pub fn new(device: &Device, size: usize) -> Result<Self> {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let memory = Allocation::new(device, size)?;
        let id = LAST_ID.fetch_add(1, Ordering::Relaxed) + 1;
        let state =
            SlabState { memory, id, handle: OnceLock::new(), is_retired: AtomicBool::new(false) };
        let slab = SlabRef(Arc::new(state));
        lock(device.slabs()).insert(slab.as_ptr() as usize, slab.clone());
        Ok(Self(slab))
    }
}

impl std::ops::Deref for Slab {
    type Target = SlabRef;

    fn deref(&self) -> &SlabRef {
        &self.0
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        let Self(SlabRef(state)) = &*self;
        let device = state.memory.device();
        if device.origin().is_inherited() {
            return;
        }
        state.is_retired.store(true, Ordering::Relaxed);
        lock(device.slabs()).remove(&(self.as_ptr() as usize));
    }
}

impl SlabRef {
    /// Where the slab starts.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.memory.as_ptr()
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.0.memory.size()
    }

    /// A number above 0, which unlike an address is never used again in this process.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Whether its owner has dropped it, so that only references keep it.
    pub fn is_retired(&self) -> bool {
        self.0.is_retired.load(Ordering::Relaxed)
    }

    /// What another process needs for a [`Mapping`].
    pub fn handle(&self) -> Result<IpcHandle> {
        if let Some(&handle) = self.0.handle.get() {
            return Ok(handle);
        }
        // SAFETY: it is the start of a live allocation.
        let handle = unsafe { self.0.memory.device().driver().export(self.as_ptr()) }?;
        Ok(*self.0.handle.get_or_init(|| handle))
    }
}

/// Another process's allocation on the same GPU.
#[derive(Debug)]
pub struct Mapping {
    device: Device,
    address: usize,
    size: usize,
}

impl Mapping {
    /// Maps the allocation that has this `handle`.
    pub fn open(device: &Device, handle: &IpcHandle) -> Result<Self> {
        let ImportedMemory { address, size } = device.driver().import(handle)?;
        Ok(Self { device: device.clone(), address: address as usize, size })
    }

    /// Its address in this process.
    pub fn as_ptr(&self) -> *mut u8 {
        self.address as *mut u8
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.size
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is its only owner, and the driver waits for work that still uses it.
        unsafe { self.device.driver().close_import(self.as_ptr()) }
    }
}
