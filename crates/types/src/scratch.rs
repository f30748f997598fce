//! Host memory for the temporary copies of a call.

use std::collections::TryReserveError;

use crate::error::{Error, Result};

/// Uninitialised host memory that only grows, so that a call that is repeated doesn't allocate.
///
/// It is aligned to 16 bytes, which suits every number, and its pages cost nothing until they are touched. Its bytes
/// stay where they are when it is moved.
#[derive(Debug, Default)]
pub struct HostScratch {
    /// The vector is always empty, and its capacity is the memory.
    words: Vec<u128>,
}

impl HostScratch {
    /// Makes room for `bytes`, and returns its address. Growing ends the life of earlier addresses and contents.
    #[inline]
    pub fn reserve(&mut self, bytes: usize) -> Result<*mut u8> {
        self.try_reserve(bytes).map_err(|error| Error::io("allocating scratch memory", error))
    }

    /// Does what [`reserve`](Self::reserve) does, for a caller that words the error itself.
    #[inline]
    pub fn try_reserve(&mut self, bytes: usize) -> Result<*mut u8, TryReserveError> {
        self.words.try_reserve_exact(bytes.div_ceil(size_of::<u128>()))?;
        Ok(self.as_mut_ptr())
    }

    /// The address of the memory, for reading.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.words.as_ptr().cast()
    }

    /// The address of the memory.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.words.as_mut_ptr().cast()
    }

    /// The number of bytes that it holds.
    #[inline]
    pub fn size(&self) -> usize {
        self.words.capacity() * size_of::<u128>()
    }
}

#[test]
fn it_stays_in_place_until_it_must_grow_and_a_lack_of_memory_is_an_error() {
    let mut scratch = HostScratch::default();
    let address = scratch.reserve(100).unwrap();
    assert!(address.addr().is_multiple_of(16) && scratch.size() >= 100);
    assert_eq!(scratch.reserve(7).unwrap(), address);
    assert_eq!(scratch.reserve(usize::MAX).unwrap_err().kind(), crate::ErrorKind::OutOfMemory);
}
