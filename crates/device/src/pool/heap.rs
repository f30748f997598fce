//! Which memory a pool has, and which stream may use each free part of it.
//!
//! A freed block may still be in use by work on its stream, so it goes to that stream's *cache*, where
//! only that stream can take it: its later work comes after anyway. A block moves on to the common
//! list once the stream is seen to be idle, or to another cache once that cache's stream has been made
//! to wait. So a warm allocation or free makes no driver call.
//!
//! Any thread's allocation may look at every cache, so none records on or queries a captured stream.

use allcomm_types::units::Bytes;
use allcomm_types::{Error, ErrorKind, Result};

use super::free_list::{FreeList, Run};
use super::size::PoolSize;
use crate::device::Device;
use crate::memory::Pinned;
use crate::slab::Slab;
use crate::stream::{Event, Stream};

/// Blocks are aligned as the driver's own allocations are.
const ALIGNMENT: usize = 256;

/// Slabs are whole pages of the GPU. They double the pool, but by no more than [`MAX_GROWTH`].
const GPU_PAGE: usize = 2 << 20;
const MAX_GROWTH: usize = 256 << 20;

/// Beyond this many, a new cache first closes the idle ones, which keep their streams alive.
const FEW_CACHES: usize = 16;

enum SlabMemory {
    Device(Slab),
    Host(Pinned),
}

impl SlabMemory {
    fn run(&self, len: usize) -> Run {
        let start = match self {
            Self::Device(slab) => slab.as_ptr(),
            Self::Host(pinned) => pinned.as_ptr(),
        };
        Run { at: start as usize, len, is_first: true }
    }
}

struct StreamCache {
    stream: Stream,
    /// For a stream that may be destroyed at any time: where it had got to at the last free.
    end: Option<Event>,
    free: FreeList,
}

impl StreamCache {
    fn is_idle(&self) -> bool {
        match &self.end {
            Some(end) => end.is_done().unwrap_or(false),
            None => !self.stream.is_captured() && self.stream.has_drained().unwrap_or(false),
        }
    }

    /// Puts `stream`'s later work behind all that may use this cache's blocks, or with none waits here.
    fn precede(&self, stream: Option<&Stream>) -> Result<()> {
        match (&self.end, stream) {
            // SAFETY: the stream is live.
            (Some(end), Some(stream)) => unsafe { end.hold(stream.raw()) },
            (Some(end), None) => end.synchronize(),
            (None, Some(stream)) if !self.stream.is_captured() => stream.queue_behind(&self.stream),
            (None, _) => self.stream.drain(),
        }
    }
}

pub(super) struct Heap {
    device: Device,
    is_pinned: bool,
    maximum: usize,
    slabs: Vec<(Run, SlabMemory)>,
    pub reserved: usize,
    common: FreeList,
    caches: Vec<StreamCache>,
}

impl Heap {
    pub fn new(device: &Device, size: PoolSize, is_pinned: bool) -> Result<Self> {
        let PoolSize { initial, maximum } = size;
        if initial > maximum {
            let initial = Bytes(initial);
            let maximum = Bytes(maximum);
            let message = format!("a pool can't start at {initial}, past its maximum of {maximum}");
            return Err(Error::invalid(message));
        }
        let device = device.clone();
        let slabs = vec![];
        let common = FreeList::default();
        let caches = vec![];
        // A request of exactly the maximum must fit.
        let maximum = maximum.min(isize::MAX as usize).next_multiple_of(ALIGNMENT);
        let mut heap = Self { device, is_pinned, maximum, slabs, reserved: 0, common, caches };
        if initial > 0 {
            heap.add_slab(initial.min(maximum).next_multiple_of(ALIGNMENT))?;
        }
        Ok(heap)
    }

    /// A block that work enqueued on `stream` from now on may use. `size` is not 0.
    pub fn allocate(&mut self, size: usize, stream: Option<&Stream>) -> Result<Run> {
        let len = size.checked_next_multiple_of(ALIGNMENT).filter(|&len| len <= self.maximum);
        let len = len.ok_or_else(|| self.exhausted(size))?;
        let own =
            self.caches.iter_mut().find(|cache| stream.is_some_and(|it| it.is(&cache.stream)));
        match own.and_then(|cache| cache.free.take(len)).or_else(|| self.common.take(len)) {
            Some(run) => Ok(run),
            None => self.find_room(len, stream)?.ok_or_else(|| self.exhausted(size)),
        }
    }

    fn close_idle_caches(&mut self) {
        for mut cache in
            self.caches.extract_if(.., |cache| cache.free.is_empty() || cache.is_idle())
        {
            self.common.absorb(&mut cache.free);
        }
    }

    /// Tries each way to make room, the cheapest for the streams first.
    #[cold]
    fn find_room(&mut self, len: usize, stream: Option<&Stream>) -> Result<Option<Run>> {
        self.close_idle_caches();
        if let Some(run) = self.common.take(len).or_else(|| self.grow(len).ok().flatten()) {
            return Ok(Some(run));
        }
        if let Some(stream) = stream.filter(|stream| !stream.is_captured()) {
            self.caches.iter().try_for_each(|cache| cache.precede(Some(stream)))?;
            let own = self.cache(stream)?;
            let mut all = std::mem::take(&mut self.common);
            self.caches.iter_mut().for_each(|cache| all.absorb(&mut cache.free));
            let run = all.take(len);
            self.caches[own].free = all;
            if run.is_some() {
                return Ok(run);
            }
        }
        self.trim()?;
        self.common.take(len).map_or_else(|| self.grow(len), |run| Ok(Some(run)))
    }

    /// `None` if that would pass the maximum.
    fn grow(&mut self, len: usize) -> Result<Option<Run>> {
        let room = self.maximum - self.reserved;
        if len > room {
            return Ok(None);
        }
        let generous = len.max(self.reserved.min(MAX_GROWTH)).next_multiple_of(GPU_PAGE).min(room);
        self.add_slab(generous).or_else(|error| match error.kind() {
            ErrorKind::OutOfMemory if len < generous => self.add_slab(len),
            _ => Err(error),
        })?;
        Ok(self.common.take(len))
    }

    fn add_slab(&mut self, len: usize) -> Result<()> {
        let memory = match self.is_pinned {
            true => SlabMemory::Host(Pinned::new(&self.device, len)?),
            false => SlabMemory::Device(Slab::new(&self.device, len)?),
        };
        self.common.insert(memory.run(len));
        self.slabs.push((memory.run(len), memory));
        self.reserved += len;
        Ok(())
    }

    #[cold]
    fn exhausted(&self, size: usize) -> Error {
        let held = self.reserved;
        let maximum = self.maximum;
        let message = format!(
            "can't allocate {size} bytes from a pool that holds {held} bytes, and may hold {maximum}"
        );
        Error::new(ErrorKind::OutOfMemory, message)
    }

    /// Finds or makes `stream`'s cache, which from then on covers the work on it so far.
    fn cache(&mut self, stream: &Stream) -> Result<usize> {
        let index = self.caches.iter().position(|cache| cache.stream.is(stream));
        if index.is_none() {
            if self.caches.len() >= FEW_CACHES {
                self.close_idle_caches();
            }
            let end = (!stream.is_durable()).then(|| Event::new(&self.device)).transpose()?;
            self.caches.push(StreamCache {
                stream: stream.clone(),
                end,
                free: FreeList::default(),
            });
        }
        let index = index.unwrap_or(self.caches.len() - 1);
        self.caches[index].end.as_ref().map_or(Ok(()), |end| end.record(stream)).map(|()| index)
    }

    /// Takes back a block that work so far on `stream` may use.
    pub fn free(&mut self, run: Run, stream: Option<&Stream>) {
        let Some(stream) = stream else { return self.common.insert(run) };
        let can_have_cache = stream.is_durable() || !stream.is_captured();
        if let Some(Ok(cache)) = can_have_cache.then(|| self.cache(stream)) {
            return self.caches[cache].free.insert(run);
        }
        // A stream that fails has no work left.
        let _ = stream.drain();
        self.common.insert(run);
    }

    /// Waits for the caches, and gives the slabs that are wholly free back to the driver.
    pub fn trim(&mut self) -> Result<()> {
        self.caches.iter().try_for_each(|cache| cache.precede(None))?;
        self.caches.drain(..).for_each(|mut cache| self.common.absorb(&mut cache.free));
        self.slabs.retain(|&(run, _)| !self.common.take_whole(run));
        self.reserved = self.slabs.iter().map(|(run, _)| run.len).sum();
        Ok(())
    }
}
