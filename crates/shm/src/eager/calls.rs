//! Eager calls, in which a rank waits only for those whose data it needs, so that a sender runs ahead.
//!
//! Each rank has a ring of [`RECORDS`] records and [`SEGMENTS`] segments for payloads, which only it writes. In
//! its `n`th eager call every rank publishes record `n`, whether or not it sends, and then reads record `n` of its
//! senders. So publishing `n + 1` says that it has done with all that belongs to `n`.
//!
//! Twice a lap a rank waits for all to have published the record of half a lap ago, which frees the next half. Before it
//! reuses a segment, it waits for all to be past the last call that used that.
//!
//! A rank that is far behind may be waiting for a message that this one sends later. So if it makes no call for a while, this rank
//! stops waiting for room, and puts its records in its [`Backlog`]. A word after its ring gives the last record that it has put there.
//! Records are published in order, so one that is not in the ring and is no later than that is in the backlog.
//!
//! A record holds a *chain*: a hash of all its rank's eager calls. Whoever reads a record compares that, so a difference
//! that no receiver met is found within a lap, at the next [step](crate::steps), or when the last rank signs off.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use allcomm_reduce::{prefetch, prefetch_to_write};
use allcomm_types::Error;
use allcomm_types::trace::{Phase, Timer};

use crate::eager::backlog::Backlog;
use crate::eager::state::{Eager, FIRST_SEGMENT, SEGMENT, SEGMENTS};
use crate::node::{Header, Node, Wait};

const RECORDS: u64 = 128;
const HALF_LAP: u64 = RECORDS / 2;
const INLINE: usize = 88;

/// The bytes of a ring, after which comes the number of its rank's last record in the backlog.
const RING: usize = RECORDS as usize * size_of::<Record>();

/// A rank has stalled if it publishes nothing between two looks this far apart. One that is only slow holds the others back, which
/// keeps their calls in the ring.
const STALL: Duration = Duration::from_millis(5);

/// How many calls ahead a rank asks for the line of its own record, and for that of a sender's. A line takes about two short calls to
/// come.
const READIED: u64 = 8;
const FETCHED: u64 = 3;

/// The first 24 bytes of a payload share a cache line with the rest.
#[repr(C, align(128))]
struct Record {
    number: AtomicU64,
    chain: u32,
    /// Where the payload is, from the start of the rank's area.
    at: u32,
    header: Header,
    inline: [u8; INLINE],
}

/// What ranks compare of a record, wherever that is.
#[derive(Clone, Copy)]
struct Summary {
    chain: u32,
    header: Header,
}

/// What a rank waits for another's record for.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    Data,
    /// Room for the next call, with its payload of so many bytes.
    Room(usize),
}

/// Why an eager call ends the node's use.
#[derive(Debug)]
pub enum Halt {
    /// The wait has failed, or there is no memory.
    Failed(Error),
    /// Another rank's calls are not this one's.
    Differed {
        /// That rank.
        rank: usize,
        /// Its header and this rank's, at one place in their calls. If they match, an earlier call didn't.
        headers: [Header; 2],
    },
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Node {
    /// The most bytes in an eager call's payload.
    pub const MAX_EAGER: usize = SEGMENT;

    /// A hash of this rank's eager calls, and zero before the first.
    #[inline]
    pub fn chain(&self) -> u64 {
        self.eager.chain
    }

    #[inline]
    fn eager_at(&self, rank: usize, at: usize) -> *mut u8 {
        assert!(rank < self.size());
        self.segment().as_ptr().wrapping_add(self.eager.first + rank * Eager::AREA + at)
    }

    #[inline]
    fn record(&self, rank: usize, number: u64) -> *mut Record {
        self.eager_at(rank, (number % RECORDS) as usize * size_of::<Record>()).cast()
    }

    /// Lets this rank run further ahead than its ring allows. All ranks pass one file, before their first eager call.
    pub fn use_backlog(&mut self, backlog: Backlog) {
        self.eager.backlog = Some(Box::new(backlog));
    }

    fn backlog(&mut self) -> &mut Backlog {
        self.eager.backlog.as_mut().expect("all ranks have one if any has used it")
    }

    /// Whether this rank is waiting in an eager call, and not in a step.
    pub fn is_in_eager_wait(&self) -> bool {
        self.eager.awaited.is_some()
    }

    /// Whether this rank is waiting in an eager call for a record that `rank` has yet to publish.
    pub fn awaits_record_of(&self, rank: usize) -> bool {
        self.eager
            .awaited
            .is_some_and(|(awaited, number)| awaited == rank && !self.has_published(rank, number))
    }

    /// Whether this rank is waiting for a sender's data in an eager call.
    pub fn awaits_data(&self) -> bool {
        self.eager.awaited.is_some() && self.eager.awaits_data
    }

    /// The number of the record that is in the place of `number` in `rank`'s ring.
    #[inline]
    fn number_in_ring(&self, rank: usize, number: u64) -> u64 {
        // SAFETY: the record is mapped, and the field is atomic.
        unsafe { &(*self.record(rank, number)).number }.load(Acquire)
    }

    #[inline]
    fn is_in_ring(&self, rank: usize, number: u64) -> bool {
        self.number_in_ring(rank, number) == number
    }

    #[inline]
    fn last_in_backlog(&self, rank: usize) -> &AtomicU64 {
        // SAFETY: the word is mapped and aligned, and is only used as an atomic.
        unsafe { AtomicU64::from_ptr(self.eager_at(rank, RING).cast()) }
    }

    #[inline]
    pub(crate) fn has_published(&self, rank: usize, number: u64) -> bool {
        self.number_in_ring(rank, number) >= number
            || self.last_in_backlog(rank).load(Acquire) >= number
    }

    fn last_published_by(&self, rank: usize) -> u64 {
        let in_ring = (0..RECORDS).map(|place| self.number_in_ring(rank, place));
        in_ring.fold(self.last_in_backlog(rank).load(Acquire), u64::max)
    }

    fn reserve_eager(&self, range: Range<usize>) -> Result<(), Error> {
        let area = self.eager.first + self.rank() * Eager::AREA;
        self.segment().reserve(area + range.start..area + range.end)
    }

    /// Begins an eager call, and has `fill` write its payload of `len` bytes. The middle word of the `header` is compared only if
    /// the call `has_common_count`.
    #[inline(always)]
    pub fn publish(
        &mut self,
        (header, has_common_count): (&Header, bool),
        len: usize,
        fill: impl FnOnce(*mut u8) -> Result<(), Error>,
        wait: &mut impl Wait,
    ) -> Result<(), Halt> {
        let number = self.eager.published + 1;
        let record = self.record(self.rank(), number);
        let has_record =
            number < self.eager.room_until || self.free_half_a_lap(len, header, wait)?;
        // The payload's place in this rank's area, or `None` if the call goes in the backlog.
        let at = match len {
            _ if !has_record => None,
            ..=INLINE => Some(
                record.addr() - self.eager_at(self.rank(), 0).addr()
                    + std::mem::offset_of!(Record, inline),
            ),
            _ => self.allot(len, header, wait)?,
        };
        let payload = match at {
            Some(at) => self.eager_at(self.rank(), at),
            None => self.backlog().outbox(len),
        };
        fill(payload)?;
        let words = [header[0], if has_common_count { header[1] } else { 0 }, header[2]];
        let mix = |chain: u64, word: u64| {
            (chain.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        self.eager.chain = words.into_iter().fold(self.eager.chain | 1, mix);
        self.eager.header = *header;
        let Some(at) = at else { return self.publish_in_backlog(len) };
        // SAFETY: all ranks have done with the record of a lap ago.
        unsafe {
            (*record).chain = self.own_summary().chain;
            (*record).at = at as u32;
            (*record).header = *header;
            (*record).number.store(number, Release);
        }
        self.eager.published = number;
        prefetch_to_write(self.record(self.rank(), number + READIED).cast(), 64);
        Ok(())
    }

    #[cold]
    fn publish_in_backlog(&mut self, len: usize) -> Result<(), Halt> {
        let number = self.eager.published + 1;
        let Summary { chain, header } = self.own_summary();
        self.backlog().append(number, header, chain, len)?;
        self.last_in_backlog(self.rank()).store(number, Release);
        self.eager.published = number;
        Ok(())
    }

    /// That of this rank's latest record.
    #[inline]
    fn own_summary(&self) -> Summary {
        Summary { chain: (self.eager.chain >> 32) as u32, header: self.eager.header }
    }

    /// Waits for the half of the ring that the next record belongs in. Returns false if that record, with its payload of `len` bytes,
    /// goes in the backlog instead.
    #[cold]
    fn free_half_a_lap(
        &mut self,
        len: usize,
        header: &Header,
        wait: &mut impl Wait,
    ) -> Result<bool, Halt> {
        let first = self.eager.published / HALF_LAP * HALF_LAP + 1;
        if first == 1 {
            self.reserve_eager(0..RING + size_of::<AtomicU64>())?;
        } else {
            let earlier = first - HALF_LAP;
            if !self.await_room(earlier, len, header, wait)? {
                return Ok(false);
            }
            // Once this rank has published `first`, in its backlog, the others may overwrite their records of `earlier`.
            if self.eager.published < first {
                let ours = self.summary_of(self.rank(), earlier)?;
                for rank in 0..self.size() {
                    compare(rank, self.summary_of(rank, earlier)?, ours)?;
                }
            }
            // No rank compares a record from more than half a lap before its own last.
            if let Some(backlog) = &mut self.eager.backlog {
                backlog.clear_before(earlier.saturating_sub(HALF_LAP));
            }
        }
        self.eager.room_until = first + HALF_LAP;
        Ok(true)
    }

    /// That of a record which `rank` has published, and may not yet overwrite.
    fn summary_of(&mut self, rank: usize, number: u64) -> Result<Summary, Error> {
        if self.is_in_ring(rank, number) {
            let record = self.record(rank, number);
            // SAFETY: it is published, and not overwritten before this rank has published again.
            return Ok(unsafe { Summary { chain: (*record).chain, header: (*record).header } });
        }
        let entry = self.backlog().entry(rank, number)?;
        Ok(Summary { chain: entry.chain, header: entry.header })
    }

    /// Finds room for a payload in a segment, or returns `None` if the call goes in the backlog.
    fn allot(
        &mut self,
        len: usize,
        header: &Header,
        wait: &mut impl Wait,
    ) -> Result<Option<usize>, Halt> {
        assert!(len <= Self::MAX_EAGER);
        let mut start = self.eager.written;
        let len = len.next_multiple_of(128);
        if start % Self::MAX_EAGER + len > Self::MAX_EAGER {
            start = start.next_multiple_of(Self::MAX_EAGER);
        }
        let segment = start / Self::MAX_EAGER % SEGMENTS;
        let at = FIRST_SEGMENT + start % (SEGMENTS * Self::MAX_EAGER);
        match self.eager.users[segment] {
            _ if !start.is_multiple_of(Self::MAX_EAGER) => {}
            0 => self.reserve_eager(at..at + Self::MAX_EAGER)?,
            // This rank has made a call for each other segment since, so it doesn't wait for itself.
            user => {
                if !self.await_room(user + 1, len, header, wait)? {
                    return Ok(None);
                }
            }
        }
        self.eager.written = start + len;
        self.eager.users[segment] = self.eager.published + 1;
        Ok(Some(at))
    }

    /// The middle word of `rank`'s header in the call that this rank has published, and its payload. That can be read until this rank
    /// publishes again.
    #[inline(always)]
    pub fn receive_from(
        &mut self,
        rank: usize,
        wait: &mut impl Wait,
    ) -> Result<(u64, *const u8), Halt> {
        let number = self.eager.published;
        if self.is_in_ring(rank, number) {
            // Only from a sender that is ahead, since this would slow one that has yet to write the line.
            prefetch(self.record(rank, number + FETCHED).cast());
        } else {
            let header = self.eager.header;
            self.wait_for_record(rank, number, Need::Data, &header, wait)?;
            if !self.is_in_ring(rank, number) {
                return self.receive_from_backlog(rank);
            }
        }
        let record = self.record(rank, number);
        // SAFETY: it is published, and not overwritten before this rank has published again.
        let (chain, header, at) = unsafe { ((*record).chain, (*record).header, (*record).at) };
        compare(rank, Summary { chain, header }, self.own_summary())?;
        Ok((header[1], self.eager_at(rank, at as usize)))
    }

    #[cold]
    fn receive_from_backlog(&mut self, rank: usize) -> Result<(u64, *const u8), Halt> {
        let number = self.eager.published;
        let entry = self.backlog().entry(rank, number)?;
        compare(rank, Summary { chain: entry.chain, header: entry.header }, self.own_summary())?;
        self.backlog().fetch(rank, &entry)?;
        Ok((entry.header[1], self.backlog().payload_of(rank)))
    }

    /// That payload again, once it has been [received](Self::receive_from).
    #[inline]
    pub fn payload_of(&self, rank: usize) -> *const u8 {
        let number = self.eager.published;
        if !self.is_in_ring(rank, number) {
            return self.eager.backlog.as_ref().expect("it has been received").payload_of(rank);
        }
        // SAFETY: it is published, and not overwritten before this rank has published again.
        self.eager_at(rank, unsafe { (*self.record(rank, number)).at } as usize)
    }

    /// Starts fetching `rank`'s record, so that the cache misses for several senders overlap.
    #[inline]
    pub fn expect_from(&self, rank: usize) {
        prefetch(self.record(rank, self.eager.published).cast());
    }

    /// Waits for all ranks to have published `number`. Returns false instead if one has stalled, and the backlog has room for the next
    /// call with its payload of `len` bytes.
    fn await_room(
        &mut self,
        number: u64,
        len: usize,
        header: &Header,
        wait: &mut impl Wait,
    ) -> Result<bool, Halt> {
        for rank in 0..self.size() {
            if self.has_published(rank, number) {
                continue;
            }
            let stalled = self.eager.backlog.as_ref().and_then(|backlog| backlog.stalled);
            let is_still_stalled = stalled.is_some_and(|(it, due)| !self.has_published(it, due));
            if is_still_stalled && self.backlog_takes(len) {
                return Ok(false);
            }
            self.wait_for_record(rank, number, Need::Room(len), header, wait)?;
            if !self.has_published(rank, number) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the backlog has room for the next call, with its payload of `len` bytes.
    fn backlog_takes(&mut self, len: usize) -> bool {
        let next = self.eager.published + 1;
        let Some(backlog) = &self.eager.backlog else { return false };
        if !backlog.has_room(next, len) {
            let slowest = (0..self.size()).map(|rank| self.last_published_by(rank)).min();
            self.backlog().reclaim(slowest.expect("a node has ranks"));
        }
        self.backlog().has_room(next, len)
    }

    /// Waits until `rank` has published `number`. A wait for room also ends if that rank has stalled, and the backlog takes the call.
    fn wait_for_record(
        &mut self,
        rank: usize,
        number: u64,
        need: Need,
        header: &Header,
        wait: &mut impl Wait,
    ) -> Result<(), Halt> {
        let _timer = Timer::of(Phase::Waiting);
        let mut spins = wait.spins();
        let mut turn = 0;
        let mut looked_at = None;
        let mut last_seen = None;
        self.eager.awaited = Some((rank, number));
        self.eager.awaits_data = need == Need::Data;
        while !self.has_published(rank, number) {
            if spins > 0 {
                spins -= 1;
                std::hint::spin_loop();
                continue;
            }
            // It would wait in that step for ever.
            if let Some(theirs) =
                self.next_header(rank).filter(|_| !self.has_published(rank, number))
            {
                return Err(Halt::Differed { rank, headers: [theirs, *header] });
            }
            if let Need::Room(len) = need
                && looked_at.get_or_insert_with(Instant::now).elapsed() >= STALL
            {
                let last = self.last_published_by(rank);
                if last_seen == Some(last) && self.backlog_takes(len) {
                    self.backlog().stalled = Some((rank, last + 1));
                    break;
                }
                last_seen = Some(last);
                looked_at = None;
            }
            wait.idle(turn, self)?;
            turn += 1;
        }
        self.eager.awaited = None;
        Ok(())
    }
}

/// Compares `rank`'s record with this rank's of the same number. The middle word of a header may differ.
#[inline(always)]
fn compare(rank: usize, theirs: Summary, ours: Summary) -> Result<(), Halt> {
    let compared = |it: Summary| (it.chain, it.header[0], it.header[2]);
    if compared(theirs) == compared(ours) {
        Ok(())
    } else {
        Err(Halt::Differed { rank, headers: [theirs.header, ours.header] })
    }
}
