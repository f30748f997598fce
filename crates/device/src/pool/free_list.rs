//! Free runs of memory: best fit, with adjacent ones joined.

use std::collections::{BTreeMap, BTreeSet};

/// A run of bytes within one slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub at: usize,
    pub len: usize,
    /// Whether it starts its slab. Slabs may be adjacent, but a block must lie in one.
    pub is_first: bool,
}

#[derive(Debug, Default)]
pub(super) struct FreeList {
    by_address: BTreeMap<usize, Run>,
    /// The length and the address of each run, which sorts the shortest first.
    by_len: BTreeSet<(usize, usize)>,
}

impl FreeList {
    pub fn insert(&mut self, mut run: Run) {
        let next = self.by_address.get(&(run.at + run.len)).filter(|next| !next.is_first);
        if let Some(&next) = next {
            run.len += self.remove(next).len;
        }
        let previous = self.by_address.range(..run.at).next_back().map(|(_, &previous)| previous);
        if let Some(previous) = previous
            && !run.is_first
            && previous.at + previous.len == run.at
        {
            run = Run { len: previous.len + run.len, ..self.remove(previous) };
        }
        self.add(run);
    }

    fn add(&mut self, run: Run) {
        self.by_address.insert(run.at, run);
        self.by_len.insert((run.len, run.at));
    }

    fn remove(&mut self, run: Run) -> Run {
        self.by_address.remove(&run.at);
        self.by_len.remove(&(run.len, run.at));
        run
    }

    /// Cuts `len` bytes from the start of the shortest run that has them.
    pub fn take(&mut self, len: usize) -> Option<Run> {
        let &(_, at) = self.by_len.range((len, 0)..).next()?;
        let run = self.remove(self.by_address[&at]);
        if run.len > len {
            self.add(Run { at: at + len, len: run.len - len, is_first: false });
        }
        Some(Run { len, ..run })
    }

    /// Removes `run` if exactly that is free, and returns whether it was.
    pub fn take_whole(&mut self, run: Run) -> bool {
        let is_free = self.by_address.get(&run.at) == Some(&run);
        if is_free {
            self.remove(run);
        }
        is_free
    }

    /// Takes over all the runs of `other`.
    pub fn absorb(&mut self, other: &mut FreeList) {
        for run in std::mem::take(other).by_address.into_values() {
            self.insert(run);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_address.is_empty()
    }
}

#[test]
fn adjacent_runs_join_unless_a_slab_starts_between_them() {
    let mut list = FreeList::default();
    for (at, is_first) in [(0, true), (20, false), (30, true), (10, false)] {
        list.insert(Run { at, len: 10, is_first });
    }
    assert_eq!(list.take(31), None);
    assert_eq!([10, 30].map(|len| list.take(len).unwrap().at), [30, 0]);
    assert!(list.is_empty());
}
