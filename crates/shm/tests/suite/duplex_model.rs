//! The protocol of `duplex.rs` under loom. A slot's data is one of loom's cells, so any access that the
//! rounds' numbers don't order is reported.

use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use allcomm_shm::duplex::{RoundCounts, RoundWords};
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::thread;

/// Each slot changes hands, and comes back.
const ROUNDS: usize = 3;

/// What an end writes in a round.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Record {
    writer: usize,
    round: usize,
}

#[derive(Default)]
struct Slot {
    round: AtomicU64,
    record: UnsafeCell<Record>,
}

struct End {
    /// Rank 0's own slot comes first.
    slots: Arc<[Slot; 2]>,
    rank: usize,
    /// An ordering to weaken, to show that the model would notice.
    weakens: Option<Ordering>,
}

impl RoundWords for End {
    fn load_round(&self, slot: usize, order: Ordering) -> u64 {
        self.slot(slot).round.load(self.order(order))
    }

    fn store_round(&self, slot: usize, round: u64, order: Ordering) {
        self.slot(slot).round.store(round, self.order(order));
    }
}

impl End {
    /// The slot that has this number for this end.
    fn slot(&self, slot: usize) -> &Slot {
        &self.slots[slot ^ self.rank]
    }

    fn order(&self, order: Ordering) -> Ordering {
        if self.weakens == Some(order) { Relaxed } else { order }
    }

    /// Writes as early as the protocol lets it.
    fn run(&self) {
        let mut rounds = RoundCounts::default();
        let mut written = 0;
        for round in 0..ROUNDS {
            let fill = |slot, round| {
                let record = Record { writer: self.rank, round };
                // SAFETY: loom runs one thread at a time, and panics before an access that races.
                self.slot(slot).record.with_mut(|place| unsafe { *place = record });
            };
            while written < ROUNDS && rounds.write(self, |slot| fill(slot, written)) {
                written += 1;
            }
            // SAFETY: loom runs one thread at a time, and panics before an access that races.
            let take = |slot| self.slot(slot).record.with(|place| unsafe { *place });
            let found = loop {
                match rounds.read(self, take) {
                    Some(found) => break found,
                    None => thread::yield_now(),
                }
            };
            assert_eq!(found, Record { writer: 1 - self.rank, round });
        }
    }
}

fn check(weakens: Option<Ordering>) {
    loom::model(move || {
        let slots = Arc::default();
        let [mine, theirs] = [0, 1].map(|rank| End { slots: Arc::clone(&slots), rank, weakens });
        let other = thread::spawn(move || theirs.run());
        mine.run();
        other.join().unwrap();
    });
}

#[test]
fn every_round_arrives_whole_and_in_order() {
    check(None);
}

#[test]
fn both_orderings_are_needed() {
    for weakened in [Release, Acquire] {
        assert!(std::panic::catch_unwind(|| check(Some(weakened))).is_err(), "{weakened:?}");
    }
}
