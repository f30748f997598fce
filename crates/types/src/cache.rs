//! A worker's cache of buffers by byte size: which is reused, and which makes way.
//!
//! Every rank of a node has the same entries in the same slots, and takes the same decisions. A buffer that has been handed
//! out is *leased*. Ranks may end their leases at different times, so before each request they
//! [agree](Cache::leased_on_node) on the slots that any of them still has leased: a `u128` with a bit for each slot.

use crate::error::{Error, ErrorKind, Result};

/// The most entries. A bit for each, and the size of a request, fit in the cache line that ranks wait on anyway.
const SLOTS: usize = 128;

const ALL_SLOTS: u128 = u128::MAX;

/// Whether a set of `slots` has that `slot`.
fn contains(slots: u128, slot: usize) -> bool {
    slots >> slot & 1 == 1
}

struct Entry<T> {
    bytes: usize,
    /// The number of the request that last took it.
    used: u64,
    /// It is `None` while this rank has it leased.
    buffer: Option<T>,
}

/// A buffer that has been taken out of a [`Cache`].
pub struct Leased<T> {
    /// The slot to [put it back](Cache::put_back) in.
    pub slot: usize,
    /// The buffer.
    pub buffer: T,
}

/// One rank's cache of buffers of type `T`.
pub struct Cache<T> {
    limit: usize,
    slots: Vec<Option<Entry<T>>>,
    /// The requests that reused a buffer.
    pub hits: u64,
    /// The requests that made one.
    pub misses: u64,
}

impl<T> Cache<T> {
    /// Makes an empty cache for buffers of `limit` bytes in all.
    pub fn new(limit: usize) -> Self {
        Self { limit, slots: Vec::new(), hits: 0, misses: 0 }
    }

    fn entries(&self) -> impl Iterator<Item = (usize, &Entry<T>)> + Clone {
        self.slots.iter().enumerate().filter_map(|(slot, entry)| Some((slot, entry.as_ref()?)))
    }

    /// The size of each buffer, in ascending order.
    pub fn sizes(&self) -> Vec<usize> {
        let mut sizes: Vec<_> = self.entries().map(|(_, entry)| entry.bytes).collect();
        sizes.sort_unstable();
        sizes
    }

    /// The slots that any rank of the node has leased, or `None` if the ranks ask for different `bytes`.
    ///
    /// `or_over_node` replaces the words that it is given by their bitwise or over the node's ranks.
    pub fn leased_on_node(
        &self,
        bytes: usize,
        or_over_node: impl FnOnce(&mut [u64]) -> Result<()>,
    ) -> Result<Option<u128>> {
        let mut own = 0u128;
        for (slot, entry) in self.entries() {
            if entry.buffer.is_none() {
                own |= 1 << slot;
            }
        }
        let mut words = [bytes as u64, !(bytes as u64), own as u64, (own >> u64::BITS) as u64];
        or_over_node(&mut words)?;
        // A bit that is set in one rank's size and clear in another's shows that the sizes differ.
        let [set_in_a_size, clear_in_a_size, low_slots, high_slots] = words;
        if set_in_a_size & clear_in_a_size != 0 {
            return Ok(None);
        }
        Ok(Some(u128::from(high_slots) << u64::BITS | u128::from(low_slots)))
    }

    /// The size of the longest request that would succeed while those slots are `leased`.
    pub fn unleased_bytes(&self, leased: u128) -> usize {
        self.limit - self.entries_in(leased).map(|entry| entry.bytes).sum::<usize>()
    }

    fn entries_in(&self, slots: u128) -> impl Iterator<Item = &Entry<T>> {
        self.entries().filter(move |&(slot, _)| contains(slots, slot)).map(|(_, entry)| entry)
    }

    /// Whether a buffer of so many `bytes` fits beside the entries in those `slots`.
    fn fits_beside(&self, slots: u128, bytes: usize) -> bool {
        self.entries_in(slots).count() < SLOTS && bytes <= self.unleased_bytes(slots)
    }

    /// Leases a free buffer of that size, or else one from `make`.
    pub fn lease(
        &mut self,
        bytes: usize,
        leased: u128,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Leased<T>> {
        let hit =
            self.entries().find(|&(slot, entry)| entry.bytes == bytes && !contains(leased, slot));
        let slot = match hit {
            Some((slot, _)) => {
                self.hits += 1;
                slot
            }
            None => {
                let slot = self.make_room(bytes, leased)?;
                self.slots[slot] = Some(Entry { bytes, used: 0, buffer: Some(make()?) });
                self.misses += 1;
                slot
            }
        };
        let entry = self.slots[slot].as_mut().expect("it was just found or made");
        entry.used = self.hits + self.misses;
        Ok(Leased { slot, buffer: entry.buffer.take().expect("it is free") })
    }

    /// Ends the lease of a `slot`.
    pub fn put_back(&mut self, slot: usize, buffer: T) {
        self.slots[slot].as_mut().expect("a leased entry stays").buffer = Some(buffer);
    }

    /// Evicts the least recently used buffers until `bytes` more fit, and returns an empty slot. If they can't fit, it
    /// evicts nothing.
    fn make_room(&mut self, bytes: usize, leased: u128) -> Result<usize> {
        if !self.fits_beside(leased, bytes) {
            let limit = self.limit;
            let why = if bytes > limit {
                format!("the cache's limit is {limit} bytes; give the worker a higher one")
            } else {
                format!("leases hold too many of the cache's {limit} bytes or {SLOTS} entries")
            };
            let message = format!("no room for {bytes} bytes: {why}");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        while !self.fits_beside(ALL_SLOTS, bytes) {
            let free = self.entries().filter(|&(slot, _)| !contains(leased, slot));
            let (oldest, _) =
                free.min_by_key(|(_, entry)| entry.used).expect("it fits without the free ones");
            self.slots[oldest] = None;
        }
        if let Some(empty) = self.slots.iter().position(Option::is_none) {
            return Ok(empty);
        }
        self.slots.push(None);
        Ok(self.slots.len() - 1)
    }
}

#[test]
fn a_slot_that_any_rank_has_leased_is_neither_reused_nor_evicted() {
    let alone = |_: &mut [u64]| Ok(());
    let mut cache = Cache::new(100);
    let first = cache.lease(60, 0, || Ok("first")).unwrap();
    assert_eq!(cache.leased_on_node(60, alone).unwrap(), Some(1 << first.slot));
    cache.put_back(first.slot, first.buffer);
    assert_eq!(cache.leased_on_node(60, alone).unwrap(), Some(0));

    let leased_elsewhere = 1 << first.slot;
    assert!(cache.lease(60, leased_elsewhere, || Ok("second")).is_err());
    assert_eq!(cache.lease(70, 0, || Ok("third")).unwrap().buffer, "third");
    assert_eq!(cache.sizes(), [70]);

    let with_a_peer_that_asks_for_61 = |words: &mut [u64]| {
        words[0] |= 61;
        words[1] |= !61;
        Ok(())
    };
    assert_eq!(cache.leased_on_node(60, with_a_peer_that_asks_for_61).unwrap(), None);
}
