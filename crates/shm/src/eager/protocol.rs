//! The protocol of the eager ring.
//!
//! Each rank has a *ring* of records, and [`SEGMENTS`] *segments* for the payloads that don't fit in
//! a record. Only their owner writes them. Calls are numbered from 1, and in call `n` every rank
//!
//! 1. writes its record and its payload, whether or not it sends anything,
//! 2. [publishes](Cursor::publish) them, by storing `n` in the record (release), and
//! 3. reads record `n` of each of its senders, once that [has published](has_published) it (acquire).
//!
//! So a rank that has published `n + 1` has done with everything of call `n`. That is how a writer
//! learns that it may use its memory again:
//!
//! - Twice in a lap of the ring, it waits for all ranks to have published the record of half a lap
//!   ago. That frees the [next half](Cursor::next_half) of its ring.
//! - Before it starts on a segment again, it waits for all ranks to be past the last call that had
//!   a payload there.
//!
//! A rank that is far behind may be waiting for a message that the writer only sends later. So the
//! writer may give up either wait, and put its record in its *backlog*, which has far more room. It
//! [publishes](Cursor::publish_in_backlog) that by storing `n` in a word of its own. Records are
//! published in order, so one that is no later than that word, and is not in the ring, is in the
//! backlog.
//!
//! The protocol is generic over its atomic words so that `tests/suite/eager_model.rs` can run this very
//! code under a model checker.

use std::sync::atomic::Ordering::{self, Acquire, Release};

/// The number of segments that each rank has.
pub const SEGMENTS: usize = 4;

/// The bytes of a segment. A payload is never split between two.
pub const SEGMENT_BYTES: usize = 128 << 10;

/// Payloads start on a pair of cache lines, because Intel CPUs fetch lines in pairs.
const PAYLOAD_ALIGNMENT: usize = 128;

/// The atomic words of all ranks, initially zero: in shared memory, or in a model checker.
pub trait Words {
    /// The number of records in a ring, which is even.
    const RECORDS: u64;
    /// Reads the number of the record that is in a slot of a rank's ring.
    fn load_number(&self, rank: usize, slot: usize, order: Ordering) -> u64;
    /// Writes the number of the record that is in a slot of a rank's ring.
    fn store_number(&self, rank: usize, slot: usize, number: u64, order: Ordering);
    /// Reads the number of the last record that a rank has put in its backlog.
    fn load_last_in_backlog(&self, rank: usize, order: Ordering) -> u64;
    /// Writes the number of the last record that a rank has put in its backlog.
    fn store_last_in_backlog(&self, rank: usize, number: u64, order: Ordering);
}

/// Returns the slot of a ring in which record `number` belongs.
#[inline]
pub fn slot_of<W: Words>(number: u64) -> usize {
    (number % W::RECORDS) as usize
}

/// Whether record `number` of `rank` is in its ring. If so, it can be read.
#[inline]
pub fn is_in_ring<W: Words>(words: &W, rank: usize, number: u64) -> bool {
    words.load_number(rank, slot_of::<W>(number), Acquire) == number
}

/// Whether `rank` has published record `number`, in its ring or in its backlog.
#[inline]
pub fn has_published<W: Words>(words: &W, rank: usize, number: u64) -> bool {
    words.load_number(rank, slot_of::<W>(number), Acquire) >= number
        || words.load_last_in_backlog(rank, Acquire) >= number
}

/// Returns the number of the last record that `rank` has published. This reads its whole ring.
pub fn last_published<W: Words>(words: &W, rank: usize) -> u64 {
    let in_ring = (0..W::RECORDS as usize).map(|slot| words.load_number(rank, slot, Acquire));
    in_ring.fold(words.load_last_in_backlog(rank, Acquire), u64::max)
}

/// The half of a rank's ring in which its next record belongs.
#[derive(Clone, Copy, Debug)]
pub struct Half {
    /// The record that all ranks must have published before this half is written. The first half of
    /// the first lap waits for none.
    pub awaits: Option<u64>,
    /// Whether all ranks' awaited records stay readable until this rank publishes again. They don't
    /// if it has put a record of this half in its backlog, which lets the others go a lap further.
    pub may_read_awaited: bool,
    /// The number of the first record after this half.
    end: u64,
}

/// A place for a payload in a rank's segments.
#[derive(Clone, Copy, Debug)]
pub struct PayloadPlace {
    /// The offset of the payload from the start of the first segment.
    pub offset: usize,
    /// What must happen before the payload is written.
    pub segment: SegmentUse,
    /// The cursor's count of bytes once the payload is written.
    end: usize,
}

/// The state of the segment that a payload goes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SegmentUse {
    /// The payload follows another in its segment, so it can be written at once.
    Continued,
    /// The payload is the first that its segment has ever held.
    First,
    /// The payload overwrites earlier ones.
    Repeated {
        /// The record that all ranks must have published first.
        awaits: u64,
    },
}

/// One rank's position in the protocol. The default is that before the first call.
#[derive(Debug, Default)]
pub struct Cursor {
    published: u64,
    /// The ring is known to have room for the records before this number.
    room_until: u64,
    /// The bytes of all payloads so far, with the gaps that were skipped at the ends of segments.
    written: usize,
    /// The last call that had a payload in each segment, or 0.
    last_users: [u64; SEGMENTS],
}

impl Cursor {
    /// Returns the number of the record that this rank published last.
    #[inline]
    pub fn published(&self) -> u64 {
        self.published
    }

    /// Returns the number of the record that this rank will publish next.
    #[inline]
    pub fn next(&self) -> u64 {
        self.published + 1
    }

    /// Whether the slot of the next record may be written. If not, the rank must first enter the
    /// [next half](Self::next_half).
    #[inline]
    pub fn has_slot(&self) -> bool {
        self.next() < self.room_until
    }

    /// Returns the half of the ring in which the next record belongs.
    pub fn next_half<W: Words>(&self) -> Half {
        let half_lap = W::RECORDS / 2;
        let first = self.published / half_lap * half_lap + 1;
        Half {
            awaits: first.checked_sub(half_lap).filter(|&earlier| earlier > 0),
            may_read_awaited: self.published < first,
            end: first + half_lap,
        }
    }

    /// Notes that all ranks have published the record that `half` awaits.
    pub fn enter(&mut self, half: Half) {
        self.room_until = half.end;
    }

    /// Finds the place for the next call's payload of `len` bytes.
    #[inline]
    pub fn next_place(&self, len: usize) -> PayloadPlace {
        assert!(len <= SEGMENT_BYTES);
        let len = len.next_multiple_of(PAYLOAD_ALIGNMENT);
        let mut start = self.written;
        if start % SEGMENT_BYTES + len > SEGMENT_BYTES {
            start = start.next_multiple_of(SEGMENT_BYTES);
        }
        let offset = start % (SEGMENTS * SEGMENT_BYTES);
        let last_user = self.last_users[offset / SEGMENT_BYTES];
        let segment = if !offset.is_multiple_of(SEGMENT_BYTES) {
            SegmentUse::Continued
        } else if last_user == 0 {
            SegmentUse::First
        } else {
            // This rank has made a call for each other segment since, so it doesn't await itself.
            SegmentUse::Repeated { awaits: last_user + 1 }
        };
        PayloadPlace { offset, segment, end: start + len }
    }

    /// Gives `place` to the next call, once all ranks have published any record that it awaits.
    #[inline]
    pub fn occupy(&mut self, place: PayloadPlace) {
        self.written = place.end;
        self.last_users[place.offset / SEGMENT_BYTES] = self.next();
    }

    /// Hands the next record of this `rank`, which is in its ring, to the others. This gives up
    /// reading their records of the last call.
    #[inline]
    pub fn publish<W: Words>(&mut self, words: &W, rank: usize) {
        self.published += 1;
        words.store_number(rank, slot_of::<W>(self.published), self.published, Release);
    }

    /// Does what [`publish`](Self::publish) does, for a record that is in this `rank`'s backlog.
    pub fn publish_in_backlog<W: Words>(&mut self, words: &W, rank: usize) {
        self.published += 1;
        words.store_last_in_backlog(rank, self.published, Release);
    }
}
