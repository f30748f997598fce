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
use crate::event::Event;
use crate::memory::Pinned;
use crate::slab::Slab;
use crate::stream::Stream;

/// Blocks are aligned as the driver's own allocations are.
const ALIGNMENT: usize = 256;

/// Slabs are whole pages of the GPU. They double the pool, but by no more than [`MAX_GROWTH`].
const GPU_PAGE: usize = 2 << 20;
const MAX_GROWTH: usize = 256 << 20;

/// Beyond this many, a new cache first closes the idle ones, which keep their streams alive.
const FEW_CACHES: usize = 16;

/// The kind of memory that a pool holds.
#[derive(Clone, Copy)]
pub(super) enum PoolMemory {
    Device,
    Pinned,
}

/// One allocation from the driver.
struct PoolSlab {
    /// All of the slab, as a run.
    whole: Run,
    _memory: Box<dyn Send + Sync>,
}

impl PoolSlab {
    fn new(device: &Device, kind: PoolMemory, len: usize) -> Result<Self> {
        let whole_from = |start: *mut u8| Run { at: start as usize, len, is_first: true };
        Ok(match kind {
            PoolMemory::Device => {
                let slab = Slab::new(device, len)?;
                Self { whole: whole_from(slab.as_ptr()), _memory: Box::new(slab) }
            }
            PoolMemory::Pinned => {
                let pinned = Pinned::new(device, len)?;
                Self { whole: whole_from(pinned.as_ptr()), _memory: Box::new(pinned) }
            }
        })
    }
}

/// The free blocks that work on one stream may still be using.
struct StreamCache {
    stream: Stream,
    /// Where the stream had got to at the last free, if it may be destroyed at any time.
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
            // SAFETY: the stream is borrowed, and so live.
            (Some(end), Some(stream)) => unsafe { end.hold(stream.raw()) },
            (Some(end), None) => end.synchronize(),
            (None, Some(stream)) if !self.stream.is_captured() => stream.queue_behind(&self.stream),
            (None, _) => self.stream.drain(),
        }
    }
}

/// A pool's memory, which all its scopes share.
pub(super) struct Heap {
    device: Device,
    kind: PoolMemory,
    maximum: usize,
    slabs: Vec<PoolSlab>,
    /// The bytes of all slabs.
    pub reserved: usize,
    /// The free blocks that no work is using.
    common: FreeList,
    caches: Vec<StreamCache>,
}

impl Heap {
    pub fn new(device: &Device, size: PoolSize, kind: PoolMemory) -> Result<Self> {
        let PoolSize { initial, maximum } = size;
        if initial > maximum {
            let initial = Bytes(initial);
            let maximum = Bytes(maximum);
            let message = format!("a pool can't start at {initial}, past its maximum of {maximum}");
            return Err(Error::invalid(message));
        }
        // A request of exactly the maximum must fit.
        let maximum = maximum.min(isize::MAX as usize).next_multiple_of(ALIGNMENT);
        let mut heap = Self {
            device: device.clone(),
            kind,
            maximum,
            slabs: Vec::new(),
            reserved: 0,
            common: FreeList::default(),
            caches: Vec::new(),
        };
        if initial > 0 {
            heap.add_slab(initial.min(maximum).next_multiple_of(ALIGNMENT))?;
        }
        Ok(heap)
    }

    /// A block that work enqueued on `stream` from now on may use. `size` is not 0.
    pub fn allocate(&mut self, size: usize, stream: Option<&Stream>) -> Result<Run> {
        let len = size.checked_next_multiple_of(ALIGNMENT).filter(|&len| len <= self.maximum);
        let len = len.ok_or_else(|| self.exhausted(size))?;
        let own = self
            .caches
            .iter_mut()
            .find(|cache| stream.is_some_and(|stream| stream.is(&cache.stream)));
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
            for cache in &self.caches {
                cache.precede(Some(stream))?;
            }
            let own = self.cache(stream)?;
            let mut all = std::mem::take(&mut self.common);
            for cache in &mut self.caches {
                all.absorb(&mut cache.free);
            }
            let run = all.take(len);
            self.caches[own].free = all;
            if run.is_some() {
                return Ok(run);
            }
        }
        self.trim()?;
        match self.common.take(len) {
            Some(run) => Ok(Some(run)),
            None => self.grow(len),
        }
    }

    /// Adds a slab, and takes `len` bytes. It returns `None` if that would pass the maximum.
    fn grow(&mut self, len: usize) -> Result<Option<Run>> {
        let room = self.maximum - self.reserved;
        if len > room {
            return Ok(None);
        }
        let generous = len.max(self.reserved.min(MAX_GROWTH)).next_multiple_of(GPU_PAGE).min(room);
        match self.add_slab(generous) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && len < generous => {
                self.add_slab(len)?;
            }
            outcome => outcome?,
        }
        Ok(self.common.take(len))
    }

    fn add_slab(&mut self, len: usize) -> Result<()> {
        let slab = PoolSlab::new(&self.device, self.kind, len)?;
        self.common.insert(slab.whole);
        self.slabs.push(slab);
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

    /// Finds or makes `stream`'s cache, which from then on covers the work on it so far, and returns its index.
    fn cache(&mut self, stream: &Stream) -> Result<usize> {
        let index = match self.caches.iter().position(|cache| cache.stream.is(stream)) {
            Some(index) => index,
            None => self.add_cache(stream)?,
        };
        if let Some(end) = &self.caches[index].end {
            end.record(stream)?;
        }
        Ok(index)
    }

    fn add_cache(&mut self, stream: &Stream) -> Result<usize> {
        if self.caches.len() >= FEW_CACHES {
            self.close_idle_caches();
        }
        let end = if stream.is_durable() { None } else { Some(Event::new(&self.device)?) };
        self.caches.push(StreamCache { stream: stream.clone(), end, free: FreeList::default() });
        Ok(self.caches.len() - 1)
    }

    /// Takes back a block that work so far on `stream` may use.
    pub fn free(&mut self, run: Run, stream: Option<&Stream>) {
        let Some(stream) = stream else { return self.common.insert(run) };
        let can_have_cache = stream.is_durable() || !stream.is_captured();
        if can_have_cache && let Ok(cache) = self.cache(stream) {
            return self.caches[cache].free.insert(run);
        }
        // A stream that fails has no work left.
        let _ = stream.drain();
        self.common.insert(run);
    }

    /// Waits for the caches, and gives the slabs that are wholly free back to the driver.
    pub fn trim(&mut self) -> Result<()> {
        for cache in &self.caches {
            cache.precede(None)?;
        }
        for mut cache in self.caches.drain(..) {
            self.common.absorb(&mut cache.free);
        }
        self.slabs.retain(|slab| !self.common.take_whole(slab.whole));
        self.reserved = self.slabs.iter().map(|slab| slab.whole.len).sum();
        Ok(())
    }
}
