//! A rank's *audience*: the ranks that get its close notice, which are also those whose notices it gets.
//!
//! In a small communicator that is everyone. In a large one that would cost too many connections, so it is the
//! ranks a power of two away, and the *contacts*: those that the rank has had anything else to do with.

use std::collections::BTreeSet;

use crate::transport::comm::Comm;

/// Up to this many ranks, each writes to all the others.
pub(crate) const EVERYONE: usize = 256;

#[derive(Debug)]
pub(super) struct Audience {
    rank: usize,
    size: usize,
    /// The communicator is so large that the audience is not everyone.
    pub is_partial: bool,
    contacts: BTreeSet<usize>,
}

impl Audience {
    pub fn of(comm: &Comm) -> Self {
        let is_partial = comm.size() > EVERYONE && !comm.capabilities.connects_all_pairs;
        Self { rank: comm.rank, size: comm.size(), is_partial, contacts: BTreeSet::new() }
    }

    /// Makes sure that `other` is in it, and returns whether that rank is new.
    #[inline]
    pub fn add(&mut self, other: usize) -> bool {
        !self.contains(other) && self.contacts.insert(other)
    }

    /// Whether `other` is in it, or is this rank.
    #[inline]
    pub fn contains(&self, other: usize) -> bool {
        if !self.is_partial || other == self.rank {
            return true;
        }
        let distance = other.abs_diff(self.rank);
        let is_fixed = distance.is_power_of_two() || (self.size - distance).is_power_of_two();
        is_fixed || self.contacts.contains(&other)
    }

    /// Its ranks, in order.
    pub fn ranks(&self) -> Vec<usize> {
        let Self { rank, size, .. } = *self;
        if !self.is_partial {
            return (0..size).filter(|&other| other != rank).collect();
        }
        let distances = (0..=(size - 1).ilog2()).map(|bit| 1 << bit);
        let fixed = distances.flat_map(|step| [(rank + step) % size, (rank + size - step) % size]);
        let mut ranks = self.contacts.clone();
        ranks.extend(fixed);
        ranks.into_iter().collect()
    }
}

#[test]
fn a_large_communicators_audiences_are_mutual_and_small() {
    for size in [EVERYONE + 1, 512, 1000] {
        let of = |rank| Audience { rank, size, is_partial: true, contacts: BTreeSet::new() };
        for rank in (0..size).step_by(7) {
            let ranks = of(rank).ranks();
            assert!(ranks.len() <= 20 && !ranks.contains(&rank));
            assert!(ranks.iter().all(|&other| of(other).ranks().contains(&rank)));
            let is_new = |&other: &usize| of(rank).add(other);
            assert_eq!((0..size).filter(is_new).count(), size - 1 - ranks.len());
        }
    }
}
