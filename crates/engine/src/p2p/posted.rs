//! The receives that no message has matched. A message goes to the oldest that takes it.

use std::collections::VecDeque;

use super::pattern::{Key, MatchPattern};
use super::queues::Queues;

/// A posted receive.
#[derive(Clone, Copy, Debug)]
struct Receive {
    /// Its number in the order of posting, which tells whether a wildcard or an exact receive is the older.
    number: u64,
    /// The index of its entry.
    slot: usize,
}

/// A receive that takes any rank, any tag, or both.
#[derive(Debug)]
struct Wildcard {
    pattern: MatchPattern,
    receive: Receive,
}

/// The posted receives, each known by the slot of its entry.
#[derive(Debug, Default)]
pub(super) struct Posted {
    exact: Queues<Receive>,
    wildcards: VecDeque<Wildcard>,
    /// The number of receives that have ever been posted.
    count: u64,
}

impl Posted {
    #[inline]
    pub fn push(&mut self, pattern: MatchPattern, slot: usize) {
        self.count += 1;
        let receive = Receive { number: self.count, slot };
        match pattern.exact() {
            Some(key) => self.exact.push(key, receive),
            None => self.wildcards.push_back(Wildcard { pattern, receive }),
        }
    }

    /// The index of the oldest wildcard that takes a message with that `key`.
    #[inline]
    fn wildcard_for(&self, key: Key) -> Option<usize> {
        self.wildcards.iter().position(|wildcard| wildcard.pattern.takes(key))
    }

    /// Whether any receive takes a message with that `key`.
    pub fn takes(&self, key: Key) -> bool {
        self.exact.first(key).is_some() || self.wildcard_for(key).is_some()
    }

    /// Removes the oldest receive that takes a message with that `key`, and returns its slot.
    #[inline]
    pub fn pop(&mut self, key: Key) -> Option<usize> {
        if let Some(index) = self.wildcard_for(key) {
            let wildcard = self.wildcards[index].receive;
            if self.exact.first(key).is_none_or(|exact| wildcard.number < exact.number) {
                self.wildcards.remove(index);
                return Some(wildcard.slot);
            }
        }
        self.exact.pop(key).map(|exact| exact.slot)
    }

    /// Removes the receive in `slot`, and returns whether it was still here. If it is exact, it has that `key`.
    pub fn remove(&mut self, key: Key, slot: usize) -> bool {
        match self.wildcards.iter().position(|wildcard| wildcard.receive.slot == slot) {
            Some(index) => self.wildcards.remove(index).is_some(),
            None => self.exact.remove(key, |exact| exact.slot == slot).is_some(),
        }
    }

    /// The slot of the oldest receive that takes any rank.
    #[inline]
    pub fn first_of_any_rank(&self) -> Option<usize> {
        let first = self.wildcards.iter().find(|wildcard| wildcard.pattern.peer.is_none())?;
        Some(first.receive.slot)
    }

    /// The slots of all receives.
    pub fn slots(&self) -> Vec<usize> {
        let wildcards = self.wildcards.iter().map(|wildcard| &wildcard.receive);
        self.exact.iter().chain(wildcards).map(|receive| receive.slot).collect()
    }
}
