//! The protocol of `duplex.rs` under loom. A mailbox's data is one of loom's cells, so any access that the
//! rounds' numbers don't order is reported.

use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use allcomm_shm::duplex::{RoundCounts, RoundWords};
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::thread;

/// Each mailbox changes hands, and comes back.
const ROUNDS: usize = 3;

/// What an end writes in a round.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Record {
    writer: usize,
    round: usize,
}

#[derive(Default)]
struct Mailbox {
    round: AtomicU64,
    record: UnsafeCell<Record>,
}

struct End {
    /// Rank 0's own mailbox comes first.
    mailboxes: Arc<[Mailbox; 2]>,
    rank: usize,
    /// An ordering to weaken, to show that the model would notice.
    weakens: Option<Ordering>,
}

impl RoundWords for End {
    fn load_round(&self, mailbox: usize, order: Ordering) -> u64 {
        self.mailbox(mailbox).round.load(self.order(order))
    }

    fn store_round(&self, mailbox: usize, round: u64, order: Ordering) {
        self.mailbox(mailbox).round.store(round, self.order(order));
    }
}

impl End {
    /// The mailbox that has this number for this end.
    fn mailbox(&self, mailbox: usize) -> &Mailbox {
        &self.mailboxes[mailbox ^ self.rank]
    }

    fn order(&self, order: Ordering) -> Ordering {
        if self.weakens == Some(order) { Relaxed } else { order }
    }

    /// Writes as early as the protocol lets it.
    fn run(&self) {
        let mut rounds = RoundCounts::default();
        let mut written = 0;
        for round in 0..ROUNDS {
            let fill = |mailbox, round| {
                let record = Record { writer: self.rank, round };
                // SAFETY: loom runs one thread at a time, and panics before an access that races.
                self.mailbox(mailbox).record.with_mut(|place| unsafe { *place = record });
            };
            while written < ROUNDS && rounds.write(self, |mailbox| fill(mailbox, written)) {
                written += 1;
            }
            // SAFETY: loom runs one thread at a time, and panics before an access that races.
            let take = |mailbox| self.mailbox(mailbox).record.with(|place| unsafe { *place });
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
        let mailboxes = Arc::default();
        let [mine, theirs] =
            [0, 1].map(|rank| End { mailboxes: Arc::clone(&mailboxes), rank, weakens });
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
