//! A worker: its communicators, its GPU and its cache.

use std::cell::RefCell;
use std::fmt;

use allcomm::{Buffer, Communicator, Device, Element, ErrorKind, Layout, Result, layout_of};

use crate::agreement::Group;
use crate::cache::{CacheStats, Lease, NodeCache};

/// One rank of a job, with a cache of shared buffers that is the same on all ranks of its node.
pub struct Worker {
    pub(crate) world: Communicator,
    pub(crate) node: Communicator,
    device: Option<Device>,
    pub(crate) cache: RefCell<NodeCache>,
}

impl Worker {
    /// The bytes that [`new`](Self::new) lets each rank's cache hold: 256 MiB.
    pub const DEFAULT_LIMIT: usize = 256 << 20;

    /// All ranks of `world` call it together. It opens this rank's GPU, if there is one.
    pub fn new(world: Communicator) -> Result<Self> {
        Self::with_limit(world, Self::DEFAULT_LIMIT)
    }

    /// [`new`](Self::new), with a cache of at most `bytes` for each rank. All ranks pass the same.
    pub fn with_limit(world: Communicator, bytes: usize) -> Result<Self> {
        let device = match world.device() {
            Err(error) if error.kind() == ErrorKind::Unavailable => Ok(None),
            device => device.map(Some),
        };
        let device = Group::world(&world).all_ok("limit", bytes, device)?;
        let node = world.split_by_node()?;
        let ranks = node.all_gather_shaped(&[world.rank()], 0)?.into_vec();
        let cache = RefCell::new(NodeCache::new(bytes, ranks));
        Ok(Self { world, node, device, cache })
    }

    /// The communicator of all ranks.
    pub fn world(&self) -> &Communicator {
        &self.world
    }

    /// This rank's number in the job.
    pub fn rank(&self) -> usize {
        self.world.rank()
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.world.size()
    }

    /// This rank's number on its node.
    pub fn local_rank(&self) -> usize {
        self.node.rank()
    }

    /// The number of ranks on this node.
    pub fn local_size(&self) -> usize {
        self.node.size()
    }

    /// Whether the ranks are on more than one node.
    pub fn spans_nodes(&self) -> bool {
        self.world.node_count() > 1
    }

    /// This rank's GPU, if it has one.
    pub fn device(&self) -> Option<&Device> {
        self.device.as_ref()
    }

    /// A shared host buffer with `array`'s element type and layout, pinned if there is a GPU. Its elements
    /// are whatever it last held. All ranks of the node call it together, for the same number of bytes.
    ///
    /// The first call for a size creates the buffer, and later ones reuse it unless a rank still has it.
    /// The least recently used make way when the cache is full.
    ///
    /// # Errors
    /// On all ranks of the node: `Mismatch` if their sizes differ, and `OutOfMemory` if the size is over
    /// the limit, or leases hold too much of it.
    pub fn shared<T: Element>(&self, array: &(impl Buffer<T> + ?Sized)) -> Result<Lease<'_, T>> {
        self.lease(layout_of(array))
    }

    pub(crate) fn lease<T: Element>(&self, layout: Layout) -> Result<Lease<'_, T>> {
        Lease::take(&self.cache, &self.node, self.device(), layout)
    }

    /// What the cache holds, and how it has been used. Not a collective call.
    pub fn cache(&self) -> CacheStats {
        self.cache.borrow().stats()
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker(rank {} of {})", self.rank(), self.size())
    }
}
