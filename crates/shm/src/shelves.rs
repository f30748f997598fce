//! Shared memory on which a rank leaves a long payload whole, for one reader to take whenever it likes.
//!
//! A writer has two *shelves*, in one segment, and fills them in turn. Each payload is announced by a [`Preface`], which the
//! caller carries to the reader. The reader may be unable to map the segment, so the first preface only *offers* it, and that
//! payload goes some other way. The reader accepts by setting the segment's first word. If it hasn't by the next payload, the
//! writer gives up shelves for good.
//!
//! Nothing here says when a shelf has been read. The caller has to know that before it fills the shelf again.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use allcomm_types::Result;
use bytemuck::{Pod, Zeroable};

use crate::segment::{Locator, MAX_PAGE, Segment};

/// What a reader is told ahead of a payload.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Preface {
    /// The segment that is offered for later payloads, or zeros.
    offer: Locator,
    /// Where the payload lies in the segment that was last accepted, or zero if it is not on a shelf.
    offset: u64,
}

impl Preface {
    /// Whether the payload is on a shelf.
    #[inline]
    pub fn is_shelved(&self) -> bool {
        self.offset != 0
    }
}

/// The word by which the reader accepts a `segment`. The prefaces order all else.
fn is_accepted(segment: &Segment) -> &AtomicBool {
    // SAFETY: a segment of shelves has a page of zeros before them, of which only this byte is used.
    unsafe { AtomicBool::from_ptr(segment.as_ptr().cast()) }
}

#[derive(Debug)]
struct Shelves {
    segment: Segment,
    /// The bytes of each.
    size: usize,
    /// Which of the two is filled next.
    next: usize,
}

impl Shelves {
    /// Makes shelves for so many `bytes`, which take no memory yet.
    fn new(bytes: usize) -> Result<(Self, Locator)> {
        let size = bytes.next_multiple_of(MAX_PAGE);
        let segment = Segment::create(size.saturating_mul(2).saturating_add(MAX_PAGE))?;
        segment.reserve(0..size_of::<AtomicBool>())?;
        let locator = segment.locator()?;
        Ok((Self { segment, size, next: 0 }, locator))
    }

    /// Makes them ready for use, if the reader has accepted them and there is memory for them.
    fn open(mut self) -> Option<Self> {
        if !is_accepted(&self.segment).load(Relaxed) {
            return None;
        }
        self.segment.reserve(MAX_PAGE..self.segment.size()).ok()?;
        self.segment.close_file();
        Some(self)
    }
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Unused,
    Offered(Shelves),
    Open(Shelves),
    GivenUp,
}

/// The writing end of a pair of shelves.
#[derive(Debug, Default)]
pub struct ShelfWriter {
    state: State,
}

impl ShelfWriter {
    /// Returns the preface of a payload of so many `bytes`, and the shelf that it must be written to, if any. That is the
    /// shelf of the last payload but one.
    pub fn next(&mut self, bytes: usize) -> (Preface, Option<*mut u8>) {
        self.state = match std::mem::take(&mut self.state) {
            State::Offered(shelves) => shelves.open().map_or(State::GivenUp, State::Open),
            other => other,
        };
        let mut preface = Preface::default();
        match &mut self.state {
            State::Open(shelves) if bytes <= shelves.size => {
                let offset = MAX_PAGE + shelves.next * shelves.size;
                shelves.next = 1 - shelves.next;
                preface.offset = offset as u64;
                return (preface, Some(shelves.segment.as_ptr().wrapping_add(offset)));
            }
            State::GivenUp => {}
            _ => match Shelves::new(bytes) {
                Ok((shelves, locator)) => {
                    preface.offer = locator;
                    self.state = State::Offered(shelves);
                }
                Err(_) => self.state = State::GivenUp,
            },
        }
        (preface, None)
    }
}

/// The reading end of a pair of shelves. They stay mapped here even once the writer has gone.
#[derive(Debug, Default)]
pub struct ShelfReader {
    segment: Option<Segment>,
    /// Where the latest payload lies in the segment, if it does.
    offset: Option<usize>,
}

impl ShelfReader {
    /// Takes note of the `preface` of a payload of so many `bytes`, and accepts any offer if it can.
    pub fn note(&mut self, preface: Preface, bytes: usize) {
        if preface.offer != Locator::default() {
            self.segment = Segment::open(preface.offer);
            if let Some(segment) = &self.segment {
                is_accepted(segment).store(true, Relaxed);
            }
        }
        self.offset = preface.is_shelved().then_some(preface.offset as usize);
        if let Some(offset) = self.offset {
            let size = self.segment.as_ref().map_or(0, Segment::size);
            assert!(offset.saturating_add(bytes) <= size, "a shelf lies in an accepted segment");
        }
    }

    /// The shelf that has the payload of the latest preface, if one has.
    #[inline]
    pub fn latest(&self) -> Option<*const u8> {
        Some(self.segment.as_ref()?.as_ptr().wrapping_add(self.offset?).cast_const())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Passes a payload of so many `bytes` of one `value`, and returns where the reader finds it.
    fn pass(
        writer: &mut ShelfWriter,
        reader: &mut ShelfReader,
        bytes: usize,
        value: u8,
    ) -> Option<*const u8> {
        let (preface, shelf) = writer.next(bytes);
        if let Some(shelf) = shelf {
            // SAFETY: the shelf has room for the bytes, and nothing is reading it.
            unsafe { shelf.write_bytes(value, bytes) };
        }
        reader.note(preface, bytes);
        assert_eq!(reader.latest().is_some(), shelf.is_some());
        reader.latest()
    }

    #[test]
    fn a_payload_outlasts_the_next_and_the_writer_and_a_longer_one_needs_a_new_offer() {
        let mut reader = ShelfReader::default();
        let mut writer = ShelfWriter::default();
        let bytes = MAX_PAGE + 1;
        for bytes in [100, bytes] {
            assert_eq!(pass(&mut writer, &mut reader, bytes, 0), None);
            assert!(pass(&mut writer, &mut reader, bytes, 0).is_some());
        }
        let shelves = [1, 2].map(|value| pass(&mut writer, &mut reader, bytes, value).unwrap());
        drop(writer);
        // SAFETY: the reader keeps both shelves mapped, and each has that many bytes.
        let payloads = shelves.map(|shelf| unsafe { std::slice::from_raw_parts(shelf, bytes) });
        assert!(payloads == [vec![1; bytes], vec![2; bytes]]);
    }

    #[test]
    fn shelves_that_are_not_accepted_are_never_used_or_offered_again() {
        let mut writer = ShelfWriter::default();
        let mut reader = ShelfReader::default();
        let (mut preface, _) = writer.next(100);
        let [.., inode] = &mut preface.offer;
        *inode += 1;
        reader.note(preface, 100);
        for _ in 0..2 {
            assert_eq!(pass(&mut writer, &mut reader, 100, 0), None);
        }
        assert!(matches!(writer.state, State::GivenUp));
    }
}
