//! The protocol of `ring.rs` under loom. The data of each line is one of loom's cells, so any access that
//! the stamps and the head don't order is reported.

use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use allcomm_shm::ring::{Head, Tail, Words, stamp};
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::thread;

/// The records' lengths. They lap the ring, one runs past its end, and one starts on another's data.
const RECORDS: [u64; 4] = [2, 2, 2, 1];

/// A kind of atomic word in the ring.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Word {
    Stamp,
    Head,
}

/// An ordering of one kind of word that is made relaxed, to show that the model would notice.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Weakened {
    word: Word,
    order: Ordering,
}

#[derive(Default)]
struct Line {
    first_word: AtomicU64,
    /// The rest of the line, which holds the number of its record.
    data: UnsafeCell<usize>,
}

#[derive(Default)]
struct Model {
    /// The ring's three lines, and a spare one.
    lines: [Line; 4],
    head: AtomicU64,
    weakened: Option<Weakened>,
}

impl Model {
    fn order(&self, word: Word, order: Ordering) -> Ordering {
        if self.weakened == Some(Weakened { word, order }) { Relaxed } else { order }
    }
}

impl Words for Model {
    const LINES: u64 = 3;

    fn load_stamp(&self, line: usize, order: Ordering) -> u64 {
        self.lines[line].first_word.load(self.order(Word::Stamp, order))
    }

    fn store_stamp(&self, line: usize, value: u64, order: Ordering) {
        self.lines[line].first_word.store(value, self.order(Word::Stamp, order));
    }

    fn load_head(&self, order: Ordering) -> u64 {
        self.head.load(self.order(Word::Head, order))
    }

    fn store_head(&self, value: u64, order: Ordering) {
        self.head.store(value, self.order(Word::Head, order));
    }
}

fn write_all(ring: &Model) {
    let mut tail = Tail::default();
    let mut position = 0;
    for (number, lines) in RECORDS.into_iter().enumerate() {
        let fill = |first: usize| {
            for (offset, Line { first_word, data }) in
                ring.lines[first..][..lines as usize].iter().enumerate()
            {
                // SAFETY: loom runs one thread at a time, and panics before an access that races.
                data.with_mut(|data| unsafe { *data = number });
                if offset > 0 {
                    // The worst data there is: what the reader will look for here in the next lap.
                    first_word.store(stamp(position + offset as u64 + Model::LINES, 1), Relaxed);
                }
            }
        };
        while !tail.write(ring, lines, fill) {
            thread::yield_now();
        }
        position += lines;
    }
}

fn check(weakened: Option<Weakened>) {
    loom::model(move || {
        // Loom's threads take turns on one real thread.
        let ring = Rc::new(Model { weakened, ..Model::default() });
        let theirs = ring.clone();
        let mut head = Head::default();
        let writer = thread::spawn(move || write_all(&theirs));
        for (number, expected) in RECORDS.into_iter().enumerate() {
            let take = |first: usize, lines: u64| {
                assert_eq!(lines, expected);
                for Line { data, .. } in &ring.lines[first..][..lines as usize] {
                    // SAFETY: loom runs one thread at a time, and panics before an access that races.
                    assert_eq!(data.with(|data| unsafe { *data }), number);
                }
            };
            while head.read(&*ring, take).is_none() {
                thread::yield_now();
            }
        }
        writer.join().unwrap();
    });
}

#[test]
fn every_record_arrives_whole_and_in_order() {
    check(None);
}

#[test]
fn every_ordering_is_needed() {
    for word in [Word::Stamp, Word::Head] {
        for order in [Release, Acquire] {
            let weakened = Weakened { word, order };
            assert!(std::panic::catch_unwind(|| check(Some(weakened))).is_err(), "{weakened:?}");
        }
    }
}
