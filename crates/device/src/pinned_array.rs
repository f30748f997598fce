//! An array in pinned host memory.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use allcomm_types::process::Origin;
use allcomm_types::{Datatype, Element, Layout, Plain, Result};

use crate::pool::{Block, PinnedPool};

/// Host memory that a GPU copies to and from at the full speed of its bus. It dereferences to a slice,
/// and unlike write-combined memory is as quick for the CPU to read as any.
///
/// # Panics
/// If it is dereferenced in a forked child, which doesn't have the memory.
#[derive(Debug)]
pub struct PinnedArray<T> {
    block: Block,
    origin: Origin,
    element: PhantomData<T>,
}

impl<T: Plain> PinnedArray<T> {
    /// `len` zeros from `pool`, which is usually [`Device::pinned_pool`](crate::Device::pinned_pool).
    pub fn zeros(pool: &PinnedPool, len: usize) -> Result<Self> {
        let array = Self::allocate(pool, len)?;
        // SAFETY: the block holds that many elements, and zeros are a value of any plain type.
        unsafe { array.elements().cast::<T>().write_bytes(0, len) };
        Ok(array)
    }

    /// An array that holds whatever its memory last did.
    #[doc(hidden)]
    pub fn uninitialized(pool: &PinnedPool, len: usize) -> Result<Self>
    where
        T: Element,
    {
        Self::allocate(pool, len)
    }

    fn allocate(pool: &PinnedPool, len: usize) -> Result<Self> {
        let block = Block::new(&pool.0, Layout::from(len).bytes(Datatype::of::<T>())?, None)?;
        Ok(Self { block, origin: Origin::here(), element: PhantomData })
    }

    fn elements(&self) -> NonNull<[T]> {
        assert!(!self.origin.is_inherited(), "a forked child can't use its parent's pinned array");
        let first = NonNull::new(self.block.as_ptr().cast()).unwrap_or(NonNull::dangling());
        NonNull::slice_from_raw_parts(first, self.block.size / size_of::<T>())
    }
}

impl<T: Plain> Deref for PinnedArray<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the block is ours and aligned, and was zeroed unless any bits are a `T`.
        unsafe { self.elements().as_ref() }
    }
}

impl<T: Plain> DerefMut for PinnedArray<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the block is ours, aligned and initialised, and the array is borrowed exclusively.
        unsafe { self.elements().as_mut() }
    }
}
