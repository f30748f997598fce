//! Queues from which any item can be taken at the same cost, however many are waiting.
//!
//! An item is an index into a vector of the caller's. A queue is a doubly linked list of such indices, oldest first. Queues
//! allocate only when they hold more than they ever have.

use std::collections::TryReserveError;

use rustc_hash::FxHashMap;

use super::pattern::{Key, MatchPattern};

/// The index that ends a list. No item has it, so looking it up gives `None`.
const NONE: u32 = u32::MAX;

/// The oldest and the newest item of a list.
#[derive(Clone, Copy, Debug)]
struct Ends {
    oldest: u32,
    newest: u32,
}

impl Default for Ends {
    fn default() -> Self {
        Self { oldest: NONE, newest: NONE }
    }
}

impl Ends {
    #[inline]
    fn first(self) -> Option<usize> {
        (self.oldest != NONE).then_some(self.oldest as usize)
    }
}

/// The items before and after one item of a list.
#[derive(Clone, Copy, Debug)]
struct Neighbours {
    older: u32,
    newer: u32,
}

/// The neighbours of each item, for lists that have no item in common.
#[derive(Debug, Default)]
struct Links(Vec<Neighbours>);

impl Links {
    /// Adds `item`, which is on no list, to the list with those `ends`.
    #[inline]
    fn push(&mut self, ends: &mut Ends, item: usize) {
        let neighbours = Neighbours { older: ends.newest, newer: NONE };
        if item >= self.0.len() {
            self.0.resize(item + 1, neighbours);
        }
        self.0[item] = neighbours;
        match self.0.get_mut(ends.newest as usize) {
            Some(newest) => newest.newer = item as u32,
            None => ends.oldest = item as u32,
        }
        ends.newest = item as u32;
    }

    /// Takes `item` off the list with those `ends`, which it is on.
    #[inline]
    fn remove(&mut self, ends: &mut Ends, item: usize) {
        let Neighbours { older, newer } = self.0[item];
        match self.0.get_mut(older as usize) {
            Some(before) => before.newer = newer,
            None => ends.oldest = newer,
        }
        match self.0.get_mut(newer as usize) {
            Some(after) => after.older = older,
            None => ends.newest = older,
        }
    }

    fn iter(&self, ends: Ends) -> impl Iterator<Item = usize> + Clone {
        let newer = |&item: &usize| {
            let newer = self.0[item].newer;
            (newer != NONE).then_some(newer as usize)
        };
        std::iter::successors(ends.first(), newer)
    }
}

/// One queue.
#[derive(Debug, Default)]
pub(super) struct Queue {
    links: Links,
    ends: Ends,
}

impl Queue {
    /// Adds an `item` that is not in the queue.
    #[inline]
    pub fn push(&mut self, item: usize) {
        self.links.push(&mut self.ends, item);
    }

    /// Takes out an `item` that is in the queue.
    #[inline]
    pub fn remove(&mut self, item: usize) {
        self.links.remove(&mut self.ends, item);
    }

    #[inline]
    pub fn first(&self) -> Option<usize> {
        self.ends.first()
    }
}

/// The queues of the patterns that have the same wildcards. None of them is empty.
#[derive(Debug, Default)]
struct Family {
    links: Links,
    ends: FxHashMap<Key, Ends>,
}

/// A queue for each pattern. An item may be in several, if their patterns differ in what they leave open.
#[derive(Debug, Default)]
pub(super) struct PatternQueues {
    families: [Family; 4],
}

/// The family of a `pattern`, and its key there, which has zero for a wildcard.
#[inline]
fn locate(pattern: MatchPattern) -> (usize, Key) {
    let family = 2 * usize::from(pattern.peer.is_none()) + usize::from(pattern.tag.is_none());
    (family, Key { peer: pattern.peer.unwrap_or(0) as u32, tag: pattern.tag.unwrap_or(0) })
}

impl PatternQueues {
    /// Makes sure that no memory is needed to [`push`](Self::push) `item` once to each family.
    pub fn try_reserve(&mut self, item: usize) -> Result<(), TryReserveError> {
        for Family { links: Links(links), ends } in &mut self.families {
            links.try_reserve((item + 1).saturating_sub(links.len()))?;
            ends.try_reserve(1)?;
        }
        Ok(())
    }

    pub fn push(&mut self, pattern: MatchPattern, item: usize) {
        let (family, key) = locate(pattern);
        let Family { links, ends } = &mut self.families[family];
        links.push(ends.entry(key).or_default(), item);
    }

    /// Takes out an `item` that is in the queue of that `pattern`.
    pub fn remove(&mut self, pattern: MatchPattern, item: usize) {
        let (family, key) = locate(pattern);
        let family = &mut self.families[family];
        let ends = family.ends.get_mut(&key).expect("the item is in that queue");
        family.links.remove(ends, item);
        if ends.first().is_none() {
            family.ends.remove(&key);
        }
    }

    pub fn first(&self, pattern: MatchPattern) -> Option<usize> {
        self.iter(pattern).next()
    }

    /// The items in the queue of that `pattern`, from the oldest.
    pub fn iter(&self, pattern: MatchPattern) -> impl Iterator<Item = usize> + Clone {
        let (family, key) = locate(pattern);
        let Family { links, ends } = &self.families[family];
        links.iter(ends.get(&key).copied().unwrap_or_default())
    }
}
