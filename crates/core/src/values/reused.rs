//! Memory for encoded values, which a thread keeps from one call to the next.
//!
//! An allocator soon gives long blocks back to the kernel, and faulting their pages in again takes many times as long as
//! encoding, sending and decoding them.

use std::cell::Cell;
use std::mem::take;
use std::ops::{Deref, DerefMut};
use std::thread::LocalKey;

use allcomm_types::{Result, zeroed_vec};

/// The most bytes that a thread keeps for each of the two uses.
const MOST_KEPT: usize = 16 << 20;

thread_local! {
    static FOR_WRITING: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    static FOR_RECEIVING: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A vector of bytes that is left to the thread that drops it.
pub struct Reused {
    bytes: Vec<u8>,
    home: &'static LocalKey<Cell<Vec<u8>>>,
}

impl Reused {
    /// A thread that is ending has nothing kept any more.
    fn take_from(home: &'static LocalKey<Cell<Vec<u8>>>) -> Self {
        Self { bytes: home.try_with(Cell::take).unwrap_or_default(), home }
    }

    /// An empty vector, for an encoder to fill.
    pub fn empty() -> Self {
        let mut reused = Self::take_from(&FOR_WRITING);
        reused.clear();
        reused
    }

    /// A vector of at least `len` bytes, which hold anything.
    pub fn at_least(len: usize) -> Result<Self> {
        let mut reused = Self::take_from(&FOR_RECEIVING);
        if reused.len() < len {
            // The old bytes go first, in case memory is short.
            reused.bytes = Vec::new();
            reused.bytes = zeroed_vec(len)?;
        }
        Ok(reused)
    }
}

impl Deref for Reused {
    type Target = Vec<u8>;

    #[inline]
    fn deref(&self) -> &Vec<u8> {
        &self.bytes
    }
}

impl DerefMut for Reused {
    #[inline]
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }
}

impl Drop for Reused {
    fn drop(&mut self) {
        if self.bytes.capacity() <= MOST_KEPT {
            // On a thread that is ending, the bytes are freed instead.
            let _ = self.home.try_with(|kept| kept.set(take(&mut self.bytes)));
        }
    }
}
