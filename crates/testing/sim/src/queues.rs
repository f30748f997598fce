//! Streams and events: what has been enqueued, and when it runs.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use allcomm_device::driver::{RawEvent, RawStream};
use allcomm_reduce::Stores;
use allcomm_types::Reduction;

/// Addresses are those of the host memory behind them.
#[derive(Debug)]
pub enum Work {
    Copy {
        src: usize,
        dst: usize,
        bytes: usize,
    },
    Zero {
        dst: usize,
        bytes: usize,
    },
    Fold {
        reduction: Reduction,
        sources: Vec<usize>,
        destinations: Vec<usize>,
        bytes: usize,
    },
    Listed {
        scattered: usize,
        indices: usize,
        packed: usize,
        count: usize,
        size: usize,
        packs: bool,
    },
    Wait(Mark),
}

/// The moment at which a stream has done so many pieces of work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    stream: usize,
    done: u64,
}

#[derive(Debug)]
struct Queue {
    pending: VecDeque<Work>,
    done: u64,
    destroyed: bool,
}

impl Queue {
    /// With room to spare, so that tests can count the product's allocations alone.
    fn new() -> Self {
        Self { pending: VecDeque::with_capacity(256), done: 0, destroyed: false }
    }
}

#[derive(Debug)]
pub struct Queues {
    streams: BTreeMap<usize, Queue>,
    events: BTreeMap<usize, Mark>,
    handles: usize,
    random: fastrand::Rng,
}

impl Queues {
    pub fn new(seed: u64) -> Self {
        let (streams, random) = ([(0, Queue::new())].into(), fastrand::Rng::with_seed(seed));
        // CUDA gives the handles up to 2 meanings of their own.
        Self { streams, events: BTreeMap::new(), handles: 2, random }
    }

    pub fn create_stream(&mut self) -> RawStream {
        self.streams.retain(|_, queue| !queue.destroyed || !queue.pending.is_empty());
        self.handles += 1;
        self.streams.insert(self.handles, Queue::new());
        RawStream(self.handles)
    }

    /// Its work still runs.
    pub fn destroy_stream(&mut self, stream: RawStream) {
        self.live(stream).destroyed = true;
    }

    fn live(&mut self, stream: RawStream) -> &mut Queue {
        self.streams.get_mut(&stream.0).filter(|queue| !queue.destroyed).expect("a dead stream")
    }

    pub fn create_event(&mut self) -> RawEvent {
        self.handles += 1;
        self.events.insert(self.handles, Mark::default());
        RawEvent(self.handles)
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
    pub fn copy_within(&self, range: Range<usize>) -> bool {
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

    /// Runs what `mark` depends on, and nothing else.
    pub fn reach(&mut self, mark: Mark) {
        while !self.is_reached(mark) {
            self.run_next(mark.stream);
        }
    }

    pub fn drain_all(&mut self) {
        while let Some((&stream, _)) = self.streams.iter().find(|(_, q)| !q.pending.is_empty()) {
            self.run_next(stream);
        }
    }

    /// Now and then, runs some stream's next piece of work before anything waits for it.
    pub fn maybe_advance(&mut self) {
        let index = self.random.usize(..4 * self.streams.len());
        if let Some(&stream) = self.streams.keys().nth(index) {
            self.run_next(stream);
        }
    }

    fn run_next(&mut self, stream: usize) {
        let queue = self.streams.get_mut(&stream).expect("the caller found it");
        let Some(work) = queue.pending.pop_front() else { return };
        queue.done += 1;
        // SAFETY: the contract of `Driver` keeps the memory valid until the work is complete.
        unsafe {
            match work {
                Work::Wait(mark) => self.reach(mark),
                Work::Zero { dst, bytes } => (dst as *mut u8).write_bytes(0, bytes),
                Work::Copy { src, dst, bytes } => (src as *const u8).copy_to(dst as _, bytes),
                Work::Listed { scattered, indices, packed, count, size, packs } => {
                    for at in 0..count {
                        let pair = [
                            scattered + (indices as *const usize).add(at).read() * size,
                            packed + at * size,
                        ];
                        (pair[usize::from(!packs)] as *const u8)
                            .copy_to(pair[usize::from(packs)] as _, size);
                    }
                }
                Work::Fold { reduction, sources, destinations, bytes } => {
                    let sources: Vec<_> = sources.iter().map(|&at| at as *const u8).collect();
                    let mut result = vec![0u8; bytes];
                    let (ranks, at) = (sources.len(), result.as_mut_ptr());
                    allcomm_reduce::fold(reduction, ranks, &sources, at, bytes, Stores::Cached);
                    destinations.iter().for_each(|&dst| at.copy_to(dst as _, bytes));
                }
            }
        }
    }
}
