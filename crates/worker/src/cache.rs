//! The cache as the ranks of a node use it together, and the leases on its buffers.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use allcomm::{Communicator, Device, Element, Layout, Op, Result, SharedArray};
use allcomm_types::cache::{Cache, Leased};

use crate::agreement::Group;

/// One rank's side of its node's cache. The policy is that of [`Cache`], which Python's worker uses too.
pub(crate) struct NodeCache {
    /// The job's number for each rank of the node.
    ranks: Vec<usize>,
    buffers: Cache<SharedArray<u8>>,
}

/// A cache's contents and use at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheStats {
    sizes: Vec<usize>,
    hits: u64,
    misses: u64,
}

impl CacheStats {
    /// The byte size of each buffer, leased or not, in ascending order.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    /// Their sum.
    pub fn bytes(&self) -> usize {
        self.sizes.iter().sum()
    }

    /// The requests that reused a buffer.
    pub fn hits(&self) -> u64 {
        self.hits
    }

    /// The requests that created one.
    pub fn misses(&self) -> u64 {
        self.misses
    }
}

impl NodeCache {
    pub fn new(limit: usize, ranks: Vec<usize>) -> Self {
        Self { ranks, buffers: Cache::new(limit) }
    }

    pub fn stats(&self) -> CacheStats {
        CacheStats {
            sizes: self.buffers.sizes(),
            hits: self.buffers.hits,
            misses: self.buffers.misses,
        }
    }

    /// The slots that any rank of the node has leased, if they all ask for the same `bytes`.
    fn leased_on(&self, node: &Communicator, bytes: usize) -> Result<u128> {
        let or_over_node = |words: &mut [u64]| node.all_reduce_in_place(words, Op::BitOr);
        match self.buffers.leased_on_node(bytes, or_over_node)? {
            Some(leased) => Ok(leased),
            None => Err(Group::node(node, &self.ranks).mismatch("size in bytes", bytes)?),
        }
    }

    /// The longest request that would succeed. All ranks of the node call it together.
    pub fn unleased_bytes(&self, node: &Communicator) -> Result<usize> {
        Ok(self.buffers.unleased_bytes(self.leased_on(node, 0)?))
    }

    /// Leases a buffer, which is pinned for `device` if it is new. All ranks of the node call it together.
    fn lease(
        &mut self,
        node: &Communicator,
        device: Option<&Device>,
        bytes: usize,
    ) -> Result<Leased<SharedArray<u8>>> {
        let leased = self.leased_on(node, bytes)?;
        self.buffers.lease(bytes, leased, || {
            let mut array = node.shared_array(bytes)?;
            let pinned = device.map_or(Ok(()), |device| array.pin(device));
            Group::node(node, &self.ranks).all_ok("size in bytes", bytes, pinned)?;
            Ok(array)
        })
    }
}

/// The sole use of a cached buffer, until it is dropped. It dereferences to a slice, and collectives read
/// any part of that in place.
pub struct Lease<'a, T: Element> {
    cache: &'a RefCell<NodeCache>,
    slot: usize,
    array: Option<SharedArray<T>>,
}

impl<'a, T: Element> Lease<'a, T> {
    pub(crate) fn take(
        cache: &'a RefCell<NodeCache>,
        node: &Communicator,
        device: Option<&Device>,
        layout: Layout,
    ) -> Result<Self> {
        let bytes = layout.len().saturating_mul(size_of::<T>());
        let leased = cache.borrow_mut().lease(node, device, bytes);
        let Leased { slot, buffer } = leased.map_err(|error| error.during("shared"))?;
        Ok(Self { cache, slot, array: Some(buffer.cast(layout).expect("the entry has that size")) })
    }

    /// The buffer with its layout.
    pub fn array(&self) -> &SharedArray<T> {
        self.array.as_ref().expect("only dropping takes it")
    }

    /// The buffer with its layout, for a collective to write. Replacing the array costs the cache that entry.
    pub fn array_mut(&mut self) -> &mut SharedArray<T> {
        self.array.as_mut().expect("only dropping takes it")
    }

    /// The shape and memory order that were asked for.
    pub fn layout(&self) -> &Layout {
        self.array().layout()
    }
}

impl<T: Element> Deref for Lease<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.array()
    }
}

impl<T: Element> DerefMut for Lease<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.array_mut()
    }
}

impl<T: Element> Drop for Lease<'_, T> {
    fn drop(&mut self) {
        let bytes = size_of_val(&**self);
        if let Some(array) = self.array.take()
            && let Ok(array) = array.cast(bytes)
        {
            self.cache.borrow_mut().buffers.put_back(self.slot, array);
        }
    }
}

impl<T: Element> std::fmt::Debug for Lease<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Lease({:?})", self.array())
    }
}
