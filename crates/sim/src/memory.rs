//! Device memory, which is host memory under addresses that the CPU can't use.

use std::collections::BTreeMap;
use std::ops::Range;

use allcomm_types::units::Bytes;
use allcomm_types::{Error, ErrorKind, Result};

pub const POISON: u8 = 0xDB;

/// Set in every device address. No 64-bit CPU maps or ignores this bit.
const ON_DEVICE: usize = 1 << 55;

const CAPACITY: usize = 4 << 30;

#[derive(Clone, Copy, Debug)]
#[repr(align(256))]
struct Granule(#[expect(dead_code, reason = "reached through the address")] [u8; 256]);

#[derive(Debug)]
struct Block {
    bytes: usize,
    _granules: Vec<Granule>,
}

#[derive(Debug, Default)]
pub struct Memory {
    /// By device address.
    blocks: BTreeMap<usize, Block>,
    /// From each range's start to its end.
    pinned: BTreeMap<usize, usize>,
    pub requests: u64,
    pub refuses_to_pin: bool,
}

impl Memory {
    pub fn bytes_in_use(&self) -> usize {
        self.blocks.values().map(|block| block.bytes).sum()
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<*mut u8> {
        assert!(bytes > 0, "CUDA refuses an empty allocation");
        if bytes > CAPACITY - self.bytes_in_use() {
            let message = format!("allocating {} on the simulated GPU", Bytes(bytes));
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let mut granules = vec![Granule([POISON; 256]); bytes.div_ceil(256)];
        let address = granules.as_mut_ptr() as usize | ON_DEVICE;
        self.blocks.insert(address, Block { bytes, _granules: granules });
        self.requests += 1;
        Ok(address as *mut u8)
    }

    pub fn free(&mut self, address: *mut u8) {
        self.blocks.remove(&(address as usize)).expect("only an allocation can be freed");
    }

    pub fn pin(&mut self, host: *mut u8, bytes: usize) -> Result<()> {
        if self.refuses_to_pin {
            return Err(Error::new(ErrorKind::OutOfMemory, "no more memory can be pinned"));
        }
        let (start, end) = (host as usize, host as usize + bytes);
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

    /// Where the bytes at `address` really are.
    pub fn locate(&self, address: *const u8, bytes: usize, on_device: bool) -> usize {
        let address = address as usize;
        assert_eq!(address & ON_DEVICE != 0, on_device, "{address:#x} is on the wrong side");
        if on_device {
            let (start, block) = self.blocks.range(..=address).next_back().expect("not allocated");
            assert!(address + bytes <= start + block.bytes, "past the end of an allocation");
        }
        address & !ON_DEVICE
    }
}
