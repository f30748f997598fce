//! Values that wait in the order of their coming, of which any pattern finds its oldest at the same cost however many wait.
//!
//! The newest few lie in a row, which is searched. That is all that most programs need, and costs no hashing. An older value
//! is *indexed*: it is in the queue of each of the four patterns that take it.

use std::collections::{TryReserveError, VecDeque};

use super::pattern::{Key, MatchPattern};
use super::queues::PatternQueues;

/// The most values that are not indexed.
const MAX_RECENT: usize = 64;

#[derive(Debug)]
struct Keyed<T> {
    key: Key,
    value: T,
}

#[derive(Debug)]
pub(super) struct Backlog<T> {
    recent: VecDeque<Keyed<T>>,
    /// The indexed values, each in the place by which the queues know it.
    indexed: Vec<Option<Keyed<T>>>,
    free_places: Vec<usize>,
    queues: PatternQueues,
}

impl<T> Default for Backlog<T> {
    fn default() -> Self {
        Self {
            recent: VecDeque::new(),
            indexed: Vec::new(),
            free_places: Vec::new(),
            queues: PatternQueues::default(),
        }
    }
}

impl<T> Backlog<T> {
    /// Makes sure that the next [`push`](Self::push) needs no memory, and neither does taking values.
    #[inline]
    pub fn try_reserve(&mut self) -> Result<(), TryReserveError> {
        if self.recent.len() < MAX_RECENT {
            return self.recent.try_reserve(1);
        }
        if self.free_places.is_empty() {
            self.indexed.try_reserve(1)?;
            self.free_places.try_reserve(self.indexed.len() + 1)?;
        }
        self.queues.try_reserve(self.free_places.last().copied().unwrap_or(self.indexed.len()))
    }

    #[inline]
    pub fn push(&mut self, key: Key, value: T) {
        if self.recent.len() == MAX_RECENT {
            self.index_oldest();
        }
        self.recent.push_back(Keyed { key, value });
    }

    fn index_oldest(&mut self) {
        let oldest = self.recent.pop_front().expect("the row is full");
        let place = self.free_places.pop().unwrap_or_else(|| {
            self.indexed.push(None);
            self.indexed.len() - 1
        });
        for pattern in oldest.key.patterns() {
            self.queues.push(pattern, place);
        }
        self.indexed[place] = Some(oldest);
    }

    /// Takes the oldest value that fits the `pattern`.
    #[inline]
    pub fn take(&mut self, pattern: MatchPattern) -> Option<T> {
        if let Some(place) = self.queues.first(pattern) {
            return Some(self.take_indexed(place));
        }
        let position = self.recent.iter().position(|keyed| pattern.takes(keyed.key))?;
        self.recent.remove(position).map(|keyed| keyed.value)
    }

    fn take_indexed(&mut self, place: usize) -> T {
        let Keyed { key, value } = self.indexed[place].take().expect("a queue has the place");
        for pattern in key.patterns() {
            self.queues.remove(pattern, place);
        }
        self.free_places.push(place);
        value
    }

    /// The values that fit the `pattern`, from the oldest.
    #[inline]
    pub fn matching(&self, pattern: MatchPattern) -> impl Iterator<Item = &T> + Clone {
        let indexed = self.queues.iter(pattern).filter_map(|place| self.indexed[place].as_ref());
        let recent = self.recent.iter().filter(move |keyed| pattern.takes(keyed.key));
        indexed.chain(recent).map(|keyed| &keyed.value)
    }
}

#[test]
fn it_behaves_as_one_list_searched_from_the_front() {
    const MOST: usize = 4 * MAX_RECENT;
    let mut random = fastrand::Rng::with_seed(4);
    let mut backlog = Backlog::default();
    let mut list = Vec::new();
    for value in 0..20_000 {
        let key = Key { peer: random.u32(..5), tag: random.u32(..5) };
        let pattern = random.choice(key.patterns()).unwrap();
        if random.usize(..MOST) >= list.len() {
            backlog.try_reserve().unwrap();
            backlog.push(key, value);
            list.push(Keyed { key, value });
        } else {
            let position = list.iter().position(|keyed| pattern.takes(keyed.key));
            assert_eq!(backlog.take(pattern), position.map(|position| list.remove(position).value));
        }
        let expected = list.iter().filter(|keyed| pattern.takes(keyed.key));
        assert!(backlog.matching(pattern).eq(expected.map(|keyed| &keyed.value)));
    }
    assert!((1..MOST).contains(&backlog.indexed.len()), "places are used again");
}
