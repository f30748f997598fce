//! The cache, and the leases on its buffers.
//!
//! Every rank of a node has the same entries in the same slots, and takes the same decisions. Ranks may
//! end their leases at different times, so each request begins by pooling which slots are taken.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use allcomm::{Communicator, Device, Element, Error, ErrorKind, Layout, Op, Result, SharedArray};

use crate::agreement;

/// The most entries: a bit for each, and the size, fit in the cache line that ranks wait on anyway.
const SLOTS: usize = 128;

struct Entry {
    bytes: usize,
    /// The number of the request that last took it.
    used: u64,
    /// `None` while it is leased.
    array: Option<SharedArray<u8>>,
}

pub(crate) struct Cache {
    limit: usize,
    /// The job's number for each rank of the node.
    ranks: Vec<usize>,
    slots: Vec<Option<Entry>>,
    hits: u64,
    misses: u64,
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

impl Cache {
    pub fn new(limit: usize, ranks: Vec<usize>) -> Self {
        Self { limit, ranks, slots: Vec::new(), hits: 0, misses: 0 }
    }

    fn entries(&self) -> impl Iterator<Item = (usize, &Entry)> + Clone {
        self.slots.iter().enumerate().filter_map(|(slot, entry)| Some((slot, entry.as_ref()?)))
    }

    pub fn stats(&self) -> CacheStats {
        let mut sizes: Vec<_> = self.entries().map(|(_, entry)| entry.bytes).collect();
        sizes.sort_unstable();
        CacheStats { sizes, hits: self.hits, misses: self.misses }
    }

    /// The slots that any rank of the node has leased, if they all ask for the same `bytes`.
    fn leased_on(&self, node: &Communicator, bytes: usize) -> Result<u128> {
        let leased = self.entries().filter(|(_, entry)| entry.array.is_none());
        let mine = leased.fold(0u128, |slots, (slot, _)| slots | 1 << slot);
        let mut any = [bytes as u64, !(bytes as u64), mine as u64, (mine >> 64) as u64];
        node.all_reduce_in_place(&mut any, Op::BitOr)?;
        if any[0] & any[1] != 0 {
            return Err(agreement::differing((node, Some(&self.ranks)), "size in bytes", bytes)?);
        }
        Ok(u128::from(any[2]) | u128::from(any[3]) << 64)
    }

    /// The longest request that would succeed. All ranks of the node call it together.
    pub fn unleased_bytes(&self, node: &Communicator) -> Result<usize> {
        let leased = self.leased_on(node, 0)?;
        let held = self.entries().filter(|(slot, _)| leased >> slot & 1 == 1);
        Ok(self.limit - held.map(|(_, entry)| entry.bytes).sum::<usize>())
    }

    /// A slot, and its buffer of `bytes`.
    fn take(
        &mut self,
        node: &Communicator,
        device: Option<&Device>,
        bytes: usize,
    ) -> Result<(usize, SharedArray<u8>)> {
        let leased = self.leased_on(node, bytes)?;
        let is_free = |slot: usize| leased >> slot & 1 == 0;
        let hit = self.entries().find(|&(slot, entry)| entry.bytes == bytes && is_free(slot));
        let slot = match hit.map(|(slot, _)| slot) {
            Some(slot) => {
                self.hits += 1;
                slot
            }
            None => {
                let slot = self.make_room(bytes, is_free)?;
                let mut array = node.shared_array(bytes)?;
                let pinned = device.map_or(Ok(()), |device| array.pin(device));
                agreement::confirm((node, Some(&self.ranks)), ("size in bytes", bytes), pinned)?;
                self.slots[slot] = Some(Entry { bytes, used: 0, array: Some(array) });
                self.misses += 1;
                slot
            }
        };
        let entry = self.slots[slot].as_mut().expect("it was just found or made");
        entry.used = self.hits + self.misses;
        Ok((slot, entry.array.take().expect("it is free")))
    }

    /// Evicts until `bytes` more fit, and returns an empty slot. If they can't, it evicts nothing.
    fn make_room(&mut self, bytes: usize, is_free: impl Fn(usize) -> bool) -> Result<usize> {
        let fits = |cache: &Self, counts: &dyn Fn(usize) -> bool| {
            let sizes =
                cache.entries().filter(|&(slot, _)| counts(slot)).map(|(_, entry)| entry.bytes);
            sizes.clone().count() < SLOTS && bytes <= cache.limit - sizes.sum::<usize>()
        };
        if !fits(self, &|slot| !is_free(slot)) {
            let limit = self.limit;
            let why = match bytes > limit {
                true => format!("the cache's limit is {limit} bytes; see Worker::with_limit"),
                false => {
                    format!("leases hold too many of the cache's {limit} bytes or {SLOTS} entries")
                }
            };
            return Err(Error::new(
                ErrorKind::OutOfMemory,
                format!("no room for {bytes} bytes: {why}"),
            ));
        }
        while !fits(self, &|_| true) {
            let free = self.entries().filter(|&(slot, _)| is_free(slot));
            let (oldest, _) =
                free.min_by_key(|(_, entry)| entry.used).expect("without them it fits");
            self.slots[oldest] = None;
        }
        Ok(self.slots.iter().position(Option::is_none).unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        }))
    }
}

/// The sole use of a cached buffer, until it is dropped. It dereferences to a slice, and collectives read
/// any part of that in place.
pub struct Lease<'a, T: Element> {
    cache: &'a RefCell<Cache>,
    slot: usize,
    array: Option<SharedArray<T>>,
}

impl<'a, T: Element> Lease<'a, T> {
    pub(crate) fn take(
        cache: &'a RefCell<Cache>,
        node: &Communicator,
        device: Option<&Device>,
        layout: Layout,
    ) -> Result<Self> {
        let bytes = layout.len().saturating_mul(size_of::<T>());
        let (slot, array) =
            cache.borrow_mut().take(node, device, bytes).map_err(|error| error.during("shared"))?;
        Ok(Self { cache, slot, array: Some(array.cast(layout).expect("the entry has that size")) })
    }

    /// The buffer with its layout.
    pub fn array(&self) -> &SharedArray<T> {
        self.array.as_ref().expect("only dropping takes it")
    }

    /// The same, for a collective to write. Replacing the array costs the cache that entry.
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
        if let Some(entry) = &mut self.cache.borrow_mut().slots[self.slot] {
            entry.array = self.array.take().and_then(|array| array.cast(entry.bytes).ok());
        }
    }
}

impl<T: Element> std::fmt::Debug for Lease<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Lease({:?})", self.array())
    }
}
