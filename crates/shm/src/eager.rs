//! Eager calls, in which a rank waits only for those whose data it needs, so that a sender runs ahead.
//!
//! Each rank has a ring of [`RECORDS`] records and [`SEGMENTS`] segments for payloads, which only it writes. In
//! its `n`th eager call every rank publishes record `n`, whether or not it sends, and then reads record `n` of its
//! senders. So publishing `n + 1` says that it has done with all that belongs to `n`.
//!
//! Twice a lap a rank waits for all to have published the record of half a lap ago, which frees the next half. Before it
//! reuses a segment, it waits for all to be past the last call that used that.
//!
//! A record holds a *chain*: a hash of all its rank's eager calls. Whoever reads a record compares that, so a difference
//! that no receiver met is found within a lap, at the next [step](crate::steps), or when the last rank signs off.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use allcomm_reduce::{prefetch, prefetch_to_write};
use allcomm_types::Error;
use allcomm_types::trace::{Phase, Timer};

use crate::eager_state::{Eager, FIRST_SEGMENT, SEGMENT, SEGMENTS};
use crate::node::{Header, Node, Wait};

const RECORDS: u64 = 128;
const HALF_LAP: u64 = RECORDS / 2;
const INLINE: usize = 88;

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

    #[inline]
    pub(crate) fn has_published(&self, rank: usize, number: u64) -> bool {
        // SAFETY: the record is mapped, and the field is atomic.
        unsafe { &(*self.record(rank, number)).number }.load(Acquire) >= number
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
        if number % HALF_LAP == 1 {
            self.free_half_a_lap(header, wait)?;
        }
        let record = self.record(self.rank(), number);
        let at = match len {
            ..=INLINE => {
                record.addr() - self.eager_at(self.rank(), 0).addr()
                    + std::mem::offset_of!(Record, inline)
            }
            _ => self.allot(len, header, wait)?,
        };
        fill(self.eager_at(self.rank(), at))?;
        let words = [header[0], if has_common_count { header[1] } else { 0 }, header[2]];
        let mix = |chain: u64, word: u64| {
            (chain.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        self.eager.chain = words.into_iter().fold(self.eager.chain | 1, mix);
        // SAFETY: all ranks have done with the record of a lap ago.
        unsafe {
            ((*record).chain, (*record).at) = ((self.eager.chain >> 32) as u32, at as u32);
            (*record).header = *header;
            (*record).number.store(number, Release);
        }
        self.eager.published = number;
        prefetch_to_write(self.record(self.rank(), number + READIED).cast(), 64);
        Ok(())
    }

    #[cold]
    fn free_half_a_lap(&mut self, header: &Header, wait: &mut impl Wait) -> Result<(), Halt> {
        let Some(earlier) = (self.eager.published + 1).checked_sub(HALF_LAP) else {
            return Ok(self.reserve_eager(0..RECORDS as usize * size_of::<Record>())?);
        };
        (0..self.size()).try_for_each(|rank| self.read(rank, earlier, header, wait).map(drop))
    }

    /// Finds room for a payload in a segment.
    fn allot(&mut self, len: usize, header: &Header, wait: &mut impl Wait) -> Result<usize, Halt> {
        assert!(len <= Self::MAX_EAGER);
        let (mut start, len) = (self.eager.written, len.next_multiple_of(128));
        if start % Self::MAX_EAGER + len > Self::MAX_EAGER {
            start = start.next_multiple_of(Self::MAX_EAGER);
        }
        let segment = start / Self::MAX_EAGER % SEGMENTS;
        let at = FIRST_SEGMENT + start % (SEGMENTS * Self::MAX_EAGER);
        match self.eager.users[segment] {
            _ if !start.is_multiple_of(Self::MAX_EAGER) => {}
            0 => self.reserve_eager(at..at + Self::MAX_EAGER)?,
            // This rank has made a call for each other segment since, so it doesn't wait for itself.
            user => (0..self.size())
                .try_for_each(|rank| self.await_record(rank, user + 1, header, wait))?,
        }
        (self.eager.written, self.eager.users[segment]) = (start + len, self.eager.published + 1);
        Ok(at)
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
        // SAFETY: only this rank writes its records.
        let header = unsafe { (*self.record(self.rank(), number)).header };
        // Only from a sender that is ahead, since this would slow one that has yet to write the line.
        if self.has_published(rank, number) {
            prefetch(self.record(rank, number + FETCHED).cast());
        }
        self.read(rank, number, &header, wait)
    }

    /// That payload again, once it has been [received](Self::receive_from).
    #[inline]
    pub fn payload_of(&self, rank: usize) -> *const u8 {
        assert!(self.has_published(rank, self.eager.published));
        // SAFETY: it is published, and not overwritten before this rank has published again.
        self.eager_at(rank, unsafe { (*self.record(rank, self.eager.published)).at } as usize)
    }

    /// Starts fetching `rank`'s record, so that the cache misses for several senders overlap.
    #[inline]
    pub fn expect_from(&self, rank: usize) {
        prefetch(self.record(rank, self.eager.published).cast());
    }

    /// Compares `rank`'s record of that `number` with this rank's, which is less than a lap old.
    #[inline(always)]
    fn read(
        &mut self,
        rank: usize,
        number: u64,
        header: &Header,
        wait: &mut impl Wait,
    ) -> Result<(u64, *const u8), Halt> {
        self.await_record(rank, number, header, wait)?;
        // SAFETY: both are published, and neither is overwritten before this rank has published again.
        let contents =
            |record: *mut Record| unsafe { ((*record).chain, (*record).header, (*record).at) };
        let (theirs, ours) =
            (contents(self.record(rank, number)), contents(self.record(self.rank(), number)));
        if (theirs.0, theirs.1[0], theirs.1[2]) != (ours.0, ours.1[0], ours.1[2]) {
            return Err(Halt::Differed { rank, headers: [theirs.1, ours.1] });
        }
        Ok((theirs.1[1], self.eager_at(rank, theirs.2 as usize)))
    }

    #[inline(always)]
    fn await_record(
        &mut self,
        rank: usize,
        number: u64,
        header: &Header,
        wait: &mut impl Wait,
    ) -> Result<(), Halt> {
        if self.has_published(rank, number) {
            Ok(())
        } else {
            self.wait_for_record(rank, number, header, wait)
        }
    }

    fn wait_for_record(
        &mut self,
        rank: usize,
        number: u64,
        header: &Header,
        wait: &mut impl Wait,
    ) -> Result<(), Halt> {
        let (_timer, mut spins, mut turn) = (Timer::of(Phase::Waiting), wait.spins(), 0);
        self.eager.awaited = Some((rank, number));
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
            wait.idle(turn, self)?;
            turn += 1;
        }
        self.eager.awaited = None;
        Ok(())
    }
}
