//! The receives that no message has matched. A message goes to the oldest that takes it.

use std::collections::VecDeque;

use super::queues::{Key, Queues};
use super::wire::End;

/// A receive that takes any rank, any tag, or both, which are then `None`.
#[derive(Debug)]
struct Wildcard<T> {
    wanted: (Option<usize>, Option<u32>),
    number: u64,
    value: T,
}

/// Receives are numbered in the order posted.
#[derive(Debug)]
pub(super) struct Posted<T> {
    exact: Queues<(u64, T)>,
    wildcards: VecDeque<Wildcard<T>>,
    count: u64,
}

impl<T: Copy + PartialEq> Posted<T> {
    pub fn new() -> Self {
        Self { exact: Queues::default(), wildcards: VecDeque::new(), count: 0 }
    }

    #[inline]
    pub fn push(&mut self, end: &End, value: T) {
        self.count += 1;
        match end.wanted() {
            (Some(_), Some(_)) => self.exact.push(end.key(), (self.count, value)),
            wanted => self.wildcards.push_back(Wildcard { wanted, number: self.count, value }),
        }
    }

    #[inline]
    fn wildcard_for(&self, (from, tag): Key) -> Option<usize> {
        self.wildcards.iter().position(|&Wildcard { wanted, .. }| {
            wanted.0.is_none_or(|it| it == from as usize) && wanted.1.is_none_or(|it| it == tag)
        })
    }

    /// Whether any takes a message with that `key`.
    pub fn takes(&self, key: Key) -> bool {
        self.exact.first(key).is_some() || self.wildcard_for(key).is_some()
    }

    #[inline]
    pub fn pop(&mut self, key: Key) -> Option<T> {
        let is_older = |&index: &usize| {
            self.exact.first(key).is_none_or(|exact| self.wildcards[index].number < exact.0)
        };
        match self.wildcard_for(key).filter(is_older) {
            Some(index) => self.wildcards.remove(index).map(|wildcard| wildcard.value),
            None => self.exact.pop(key).map(|exact| exact.1),
        }
    }

    /// Returns whether the receive of `end`, which has that `value`, was still here.
    pub fn remove(&mut self, end: &End, value: T) -> bool {
        match self.wildcards.iter().position(|wildcard| wildcard.value == value) {
            Some(index) => self.wildcards.remove(index).is_some(),
            None => self.exact.remove(end.key(), |exact| exact.1 == value).is_some(),
        }
    }

    /// The oldest that takes any rank.
    #[inline]
    pub fn first_of_any_rank(&self) -> Option<T> {
        self.wildcards.iter().find(|it| it.wanted.0.is_none()).map(|it| it.value)
    }

    pub fn all(&self) -> Vec<T> {
        let wildcards = self.wildcards.iter().map(|wildcard| wildcard.value);
        self.exact.iter().map(|exact| exact.1).chain(wildcards).collect()
    }
}
