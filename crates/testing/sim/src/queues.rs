//! Streams and events: what has been enqueued, and when it runs.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use allcomm_device::driver::{RawEvent, RawStream};

use crate::work::{Mark, Work};

/// The last of the handles to which CUDA gives meanings of their own.
const LAST_SPECIAL_HANDLE: usize = 2;

/// The pieces of work that a stream has room for from the start, so that tests can count the product's allocations alone.
const SPARE_ROOM: usize = 256;

/// One driver call in so many runs some work before anything waits for it.
const CALLS_PER_EARLY_RUN: usize = 4;

/// One stream.
#[derive(Debug)]
struct Queue {
    pending: VecDeque<Work>,
    /// The pieces of work that are over.
    done: u64,
    destroyed: bool,
}

impl Queue {
    fn new() -> Self {
        Self { pending: VecDeque::with_capacity(SPARE_ROOM), done: 0, destroyed: false }
    }
}

/// A GPU's streams and events, by handle.
#[derive(Debug)]
pub struct Queues {
    streams: BTreeMap<usize, Queue>,
    events: BTreeMap<usize, Mark>,
    last_handle: usize,
    random: fastrand::Rng,
}

impl Queues {
    pub fn new(seed: u64) -> Self {
        let streams = [(0, Queue::new())].into();
        let random = fastrand::Rng::with_seed(seed);
        Self { streams, events: BTreeMap::new(), last_handle: LAST_SPECIAL_HANDLE, random }
    }

    pub fn create_stream(&mut self) -> RawStream {
        self.streams.retain(|_, queue| !queue.destroyed || !queue.pending.is_empty());
        self.last_handle += 1;
        self.streams.insert(self.last_handle, Queue::new());
        RawStream(self.last_handle)
    }

    /// Destroys `stream`. Its work still runs.
    pub fn destroy_stream(&mut self, stream: RawStream) {
        self.live(stream).destroyed = true;
    }

    fn live(&mut self, stream: RawStream) -> &mut Queue {
        self.streams.get_mut(&stream.0).filter(|queue| !queue.destroyed).expect("a dead stream")
    }

    pub fn create_event(&mut self) -> RawEvent {
        self.last_handle += 1;
        self.events.insert(self.last_handle, Mark::default());
        RawEvent(self.last_handle)
    }

    pub fn destroy_event(&mut self, event: RawEvent) {
        self.events.remove(&event.0).expect("a dead event");
    }

    pub fn record(&mut self, event: RawEvent, stream: RawStream) {
        *self.events.get_mut(&event.0).expect("a dead event") = self.end_of(stream);
    }

    pub fn mark_of(&self, event: RawEvent) -> Mark {
        self.events[&event.0]
    }

    pub fn end_of(&self, stream: RawStream) -> Mark {
        let queue = self.streams.get(&stream.0).filter(|queue| !queue.destroyed);
        let queue = queue.expect("a dead stream");
        Mark { stream: stream.0, done: queue.done + queue.pending.len() as u64 }
    }

    pub fn push(&mut self, stream: RawStream, work: Work) {
        self.live(stream).pending.push_back(work);
    }

    pub fn are_empty(&self) -> bool {
        self.streams.values().all(|queue| queue.pending.is_empty())
    }

    /// Whether a pending copy starts or ends in `range`.
    pub fn has_copy_in(&self, range: Range<usize>) -> bool {
        self.streams.values().flat_map(|queue| &queue.pending).any(|work| {
            matches!(work, Work::Copy { src, dst, .. } if range.contains(src) || range.contains(dst))
        })
    }

    fn is_reached(&self, mark: Mark) -> bool {
        self.streams.get(&mark.stream).is_none_or(|queue| queue.done >= mark.done)
    }

    /// Whether `mark` is reached. Asking often enough makes it so.
    pub fn poll(&mut self, mark: Mark) -> bool {
        if !self.is_reached(mark) && self.random.bool() {
            self.run_next(mark.stream);
        }
        self.is_reached(mark)
    }

    /// Runs what `mark` depends on, and nothing else. Returns false if that waits for another rank or the host.
    pub fn reach(&mut self, mark: Mark) -> bool {
        while !self.is_reached(mark) && self.run_next(mark.stream) {}
        self.is_reached(mark)
    }

    pub fn ends(&self) -> Vec<Mark> {
        let busy = self.streams.iter().filter(|(_, queue)| !queue.pending.is_empty());
        busy.map(|(&stream, queue)| Mark { stream, done: queue.done + queue.pending.len() as u64 })
            .collect()
    }

    /// Runs the streams as far as their last work that others can see without asking the driver, and returns whether all
    /// of that is over.
    pub fn pump(&mut self) -> bool {
        let mut is_all_over = true;
        let mut next = 0;
        while let Some((&stream, queue)) = self.streams.range(next..).next() {
            let visible = queue.pending.iter().rposition(Work::signals).map_or(0, |last| last + 1);
            is_all_over &= self.reach(Mark { stream, done: queue.done + visible as u64 });
            next = stream + 1;
        }
        is_all_over
    }

    /// Now and then, runs some stream's next piece of work before anything waits for it.
    pub fn maybe_advance(&mut self) {
        let index = self.random.usize(..CALLS_PER_EARLY_RUN * self.streams.len());
        if let Some(&stream) = self.streams.keys().nth(index) {
            self.run_next(stream);
        }
    }

    /// Runs a stream's next piece of work, and returns whether there was one that could finish.
    fn run_next(&mut self, stream: usize) -> bool {
        let Some(mut work) =
            self.streams.get_mut(&stream).and_then(|queue| queue.pending.pop_front())
        else {
            return false;
        };
        let is_over = match work {
            Work::Wait(mark) => self.reach(mark),
            // SAFETY: whoever called the driver keeps the work's memory valid until the work is complete.
            _ => unsafe { work.run() },
        };
        let queue = self.streams.get_mut(&stream).expect("it was just found");
        if is_over {
            queue.done += 1;
        } else {
            queue.pending.push_front(work);
        }
        is_over
    }
}
