//! What every pipeline through pinned memory is built on: copies that are enqueued ahead, and waited for one by one.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use allcomm_types::Result;

use crate::driver::{Direction, RawStream};
use crate::event::Event;
use crate::stream::Stream;

/// A stream, and the end of each slot's copies on it. Piece `index` passes through slot `index % SLOTS`.
///
/// When a method fails, no copy is under way, so the memory can be given back at once.
#[derive(Debug)]
pub struct CopyStream<const SLOTS: usize> {
    stream: Stream,
    ends: [Event; SLOTS],
    /// The raw stream whose results it copies: the last that it [followed](Self::follow), or else its own.
    source: AtomicUsize,
}

impl<const SLOTS: usize> CopyStream<SLOTS> {
    /// Copies that run on `stream`.
    pub fn new(stream: Stream) -> Result<Self> {
        let ends: Vec<_> =
            (0..SLOTS).map(|_| Event::new(stream.device())).collect::<Result<_>>()?;
        let source = AtomicUsize::new(stream.raw().0);
        Ok(Self { stream, source, ends: ends.try_into().expect("there is one for each slot") })
    }

    /// Puts later copies behind the work so far on `other`. It is called while no piece is under way.
    ///
    /// # Safety
    /// `other` is live.
    pub unsafe fn follow(&self, other: RawStream) -> Result<()> {
        self.source.store(other.0, Relaxed);
        let driver = self.stream.device().driver();
        // Asking is cheaper than a dependency between two streams. But an idle stream that is blocking still follows others.
        // SAFETY: the caller keeps `other` live.
        if unsafe { !driver.stream_is_blocking(other)? && driver.stream_is_idle(other)? } {
            return Ok(());
        }
        let joint = &self.ends[0];
        // SAFETY: the caller keeps `other` live, and this keeps its own stream.
        unsafe { joint.record_raw(other).and_then(|()| joint.hold(self.stream.raw())) }
    }

    /// Enqueues a copy, which belongs to the piece that is next [ended](Self::end).
    ///
    /// # Safety
    /// Both ranges are valid, and free of conflicting access, until that piece is done.
    pub unsafe fn add(
        &self,
        direction: Direction,
        src: *const u8,
        dst: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller keeps both ranges until the piece is done, which is after the copy.
        self.drained_on_error(unsafe { self.stream.copy(direction, src, dst, bytes) })
    }

    /// Marks the end of piece `index`.
    pub fn end(&self, index: usize) -> Result<()> {
        self.drained_on_error(self.ends[index % SLOTS].record(&self.stream))
    }

    /// Enqueues piece `index`, which is one copy.
    ///
    /// # Safety
    /// Both ranges are valid, and free of conflicting access, until the piece is done.
    pub unsafe fn copy(
        &self,
        index: usize,
        direction: Direction,
        src: *const u8,
        dst: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller keeps both ranges until the piece, which is ended next, is done.
        unsafe { self.add(direction, src, dst, bytes) }?;
        self.end(index)
    }

    /// Whether the last piece in the slot of piece `index` is done. It fails if the piece may hold the results of
    /// enqueued work that has failed.
    pub fn is_done(&self, index: usize) -> Result<bool> {
        if !self.drained_on_error(self.ends[index % SLOTS].is_done())? {
            return Ok(false);
        }
        self.is_source_confirmed()
    }

    /// Does what [`is_done`](Self::is_done) does, for all copies so far. They need not have been [ended](Self::end).
    pub fn are_all_done(&self) -> Result<bool> {
        if !self.drained_on_error(self.stream.has_drained())? {
            return Ok(false);
        }
        self.is_source_confirmed()
    }

    fn is_source_confirmed(&self) -> Result<bool> {
        self.drained_on_error(self.stream.device().ledger().try_check(&[self.source()]))
    }

    /// Waits until [`is_done`](Self::is_done).
    pub fn wait(&self, index: usize) -> Result<()> {
        self.drained_on_error(self.ends[index % SLOTS].synchronize())?;
        self.drained_on_error(self.stream.device().ledger().check(&[self.source()]))
    }

    fn source(&self) -> RawStream {
        RawStream(self.source.load(Relaxed))
    }

    /// Waits for every copy. A stream that fails has none left.
    pub fn drain(&self) -> Result<()> {
        self.stream.synchronize()
    }

    fn drained_on_error<T>(&self, outcome: Result<T>) -> Result<T> {
        if outcome.is_err() {
            // The first error is the one to report.
            let _ = self.drain();
        }
        outcome
    }
}
