//! The protocol of a ring of records with one writer and one reader.
//!
//! A ring is a row of cache lines, and a *position* counts lines since its start. A record takes whole
//! lines, and its first word is its *stamp*: its position and its length. The writer stores the stamp last,
//! and the reader polls the word at its own position, so a short record crosses between cores as one line.
//!
//! A record never wraps. One that starts near the end runs on into spare lines behind the ring, and the
//! lines at the start that it stands for stay unused in that lap.
//!
//! The word at the next position may be data from an earlier lap. If that looks like the next stamp, the
//! writer clears it before it lets the reader get there.
//!
//! The reader publishes its position, which the writer reads only when the ring seems full.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

/// The atomic words of a ring: in shared memory, or in a model checker.
pub trait Words {
    /// The number of lines, without the spare ones. At most 65,535.
    const LINES: u64;
    /// Reads the first word of a line.
    fn load_stamp(&self, line: usize, order: Ordering) -> u64;
    /// Writes the first word of a line.
    fn store_stamp(&self, line: usize, value: u64, order: Ordering);
    /// Reads the reader's position.
    fn load_head(&self, order: Ordering) -> u64;
    /// Writes the reader's position.
    fn store_head(&self, value: u64, order: Ordering);
}

/// The low bits of a stamp, which hold the record's length in lines. The rest hold its position.
const LENGTH_BITS: u32 = 16;

/// The stamp of a record of so many `lines` at `position`. It is never zero.
#[inline]
pub fn stamp(position: u64, lines: u64) -> u64 {
    position << LENGTH_BITS | lines
}

/// The length of the record that `word` announces at `position`, if it is such a stamp.
#[inline]
fn lines_at(position: u64, word: u64) -> Option<u64> {
    // This clears the position's bits if they are the expected ones.
    let lines = word ^ stamp(position, 0);
    if (1..1 << LENGTH_BITS).contains(&lines) { Some(lines) } else { None }
}

#[inline]
fn line_of<W: Words>(position: u64) -> usize {
    (position % W::LINES) as usize
}

/// The writer's state. The ring starts with its head and its first stamp at zero.
#[derive(Debug, Default)]
pub struct Tail {
    position: u64,
    /// The position at which the reader was last seen.
    head: u64,
}

impl Tail {
    /// Where the next record starts.
    #[inline]
    pub fn line<W: Words>(&self) -> usize {
        line_of::<W>(self.position)
    }

    /// Has `fill` write a record of so many `lines` from the line that it is given, all but the first word.
    /// Returns false if there is no room yet.
    #[inline]
    pub fn write<W: Words>(&mut self, ring: &W, lines: u64, fill: impl FnOnce(usize)) -> bool {
        let next = self.position + lines;
        if next - self.head > W::LINES {
            self.head = ring.load_head(Acquire);
            if next - self.head > W::LINES {
                return false;
            }
        }
        let line = line_of::<W>(self.position);
        // Data of an earlier lap must not pass for the stamp of the record after this one.
        if lines_at(next, ring.load_stamp(line_of::<W>(next), Relaxed)).is_some() {
            ring.store_stamp(line_of::<W>(next), 0, Relaxed);
        }
        fill(line);
        ring.store_stamp(line, stamp(self.position, lines), Release);
        self.position = next;
        true
    }
}

/// The reader's state.
#[derive(Debug, Default)]
pub struct Head {
    position: u64,
}

impl Head {
    /// Where the next record starts.
    #[inline]
    pub fn line<W: Words>(&self) -> usize {
        line_of::<W>(self.position)
    }

    /// Gives `take` the first line and the length of the next record, if there is one, and then frees it.
    #[inline]
    pub fn read<W: Words, T>(&mut self, ring: &W, take: impl FnOnce(usize, u64) -> T) -> Option<T> {
        let line = line_of::<W>(self.position);
        let lines = lines_at(self.position, ring.load_stamp(line, Acquire))?;
        let taken = take(line, lines);
        self.position += lines;
        ring.store_head(self.position, Release);
        Some(taken)
    }
}
