//! The word through which a lender revokes what it has lent to a reader.
//!
//! A reader touches lent memory only during a [`Visit`], which it starts at its [`Gate`]. A lender that gives up closes
//! the gate, which refuses later visits. Each ring of messages has a gate, and an [`AddressSpace`] has one for each rank.

use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::thread;
use std::time::Duration;

// These are the states of a gate.
const OPEN: u64 = 0;
const VISITED: u64 = 1;
const CLOSED: u64 = 2;

/// How long a lender sleeps between looks at a visit that it waits for.
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// One reader's way in to lent memory. It may lie in shared memory, where zeros are an open gate.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct Gate(AtomicU64);

/// The right to touch memory that other ranks have lent. It ends when it is dropped.
#[derive(Debug)]
#[must_use]
pub struct Visit<'a>(&'a Gate);

impl Gate {
    /// Opens a gate that no other rank can reach yet, whatever its state was.
    pub fn reset(&self) {
        self.0.store(OPEN, Relaxed);
    }

    /// Starts a visit, or returns `None` if the gate has been closed. The reader makes one visit at a time.
    #[inline]
    pub fn enter(&self) -> Option<Visit<'_>> {
        self.0.compare_exchange(OPEN, VISITED, Acquire, Relaxed).ok()?;
        Some(Visit(self))
    }

    /// Ends a visit, and returns whether the gate is still open.
    #[inline]
    fn leave(&self) -> bool {
        self.0.compare_exchange(VISITED, OPEN, AcqRel, Relaxed).is_ok()
    }

    /// Closes the gate of a reader in this process, once any visit under way has ended.
    #[cold]
    pub fn close_after_visit(&self) {
        while self.0.compare_exchange(OPEN, CLOSED, AcqRel, Acquire) == Err(VISITED) {
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Closes the gate of a reader in another process, which finds out when it [ends](Visit::end_unrevoked) its visit.
    #[cold]
    pub fn close_now(&self) {
        self.0.swap(CLOSED, AcqRel);
    }
}

impl Visit<'_> {
    /// Ends the visit, and returns whether the loans held throughout it. If not, what was read is worthless.
    pub(crate) fn end_unrevoked(self) -> bool {
        ManuallyDrop::new(self).0.leave()
    }
}

impl Drop for Visit<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.leave();
    }
}

/// A gate in a pair of cache lines of its own, so that a visit costs no transfer between cores.
#[derive(Debug, Default)]
#[repr(align(128))]
struct PaddedGate(Gate);

/// The gates of a communicator's ranks, if those are threads of one process and so can use each other's arrays in place.
#[derive(Debug)]
pub struct AddressSpace {
    gates: Box<[PaddedGate]>,
}

impl AddressSpace {
    /// Makes an open gate for each of `ranks` ranks.
    pub fn new(ranks: usize) -> Self {
        Self { gates: (0..ranks).map(|_| PaddedGate::default()).collect() }
    }

    /// Lets `rank` touch the arrays that the others have passed to the call in progress. Returns `None` once some rank
    /// has given up.
    #[inline]
    pub fn visit(&self, rank: usize) -> Option<Visit<'_>> {
        self.gates[rank].0.enter()
    }

    /// Closes all gates, so that on return no rank touches another's arrays again.
    ///
    /// The caller has no visit of its own, and has told the others that it has given up, so that none waits for it inside
    /// a visit.
    #[cold]
    pub fn close(&self) {
        for PaddedGate(gate) in &self.gates {
            gate.close_after_visit();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn closing_an_address_space_waits_for_a_visit_and_refuses_later_ones() {
        let space = AddressSpace::new(2);
        let has_left = AtomicBool::new(false);
        let visit = space.visit(1).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                space.close();
                assert!(has_left.load(Relaxed));
            });
            thread::sleep(Duration::from_millis(5));
            has_left.store(true, Relaxed);
            drop(visit);
        });
        assert!(space.visit(0).is_none() && space.visit(1).is_none());
    }

    #[test]
    fn a_reader_that_is_not_waited_for_finds_out_afterwards() {
        let gate = Gate::default();
        assert!(gate.enter().unwrap().end_unrevoked());
        let visit = gate.enter().unwrap();
        gate.close_now();
        assert!(!visit.end_unrevoked());
        assert!(gate.enter().is_none());
    }
}
