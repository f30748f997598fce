//! A worker's cache of buffers by byte size: which is reused, and which makes way.
//!
//! Every rank of a node has the same entries in the same slots, and takes the same decisions. Ranks may end their leases at different
//! times, so each request is given the slots that any of them has `leased`.

use crate::error::{Error, ErrorKind, Result};

/// The most entries: a bit for each, and the size, fit in the cache line that ranks wait on anyway.
const SLOTS: usize = 128;

struct Entry<T> {
    bytes: usize,
    /// The number of the request that last took it.
    used: u64,
    /// `None` while it is leased.
    buffer: Option<T>,
}

/// A buffer that has been taken out of a [`Cache`].
pub struct Leased<T> {
    /// The slot to [put it back](Cache::put_back) in.
    pub slot: usize,
    /// The buffer.
    pub buffer: T,
}

/// One rank's buffers.
pub struct Cache<T> {
    limit: usize,
    slots: Vec<Option<Entry<T>>>,
    /// The requests that reused a buffer.
    pub hits: u64,
    /// The requests that made one.
    pub misses: u64,
}

impl<T> Cache<T> {
    /// For buffers of `limit` bytes in all.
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

    /// What this rank gives to a bitwise or over its node, before a request for so many `bytes`.
    pub fn summary(&self, bytes: usize) -> [u64; 4] {
        let leased = self.entries().filter(|(_, entry)| entry.buffer.is_none());
        let mine = leased.fold(0u128, |slots, (slot, _)| slots | 1 << slot);
        [bytes as u64, !(bytes as u64), mine as u64, (mine >> 64) as u64]
    }

    /// The slots that any rank has leased, from the or of their summaries. `None` if they ask for different sizes.
    pub fn leased(any: [u64; 4]) -> Option<u128> {
        (any[0] & any[1] == 0).then_some(u128::from(any[2]) | u128::from(any[3]) << 64)
    }

    /// The longest request that would succeed.
    pub fn unleased_bytes(&self, leased: u128) -> usize {
        let held = self.entries().filter(|(slot, _)| leased >> slot & 1 == 1);
        self.limit - held.map(|(_, entry)| entry.bytes).sum::<usize>()
    }

    /// Leases a free buffer of that size, or else one from `make`. It returns its slot too.
    pub fn take(
        &mut self,
        bytes: usize,
        leased: u128,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<(usize, T)> {
        let Leased { slot, buffer } = self.lease(bytes, leased, make)?;
        Ok((slot, buffer))
    }

    /// Leases a free buffer of that size, or else one from `make`.
    pub fn lease(
        &mut self,
        bytes: usize,
        leased: u128,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Leased<T>> {
        let is_free = |slot: usize| leased >> slot & 1 == 0;
        let hit = self.entries().find(|&(slot, entry)| entry.bytes == bytes && is_free(slot));
        let slot = match hit.map(|(slot, _)| slot) {
            Some(slot) => {
                self.hits += 1;
                slot
            }
            None => {
                let slot = self.make_room(bytes, is_free)?;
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
                true => format!("the cache's limit is {limit} bytes; give the worker a higher one"),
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
