//! Device memory, which is host memory under addresses that the CPU can't use.

use std::collections::BTreeMap;
use std::ops::Range;

use allcomm_device::driver::{ImportedMemory, IpcHandle};
use allcomm_shm::Segment;
use allcomm_types::units::Bytes;
use allcomm_types::{Error, ErrorKind, Result};

/// The byte that fresh memory, and what an aborted kernel sends, is filled with.
pub const POISON: u8 = 0xDB;

/// The bit that is set in every device address. No 64-bit CPU maps or ignores this bit.
const ON_DEVICE: usize = 1 << 55;

/// The host memory behind a device address.
pub fn behind<T>(address: *const T) -> *mut T {
    (address as usize & !ON_DEVICE) as *mut T
}

/// Returns an `address` that must be the host's.
pub fn locate_on_host(address: *const u8) -> usize {
    assert!(address as usize & ON_DEVICE == 0, "{address:p} is on the wrong side");
    address as usize
}

/// The bytes that a simulated GPU has.
const CAPACITY: usize = 4 << 30;

#[derive(Debug, Default)]
pub struct DeviceMemory {
    /// The allocations and the mappings, by device address.
    blocks: BTreeMap<usize, Segment>,
    /// The end of each pinned range, by its start.
    pinned: BTreeMap<usize, usize>,
    /// How many times memory has been allocated or pinned.
    pub requests: u64,
    pub refuses_to_pin: bool,
}

impl DeviceMemory {
    pub fn bytes_in_use(&self) -> usize {
        self.blocks.values().map(Segment::size).sum()
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<*mut u8> {
        assert!(bytes > 0, "CUDA refuses an empty allocation");
        if bytes > CAPACITY - self.bytes_in_use() {
            let message = format!("allocating {} on the simulated GPU", Bytes(bytes));
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let segment = Segment::create(bytes)?;
        // SAFETY: it is that long, and new.
        unsafe { segment.as_ptr().write_bytes(POISON, bytes) };
        self.requests += 1;
        Ok(self.insert(segment))
    }

    fn insert(&mut self, segment: Segment) -> *mut u8 {
        let address = segment.as_ptr() as usize | ON_DEVICE;
        self.blocks.insert(address, segment);
        address as *mut u8
    }

    pub fn export(&self, address: *mut u8) -> Result<IpcHandle> {
        let locator = self.blocks.get(&(address as usize)).expect("not an allocation").locator()?;
        let mut handle: IpcHandle = [0; _];
        for (bytes, word) in handle.as_chunks_mut().0.iter_mut().zip(locator) {
            *bytes = word.to_ne_bytes();
        }
        Ok(handle)
    }

    pub fn import(&mut self, handle: &IpcHandle) -> Result<ImportedMemory> {
        let locator = std::array::from_fn(|at| u64::from_ne_bytes(handle.as_chunks().0[at]));
        assert_ne!(locator[0], std::process::id().into(), "CUDA refuses a process its own handle");
        let segment =
            Segment::open(locator).ok_or(Error::new(ErrorKind::Device, "a bad handle"))?;
        let size = segment.size();
        Ok(ImportedMemory { address: self.insert(segment), size })
    }

    pub fn free(&mut self, address: *mut u8) {
        self.blocks.remove(&(address as usize)).expect("only an allocation can be freed");
    }

    pub fn pin(&mut self, host: *mut u8, bytes: usize) -> Result<()> {
        if self.refuses_to_pin {
            return Err(Error::new(ErrorKind::OutOfMemory, "no more memory can be pinned"));
        }
        let start = host as usize;
        let end = host as usize + bytes;
        if self.pinned.range(..end).next_back().is_some_and(|(_, &other)| other > start) {
            return Err(Error::new(ErrorKind::Device, "part of the range is already pinned"));
        }
        self.pinned.insert(start, end);
        self.requests += 1;
        Ok(())
    }

    pub fn unpin(&mut self, host: *mut u8) -> Range<usize> {
        host as usize..self.pinned.remove(&(host as usize)).expect("it was never pinned")
    }

    /// Whether the bytes at `address` are pinned, so that a kernel can use them too.
    pub fn is_pinned(&self, address: *const u8, bytes: usize) -> bool {
        let start = address as usize;
        self.pinned.range(..=start).next_back().is_some_and(|(_, &end)| start + bytes <= end)
    }

    /// The host memory behind so many `bytes` at a device `address`. It panics unless they lie in one allocation.
    pub fn locate_on_device(&self, address: *const u8, bytes: usize) -> usize {
        let address = address as usize;
        assert!(address & ON_DEVICE != 0, "{address:#x} is on the wrong side");
        let (start, block) = self.blocks.range(..=address).next_back().expect("not allocated");
        assert!(address + bytes <= start + block.size(), "past the end of an allocation");
        address & !ON_DEVICE
    }
}
