//! A queue for each peer and tag, in which every operation costs the same however much is waiting.

use std::collections::TryReserveError;

use rustc_hash::FxHashMap;

/// A peer and a tag.
pub(super) type Key = (u32, u32);

const NONE: u32 = u32::MAX;

#[derive(Debug)]
struct Item<T> {
    value: Option<T>,
    /// The next under the same key, or the next that is free.
    next: u32,
    /// Its neighbours in the order of all.
    older: u32,
    newer: u32,
}

/// It allocates only when it holds more than it ever has.
#[derive(Debug)]
pub(super) struct Queues<T> {
    items: Vec<Item<T>>,
    /// The first and the last under each key.
    ends: FxHashMap<Key, [u32; 2]>,
    free: u32,
    oldest: u32,
    newest: u32,
}

impl<T> Default for Queues<T> {
    fn default() -> Self {
        Self {
            items: Vec::new(),
            ends: FxHashMap::default(),
            free: NONE,
            oldest: NONE,
            newest: NONE,
        }
    }
}

impl<T> Queues<T> {
    #[inline]
    fn at(&mut self, index: u32) -> Option<&mut Item<T>> {
        self.items.get_mut(index as usize)
    }

    /// Makes sure that the next [`push`](Self::push) needs no memory.
    #[inline]
    pub fn try_reserve(&mut self) -> Result<(), TryReserveError> {
        self.items.try_reserve(usize::from(self.free == NONE))?;
        self.ends.try_reserve(1)
    }

    #[inline]
    pub fn push(&mut self, key: Key, value: T) {
        let item = Item { value: Some(value), next: NONE, older: self.newest, newer: NONE };
        let mut index = self.free;
        match self.at(index) {
            Some(free) => self.free = std::mem::replace(free, item).next,
            None => {
                index = self.items.len() as u32;
                self.items.push(item);
            }
        }
        match self.at(self.newest) {
            Some(newest) => newest.newer = index,
            None => self.oldest = index,
        }
        self.newest = index;
        let last = std::mem::replace(&mut self.ends.entry(key).or_insert([index, NONE])[1], index);
        self.at(last).into_iter().for_each(|last| last.next = index);
    }

    /// Takes the oldest under `key`.
    #[inline]
    pub fn pop(&mut self, key: Key) -> Option<T> {
        self.remove(key, |_| true)
    }

    /// Takes the oldest under `key` that `is_it`.
    #[inline]
    pub fn remove(&mut self, key: Key, is_it: impl Fn(&T) -> bool) -> Option<T> {
        let ends = self.ends.get_mut(&key)?;
        let mut before = NONE;
        let mut index = ends[0];
        while !self.items.get(index as usize)?.value.as_ref().is_some_and(&is_it) {
            before = index;
            index = self.items[index as usize].next;
        }
        let vacant = Item { value: None, next: self.free, older: NONE, newer: NONE };
        let Item { value, next, older, newer } =
            std::mem::replace(&mut self.items[index as usize], vacant);
        self.free = index;
        match self.items.get_mut(before as usize) {
            Some(before) => before.next = next,
            None => ends[0] = next,
        }
        match (before, next) {
            (NONE, NONE) => drop(self.ends.remove(&key)),
            (_, NONE) => ends[1] = before,
            _ => {}
        }
        *self.items.get_mut(older as usize).map_or(&mut self.oldest, |item| &mut item.newer) =
            newer;
        *self.items.get_mut(newer as usize).map_or(&mut self.newest, |item| &mut item.older) =
            older;
        value
    }

    pub fn first(&self, key: Key) -> Option<&T> {
        self.items[self.ends.get(&key)?[0] as usize].value.as_ref()
    }

    /// From the oldest.
    pub fn iter(&self) -> impl Iterator<Item = &T> + Clone {
        let at = |index: u32| self.items.get(index as usize);
        std::iter::successors(at(self.oldest), move |item| at(item.newer))
            .filter_map(|item| item.value.as_ref())
    }
}

#[test]
fn it_behaves_as_one_list_searched_from_the_front() {
    let mut random = fastrand::Rng::with_seed(4);
    let mut queues = Queues::default();
    let mut list = Vec::new();
    for value in 0..20_000 {
        let key = (random.u32(..3), random.u32(..3));
        let parity = random.u32(..3);
        let is_it = |value: &u32| value % 2 != parity;
        if random.usize(..40) >= list.len() {
            queues.push(key, value);
            list.push((key, value));
        } else {
            let index = list.iter().position(|item| item.0 == key && is_it(&item.1));
            assert_eq!(queues.remove(key, is_it), index.map(|index| list.remove(index).1));
        }
        assert!(queues.iter().eq(list.iter().map(|item| &item.1)));
        assert_eq!(queues.first(key), list.iter().find(|item| item.0 == key).map(|item| &item.1));
    }
    assert!(queues.items.len() <= 41);
}
