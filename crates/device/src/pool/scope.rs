//! Handles on a heap, each with statistics of its own, and the blocks that they give out.

use std::fmt;
use std::sync::{Arc, Mutex};

use allcomm_types::{Error, Result, lock};

use super::free_list::Run;
use super::heap::{Heap, PoolMemory};
use super::size::PoolSize;
use super::stats::PoolStats;
use crate::device::Device;
use crate::fork::peek;
use crate::stream::Stream;

/// Device memory that is quick to allocate and free, in stream order. Cloning is cheap.
///
/// A freed block is at once ready for the same stream. Another stream gets it only behind the work that
/// was enqueued before the free. Each GPU has a [default pool](Device::pool).
///
/// ```no_run
/// # use allcomm_device::{Device, DeviceBuffer, Pool, PoolSize};
/// # fn main() -> allcomm_types::Result<()> {
/// let device = Device::open(0)?;
/// let pool = Pool::new(&device, PoolSize::new().maximum(1 << 30))?;
/// let solver = pool.scope();
/// let buffer = DeviceBuffer::new_in(&device.new_stream()?, 1000, &solver)?;
/// assert_eq!((solver.stats().bytes.current, pool.stats().count.total), (1000, 1));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Pool(Arc<Scope>);

struct Scope {
    device: Device,
    heap: Arc<Mutex<Heap>>,
    stats: Mutex<PoolStats>,
    outer: Option<Pool>,
}

impl Pool {
    /// A pool of its own.
    pub fn new(device: &Device, size: PoolSize) -> Result<Self> {
        Self::of(device, size, PoolMemory::Device)
    }

    fn of(device: &Device, size: PoolSize, kind: PoolMemory) -> Result<Self> {
        device.origin().check()?;
        Ok(Self::around(device, Heap::new(device, size, kind)?))
    }

    fn around(device: &Device, heap: Heap) -> Self {
        let device = device.clone();
        let heap = Arc::new(Mutex::new(heap));
        Self(Arc::new(Scope { device, heap, stats: Mutex::default(), outer: None }))
    }

    /// The same memory, with statistics of its own. What is allocated through it counts here too.
    pub fn scope(&self) -> Self {
        let device = self.0.device.clone();
        let heap = self.0.heap.clone();
        let stats = Mutex::default();
        Self(Arc::new(Scope { device, heap, stats, outer: Some(self.clone()) }))
    }

    /// The GPU.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// What has been allocated through this pool or scope, and the scopes within it.
    pub fn stats(&self) -> PoolStats {
        peek(self.device().origin(), &self.0.stats, |stats| *stats)
    }

    /// The bytes that the pool holds, in use or free.
    pub fn reserved_bytes(&self) -> usize {
        peek(self.device().origin(), &self.0.heap, |heap| heap.reserved)
    }

    /// Gives the driver back what memory it can. It waits for the GPU.
    pub fn trim(&self) -> Result<()> {
        self.device().origin().check()?;
        lock(&self.0.heap).trim()
    }

    /// Has `note` update the statistics of this scope, and of each one around it.
    fn count(&self, note: impl Fn(&mut PoolStats)) {
        for scope in std::iter::successors(Some(self), |scope| scope.0.outer.as_ref()) {
            note(&mut lock(&scope.0.stats));
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} bytes on {:?})", self.reserved_bytes(), self.device())
    }
}

/// A [`Pool`] of pinned host memory, for [`PinnedArray`](crate::PinnedArray)s.
#[derive(Clone, Debug)]
pub struct PinnedPool(pub(crate) Pool);

impl PinnedPool {
    /// A pool of its own.
    pub fn new(device: &Device, size: PoolSize) -> Result<Self> {
        Pool::of(device, size, PoolMemory::Pinned).map(Self)
    }

    /// A pool that starts empty and has no limit, which even a forked child can make.
    pub(super) fn empty(device: &Device) -> Self {
        let heap = Heap::new(device, PoolSize::new(), PoolMemory::Pinned)
            .expect("an empty heap takes nothing");
        Self(Pool::around(device, heap))
    }

    /// As [`Pool::scope`].
    pub fn scope(&self) -> Self {
        Self(self.0.scope())
    }

    /// As [`Pool::stats`].
    pub fn stats(&self) -> PoolStats {
        self.0.stats()
    }

    /// As [`Pool::reserved_bytes`].
    pub fn reserved_bytes(&self) -> usize {
        self.0.reserved_bytes()
    }

    /// As [`Pool::trim`].
    pub fn trim(&self) -> Result<()> {
        self.0.trim()
    }
}

/// Memory from a pool, which goes back when dropped.
#[derive(Debug)]
pub(crate) struct Block {
    pub pool: Pool,
    /// The stream whose work may use it; none for pinned memory.
    pub stream: Option<Stream>,
    pub size: usize,
    run: Option<Run>,
}

impl Block {
    pub fn new(pool: &Pool, size: usize, stream: Option<&Stream>) -> Result<Self> {
        pool.device().origin().check()?;
        if let Some(other) = stream.map(Stream::device).filter(|&other| other != pool.device()) {
            let message =
                format!("the stream is on {other:?}, but the pool on {:?}", pool.device());
            return Err(Error::invalid(message));
        }
        let mut run = None;
        if size > 0 {
            run = Some(lock(&pool.0.heap).allocate(size, stream)?);
            pool.count(|stats| stats.allocated(size));
        }
        Ok(Self { pool: pool.clone(), stream: stream.cloned(), size, run })
    }

    /// Its address, which is null if it is empty.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.run.map_or(0, |run| run.at) as *mut u8
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let Some(run) = self.run else { return };
        if self.pool.device().origin().is_inherited() {
            return;
        }
        if let Some(graphs) = self.pool.device().graphs_using(run.at..run.at + run.len) {
            // A stream that may be destroyed before the graphs are is waited for now. One that fails has no work left.
            if let Some(stream) = self.stream.take_if(|stream| !stream.is_durable()) {
                let _ = stream.drain();
            }
            return graphs.keep(Self {
                pool: self.pool.clone(),
                stream: self.stream.take(),
                ..*self
            });
        }
        lock(&self.pool.0.heap).free(run, self.stream.as_ref());
        self.pool.count(|stats| stats.freed(self.size));
    }
}
