//! The protocol of `steps.rs` under loom, which tries the interleavings and the stale reads that a
//! weakly ordered CPU may produce. Slots are loom's cells, so any access that the flags don't order
//! is reported, whether or not it happens to read the right value.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use allcomm_shm::steps::{Flags, Steps};
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::thread;

/// How many times a rank looks for the others before it gives up.
const POLLS: usize = 2;

/// A way to break the protocol, to show that the model would notice.
#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    RelaxedStore,
    RelaxedLoad,
    ReadAfterPublish,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Payload {
    writer: usize,
    step: u64,
}

#[derive(Default)]
struct Slot {
    flag: AtomicU64,
    payload: UnsafeCell<Payload>,
}

struct Model {
    slots: Vec<[Slot; 2]>,
    flaw: Option<Flaw>,
}

impl Flags for Model {
    fn load(&self, rank: usize, parity: usize, order: Ordering) -> u64 {
        self.slots[rank][parity].flag.load(self.weakened(order, Flaw::RelaxedLoad))
    }

    fn store(&self, rank: usize, parity: usize, value: u64, order: Ordering) {
        self.slots[rank][parity].flag.store(value, self.weakened(order, Flaw::RelaxedStore));
    }
}

impl Model {
    fn weakened(&self, order: Ordering, by: Flaw) -> Ordering {
        if self.flaw == Some(by) { Ordering::Relaxed } else { order }
    }

    fn write(&self, rank: usize, parity: usize, step: u64) {
        // SAFETY: loom runs one thread at a time, and panics before an access that races.
        self.slots[rank][parity]
            .payload
            .with_mut(|payload| unsafe { *payload = Payload { writer: rank, step } });
    }

    fn read_all(&self, parity: usize, step: u64) {
        for (rank, slots) in self.slots.iter().enumerate() {
            // SAFETY: the cell is live, and loom fails the test if a write races with this read.
            let found = slots[parity].payload.with(|payload| unsafe { *payload });
            assert_eq!(found, Payload { writer: rank, step });
        }
    }

    /// Waits for the other ranks. Two ranks that spin could take turns for ever, so a rank gives up after a few polls. That
    /// hides no race: a poll that fails can only add order.
    fn all_arrive(&self, steps: &Steps) -> bool {
        for poll in 0..POLLS {
            if poll > 0 {
                thread::yield_now();
            }
            if steps.absent(self) == 0 {
                return true;
            }
        }
        false
    }

    /// Returns whether the rank took all its steps.
    fn be_rank(&self, rank: usize, last_step: u64) -> bool {
        let mut steps = Steps::new(rank, self.slots.len());
        for step in 1..=last_step {
            let previous = steps.reading();
            self.write(rank, steps.writing(), step);
            // The last moment at which the previous step may be read. A shared fold relies on it.
            if step > 1 {
                self.read_all(previous, step - 1);
            }
            steps.publish(self);
            if step > 1 && self.flaw == Some(Flaw::ReadAfterPublish) {
                self.read_all(previous, step - 1);
            }
            if !self.all_arrive(&steps) {
                return false;
            }
            self.read_all(steps.reading(), step);
        }
        true
    }
}

/// Tries the interleavings of so many `ranks` and `steps`. Step 3 is the first to reuse a slot. `preemptions` bounds how often a rank is interrupted; the
/// switches at which a rank waits are not counted.
fn explore(ranks: usize, steps: u64, preemptions: Option<usize>, flaw: Option<Flaw>) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = preemptions;
    let finished = Arc::new(AtomicUsize::new(0));
    let count = finished.clone();
    builder.check(move || {
        let slots = (0..ranks).map(|_| Default::default()).collect();
        let model = Rc::new(Model { slots, flaw });
        for rank in 1..ranks {
            let model = model.clone();
            thread::spawn(move || model.be_rank(rank, steps));
        }
        count.fetch_add(model.be_rank(0, steps).into(), Ordering::Relaxed);
    });
    let finished = finished.load(Ordering::Relaxed);
    println!("{finished} executions of {ranks} ranks reached step {steps}");
    assert!(finished > 1, "the model explored next to nothing");
}

#[test]
fn two_ranks_never_race() {
    explore(2, 4, None, None);
}

#[test]
fn three_ranks_never_race() {
    explore(3, 3, Some(1), None);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn publishing_needs_a_release() {
    explore(3, 3, Some(1), Some(Flaw::RelaxedStore));
}

#[test]
#[should_panic(expected = "Causality violation")]
fn waiting_needs_an_acquire() {
    explore(3, 3, Some(1), Some(Flaw::RelaxedLoad));
}

#[test]
#[should_panic(expected = "Causality violation")]
fn a_slot_may_not_be_read_after_the_next_publish() {
    explore(3, 3, Some(1), Some(Flaw::ReadAfterPublish));
}
