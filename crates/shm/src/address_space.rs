//! What lets ranks that are threads of one process use each other's arrays where they lie.
//!
//! A rank that gives up on a call gets its arrays back, and may free them. So the others touch them only
//! inside a [`Visit`], and a rank that gives up first [closes](AddressSpace::close) the address space,
//! which waits for the visits under way and refuses later ones.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

/// In a pair of cache lines of its own, so that a visit costs no transfer between cores.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Visits(AtomicUsize);

/// Shared by the ranks of one communicator.
#[derive(Debug)]
pub struct AddressSpace {
    is_closed: AtomicBool,
    visits: Box<[Visits]>,
}

/// The right to touch arrays that the other ranks have passed to the call in progress.
#[derive(Debug)]
#[must_use]
pub struct Visit<'a>(&'a Visits);

impl AddressSpace {
    /// For that many ranks.
    pub fn new(ranks: usize) -> Self {
        Self { is_closed: false.into(), visits: (0..ranks).map(|_| Visits::default()).collect() }
    }

    /// `None` once some rank has given up.
    #[inline]
    pub fn visit(&self, rank: usize) -> Option<Visit<'_>> {
        let visit = Visit(&self.visits[rank]);
        // Either this load sees the closing, or the closer's sees this count.
        visit.0.0.fetch_add(1, SeqCst);
        (!self.is_closed.load(SeqCst)).then_some(visit)
    }

    /// On return no rank touches another's arrays again. The caller has no visit of its own, and has told
    /// the others that it has given up, so that none waits for it inside a visit.
    #[cold]
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        std::sync::atomic::fence(SeqCst);
        while self.visits.iter().any(|visits| visits.0.load(Acquire) > 0) {
            thread::sleep(Duration::from_micros(50));
        }
    }
}

impl Drop for Visit<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Release);
    }
}
