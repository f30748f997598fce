//! A queue for each peer and tag, in which every operation costs the same however much is waiting.
//!
//! All items lie in one vector, and refer to each other by index. Each is on two lists: that of its key, and that of all
//! items in the order of their coming.

use std::collections::TryReserveError;

use rustc_hash::FxHashMap;

use super::pattern::Key;

/// The index that ends a list. No item has it, so looking it up gives `None`.
const NONE: u32 = u32::MAX;

#[derive(Debug)]
struct Item<T> {
    /// The value, unless the item is free.
    value: Option<T>,
    /// The next item with the same key, or for a free item the next that is free.
    next: u32,
    /// The items before and after it in the list of all.
    older: u32,
    newer: u32,
}

/// The ends of one key's list, which is never empty.
#[derive(Debug)]
struct Ends {
    first: u32,
    last: u32,
}

/// The queues of all keys. They allocate only when they hold more than they ever have.
#[derive(Debug)]
pub(super) struct Queues<T> {
    items: Vec<Item<T>>,
    ends: FxHashMap<Key, Ends>,
    first_free: u32,
    oldest: u32,
    newest: u32,
}

impl<T> Default for Queues<T> {
    fn default() -> Self {
        Self {
            items: Vec::new(),
            ends: FxHashMap::default(),
            first_free: NONE,
            oldest: NONE,
            newest: NONE,
        }
    }
}

impl<T> Queues<T> {
    /// Makes sure that the next [`push`](Self::push) needs no memory.
    #[inline]
    pub fn try_reserve(&mut self) -> Result<(), TryReserveError> {
        if self.first_free == NONE {
            self.items.try_reserve(1)?;
        }
        self.ends.try_reserve(1)
    }

    #[inline]
    pub fn push(&mut self, key: Key, value: T) {
        let item = Item { value: Some(value), next: NONE, older: self.newest, newer: NONE };
        let mut index = self.first_free;
        match self.items.get_mut(index as usize) {
            Some(free) => self.first_free = std::mem::replace(free, item).next,
            None => {
                index = self.items.len() as u32;
                self.items.push(item);
            }
        }
        match self.items.get_mut(self.newest as usize) {
            Some(newest) => newest.newer = index,
            None => self.oldest = index,
        }
        self.newest = index;
        let ends = self.ends.entry(key).or_insert(Ends { first: index, last: NONE });
        if let Some(last) = self.items.get_mut(ends.last as usize) {
            last.next = index;
        }
        ends.last = index;
    }

    /// Takes the oldest value with that `key`.
    #[inline]
    pub fn pop(&mut self, key: Key) -> Option<T> {
        self.remove(key, |_| true)
    }

    /// Takes the oldest value with that `key` that `is_wanted`.
    #[inline]
    pub fn remove(&mut self, key: Key, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
        let ends = self.ends.get_mut(&key)?;
        let mut previous = NONE;
        let mut index = ends.first;
        while !self.items.get(index as usize)?.value.as_ref().is_some_and(&is_wanted) {
            previous = index;
            index = self.items[index as usize].next;
        }
        let free = Item { value: None, next: self.first_free, older: NONE, newer: NONE };
        let item = std::mem::replace(&mut self.items[index as usize], free);
        self.first_free = index;

        match self.items.get_mut(previous as usize) {
            Some(previous) => previous.next = item.next,
            None => ends.first = item.next,
        }
        if item.next == NONE {
            ends.last = previous;
        }
        if ends.first == NONE {
            self.ends.remove(&key);
        }

        match self.items.get_mut(item.older as usize) {
            Some(older) => older.newer = item.newer,
            None => self.oldest = item.newer,
        }
        match self.items.get_mut(item.newer as usize) {
            Some(newer) => newer.older = item.older,
            None => self.newest = item.older,
        }
        item.value
    }

    /// The oldest value with that `key`.
    pub fn first(&self, key: Key) -> Option<&T> {
        let first = self.ends.get(&key)?.first;
        self.items[first as usize].value.as_ref()
    }

    /// All values, from the oldest.
    pub fn iter(&self) -> impl Iterator<Item = &T> + Clone {
        let item_at = |index: u32| self.items.get(index as usize);
        std::iter::successors(item_at(self.oldest), move |item| item_at(item.newer))
            .filter_map(|item| item.value.as_ref())
    }
}

#[test]
fn it_behaves_as_one_list_searched_from_the_front() {
    struct Listed {
        key: Key,
        value: u32,
    }
    let mut random = fastrand::Rng::with_seed(4);
    let mut queues = Queues::default();
    let mut list = Vec::new();
    for value in 0..20_000 {
        let key = Key { peer: random.u32(..3), tag: random.u32(..3) };
        let parity = random.u32(..3);
        let is_wanted = |value: &u32| value % 2 != parity;
        if random.usize(..40) >= list.len() {
            queues.push(key, value);
            list.push(Listed { key, value });
        } else {
            let index = list.iter().position(|item| item.key == key && is_wanted(&item.value));
            assert_eq!(queues.remove(key, is_wanted), index.map(|index| list.remove(index).value));
        }
        assert!(queues.iter().eq(list.iter().map(|item| &item.value)));
        let first = list.iter().find(|item| item.key == key);
        assert_eq!(queues.first(key), first.map(|item| &item.value));
    }
    assert!(queues.items.len() <= 41);
}
