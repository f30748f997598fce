//! The protocol of `eager/protocol.rs` under loom. Each record and each piece of a segment is one of
//! loom's cells, so any access that the protocol doesn't order is reported.
//!
//! Rank 0 sends in every call, and rank 1 receives.

use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use allcomm_shm::eager::protocol::{
    Cursor, SEGMENT_BYTES, SEGMENTS, SegmentUse, Words, has_published, is_in_ring, slot_of,
};
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::thread;

const SENDER: usize = 0;
const RECEIVER: usize = 1;

/// The model has a cell for each piece of this many bytes in a segment.
const PIECE: usize = SEGMENT_BYTES / 2;

/// Payloads of no length stay in their records. With a ring of four, these calls overwrite two.
const LAP_THE_RING: &[usize] = &[0; 6];

/// The first two payloads share a segment, and the last overwrites both. A ring of eight lets the
/// sender get that far while the receiver reads them, so only the wait for the segment holds it.
const REUSE_A_SEGMENT: &[usize] =
    &[PIECE, PIECE, SEGMENT_BYTES, SEGMENT_BYTES, SEGMENT_BYTES, SEGMENT_BYTES];

/// What the sender does when it has no room.
#[derive(Clone, Copy, Debug, PartialEq)]
enum WhenFull {
    Waits,
    UsesBacklog,
}

/// A mistake that the model makes on purpose, to show that it would notice one.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// The accesses to records' numbers that have this ordering are relaxed.
    RelaxedNumber(Ordering),
    /// The accesses to the backlog's word that have this ordering are relaxed.
    RelaxedBacklog(Ordering),
    NoWaitForRing,
    NoWaitForSegment,
}

#[derive(Clone, Copy, Debug)]
struct Scenario {
    /// The length of the sender's payload in each call.
    payloads: &'static [usize],
    when_full: WhenFull,
    fault: Option<Fault>,
}

/// Plain memory, whose accesses loom checks.
#[derive(Default)]
struct Data<T>(UnsafeCell<T>);

impl<T: Copy> Data<T> {
    fn read(&self) -> T {
        // SAFETY: loom runs one thread at a time, and panics before an access that races.
        self.0.with(|data| unsafe { *data })
    }

    fn write(&self, value: T) {
        // SAFETY: loom runs one thread at a time, and panics before an access that races.
        self.0.with_mut(|data| unsafe { *data = value });
    }
}

// SAFETY: loom runs one thread at a time, and checks every access to the cell.
unsafe impl<T> Sync for Data<T> {}

#[derive(Clone, Copy, Default)]
struct Record {
    number: u64,
    /// The payload's offset in the segments.
    offset: usize,
    len: usize,
}

/// The memory that one rank writes.
struct Area {
    numbers: Vec<AtomicU64>,
    records: Vec<Data<Record>>,
    /// Each piece holds the number of the call that wrote it.
    pieces: Vec<Data<u64>>,
    last_in_backlog: AtomicU64,
    /// The backlog is indexed by a call's number.
    backlog: Vec<Data<Record>>,
}

fn filled<T: Default>(len: usize) -> Vec<T> {
    (0..len).map(|_| T::default()).collect()
}

impl Area {
    fn new(records: usize, calls: usize) -> Self {
        Self {
            numbers: filled(records),
            records: filled(records),
            pieces: filled(SEGMENTS * SEGMENT_BYTES / PIECE),
            last_in_backlog: AtomicU64::new(0),
            backlog: filled(calls + 1),
        }
    }

    fn payload_of(&self, record: Record) -> &[Data<u64>] {
        &self.pieces[record.offset / PIECE..][..record.len / PIECE]
    }
}

struct Model<const RECORDS: u64> {
    areas: [Area; 2],
    scenario: Scenario,
}

impl<const RECORDS: u64> Words for Model<RECORDS> {
    const RECORDS: u64 = RECORDS;

    fn load_number(&self, rank: usize, slot: usize, order: Ordering) -> u64 {
        self.areas[rank].numbers[slot].load(self.weakened(Fault::RelaxedNumber, order))
    }

    fn store_number(&self, rank: usize, slot: usize, number: u64, order: Ordering) {
        self.areas[rank].numbers[slot].store(number, self.weakened(Fault::RelaxedNumber, order));
    }

    fn load_last_in_backlog(&self, rank: usize, order: Ordering) -> u64 {
        self.areas[rank].last_in_backlog.load(self.weakened(Fault::RelaxedBacklog, order))
    }

    fn store_last_in_backlog(&self, rank: usize, number: u64, order: Ordering) {
        self.areas[rank].last_in_backlog.store(number, self.weakened(Fault::RelaxedBacklog, order));
    }
}

impl<const RECORDS: u64> Model<RECORDS> {
    fn has(&self, fault: Fault) -> bool {
        self.scenario.fault == Some(fault)
    }

    fn weakened(&self, fault: fn(Ordering) -> Fault, order: Ordering) -> Ordering {
        if self.has(fault(order)) { Relaxed } else { order }
    }

    fn await_record(&self, rank: usize, number: u64) {
        while !has_published(self, rank, number) {
            thread::yield_now();
        }
    }

    /// Returns whether the peer of `rank` has published `number`, after waiting if `rank` does that.
    fn gets_room(&self, rank: usize, number: u64) -> bool {
        if rank == SENDER && self.scenario.when_full == WhenFull::UsesBacklog {
            return has_published(self, peer_of(rank), number);
        }
        self.await_record(peer_of(rank), number);
        true
    }

    /// Reads a record that `rank` has published, and returns it if it is in the ring.
    fn read_record(&self, rank: usize, number: u64) -> Option<Record> {
        let area = &self.areas[rank];
        if !is_in_ring(self, rank, number) {
            assert_eq!(area.backlog[number as usize].read().number, number);
            return None;
        }
        let record = area.records[slot_of::<Self>(number)].read();
        assert_eq!(record.number, number);
        Some(record)
    }

    /// Returns the offset of the next payload in the segments, or `None` if it goes in the backlog.
    fn find_room(&self, cursor: &mut Cursor, rank: usize, len: usize) -> Option<usize> {
        if !cursor.has_slot() {
            let half = cursor.next_half::<Self>();
            if let Some(earlier) = half.awaits
                && !self.has(Fault::NoWaitForRing)
            {
                if !self.gets_room(rank, earlier) {
                    return None;
                }
                // This is where a node compares the ranks' chains.
                if half.may_read_awaited {
                    self.read_record(peer_of(rank), earlier);
                }
            }
            cursor.enter(half);
        }
        if len == 0 {
            return Some(0);
        }
        let place = cursor.next_place(len);
        if let SegmentUse::Repeated { awaits } = place.segment
            && !self.has(Fault::NoWaitForSegment)
            && !self.gets_room(rank, awaits)
        {
            return None;
        }
        cursor.occupy(place);
        Some(place.offset)
    }

    fn publish(&self, cursor: &mut Cursor, rank: usize, len: usize) {
        let area = &self.areas[rank];
        let number = cursor.next();
        let Some(offset) = self.find_room(cursor, rank, len) else {
            area.backlog[number as usize].write(Record { number, offset: 0, len });
            cursor.publish_in_backlog(self, rank);
            return;
        };
        let record = Record { number, offset, len };
        for piece in area.payload_of(record) {
            piece.write(number);
        }
        area.records[slot_of::<Self>(number)].write(record);
        cursor.publish(self, rank);
    }

    fn send_all(&self) {
        let mut cursor = Cursor::default();
        for &len in self.scenario.payloads {
            self.publish(&mut cursor, SENDER, len);
        }
    }

    fn receive_all(&self) {
        let mut cursor = Cursor::default();
        for &len in self.scenario.payloads {
            self.publish(&mut cursor, RECEIVER, 0);
            let number = cursor.published();
            self.await_record(SENDER, number);
            if let Some(record) = self.read_record(SENDER, number) {
                assert_eq!(record.len, len);
                for piece in self.areas[SENDER].payload_of(record) {
                    assert_eq!(piece.read(), number);
                }
            }
        }
    }
}

fn peer_of(rank: usize) -> usize {
    if rank == SENDER { RECEIVER } else { SENDER }
}

/// Runs `scenario` on rings of so many records, in every order that has few enough preemptions.
fn check<const RECORDS: u64>(scenario: Scenario) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(2);
    checker.check(move || {
        let areas = std::array::from_fn(|_| Area::new(RECORDS as usize, scenario.payloads.len()));
        let model = Arc::new(Model::<RECORDS> { areas, scenario });
        let senders_model = model.clone();
        let sender = thread::spawn(move || senders_model.send_all());
        model.receive_all();
        sender.join().unwrap();
    });
}

fn lap_the_ring(when_full: WhenFull, fault: Option<Fault>) {
    check::<4>(Scenario { payloads: LAP_THE_RING, when_full, fault });
}

fn reuse_a_segment(when_full: WhenFull, fault: Option<Fault>) {
    check::<8>(Scenario { payloads: REUSE_A_SEGMENT, when_full, fault });
}

#[track_caller]
fn assert_noticed(run: fn(WhenFull, Option<Fault>), when_full: WhenFull, fault: Fault) {
    assert!(std::panic::catch_unwind(|| run(when_full, Some(fault))).is_err(), "{fault:?}");
}

#[test]
fn no_record_is_overwritten_under_its_reader() {
    lap_the_ring(WhenFull::Waits, None);
}

#[test]
fn no_segment_is_overwritten_under_its_reader() {
    reuse_a_segment(WhenFull::Waits, None);
}

#[test]
fn a_record_is_found_in_the_ring_or_in_the_backlog() {
    lap_the_ring(WhenFull::UsesBacklog, None);
    reuse_a_segment(WhenFull::UsesBacklog, None);
}

#[test]
fn every_ordering_is_needed() {
    for order in [Release, Acquire] {
        assert_noticed(lap_the_ring, WhenFull::Waits, Fault::RelaxedNumber(order));
        assert_noticed(lap_the_ring, WhenFull::UsesBacklog, Fault::RelaxedBacklog(order));
    }
}

#[test]
fn every_wait_for_room_is_needed() {
    assert_noticed(lap_the_ring, WhenFull::Waits, Fault::NoWaitForRing);
    assert_noticed(reuse_a_segment, WhenFull::Waits, Fault::NoWaitForSegment);
}
