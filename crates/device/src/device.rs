//! A GPU.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use allcomm_types::process::Origin;
use allcomm_types::{Error, ErrorKind, Result};

#[cfg(feature = "cuda")]
use crate::cuda::{count, open};
use crate::driver::{Current, Driver, RawStream};
use crate::fork::Inherited;
use crate::slab::Slabs;
use crate::{Lease, PinnedPool, Pool, PoolSize, Stream, lock};

/// A GPU, through its primary context: the one that the CUDA runtime, cudarc, CuPy and PyTorch
/// use too. Cloning is cheap.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    driver: Inherited,
    slabs: Slabs,
    pool: OnceLock<Pool>,
    pinned_pool: OnceLock<PinnedPool>,
}

/// A device stays open once opened: making a context takes a good fraction of a second.
static OPEN: Mutex<Vec<Device>> = Mutex::new(Vec::new());

impl Device {
    /// The number of GPUs that this process can see. Creates no context.
    ///
    /// # Errors
    /// [`Unavailable`](ErrorKind::Unavailable), naming what was looked for, if there is no driver
    /// or no GPU. [`InvalidArgument`](ErrorKind::InvalidArgument) in the forked child of a process that
    /// has found one.
    pub fn count() -> Result<usize> {
        count()
    }

    /// Opens GPU `ordinal`, and touches no other.
    pub fn open(ordinal: usize) -> Result<Self> {
        // In a forked child this fails, before the lock is taken.
        let count = count()?;
        let mut devices = lock(&OPEN);
        if let Some(device) = devices.iter().find(|device| device.ordinal() == ordinal) {
            return Ok(device.clone());
        }
        if ordinal >= count {
            let message = format!("there is no GPU {ordinal}: this process sees {count}");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let device = Self::from_driver(open(ordinal)?);
        devices.push(device.clone());
        Ok(device)
    }

    #[doc(hidden)]
    pub fn from_driver(driver: Arc<dyn Driver>) -> Self {
        let (slabs, pool, pinned_pool) = Default::default();
        let driver = Inherited { real: driver, origin: Origin::here() };
        Self(Arc::new(Shared { driver, slabs, pool, pinned_pool }))
    }

    #[doc(hidden)]
    #[inline]
    pub fn driver(&self) -> &dyn Driver {
        if self.origin().is_inherited() { &self.0.driver } else { &*self.0.driver.real }
    }

    /// The process that opened it.
    #[inline]
    pub(crate) fn origin(&self) -> Origin {
        self.0.driver.origin
    }

    /// For libraries that use the calling thread's context. Their calls too are then clear of graph captures.
    #[doc(hidden)]
    pub fn make_current(&self) -> Result<Current<'_>> {
        Current::new(self.driver())
    }

    /// The GPU's number in this process.
    pub fn ordinal(&self) -> usize {
        self.driver().identity().ordinal
    }

    /// The GPU's identity, which is the same in every process.
    pub fn uuid(&self) -> [u8; 16] {
        self.driver().identity().uuid
    }

    /// The product name.
    pub fn name(&self) -> &str {
        &self.driver().identity().name
    }

    /// The newest CUDA version that the driver supports, as major and minor.
    pub fn cuda_version(&self) -> (u32, u32) {
        self.driver().identity().cuda_version
    }

    /// The pool that arrays and buffers come from unless another is named. It is made at first use.
    ///
    /// By default it starts empty and has no limit. `ALLCOMM_POOL_SIZE` gives it a fixed size, such as
    /// `512MiB` or `1.5 GB`, or an initial and a maximum one: `64MiB..2GiB`, `..2GiB` or `64MiB..`.
    #[inline]
    pub fn pool(&self) -> Result<&Pool> {
        static MAKING: Mutex<()> = Mutex::new(());
        self.origin().check()?;
        if let Some(pool) = self.0.pool.get() {
            return Ok(pool);
        }
        // Two threads must not both take the initial size.
        let _making = lock(&MAKING);
        let make = || {
            let text = std::env::var_os("ALLCOMM_POOL_SIZE").unwrap_or_default();
            Pool::new(self, PoolSize::parse(&text.to_string_lossy())?)
        };
        let pool = self.0.pool.get().cloned().map_or_else(make, Ok)?;
        Ok(self.0.pool.get_or_init(|| pool))
    }

    /// A pool of pinned host memory, which starts empty and has no limit.
    pub fn pinned_pool(&self) -> &PinnedPool {
        if self.origin().is_inherited() && self.0.pinned_pool.get().is_none() {
            // A thread that the child lacks may have been filling the cell.
            return Box::leak(Box::new(PinnedPool::empty(self)));
        }
        self.0.pinned_pool.get_or_init(|| PinnedPool::empty(self))
    }

    pub(crate) fn slabs(&self) -> &Slabs {
        &self.0.slabs
    }

    /// The slab of a pool or region of this process's that `address` lies in.
    #[doc(hidden)]
    pub fn slab_holding(&self, address: *const u8) -> Option<Lease> {
        self.origin().check().ok().and_then(|()| self.0.slabs.holding(address))
    }

    /// CUDA's default stream.
    pub fn default_stream(&self) -> Stream {
        Stream::borrowed(self, RawStream::default())
    }

    /// A new stream, which doesn't synchronise with the default one.
    pub fn new_stream(&self) -> Result<Stream> {
        Stream::create(self)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({})", self.ordinal(), self.name())
    }
}

#[cfg(not(feature = "cuda"))]
fn count() -> Result<usize> {
    Err(Error::new(ErrorKind::Unavailable, "allcomm was built without its `cuda` feature"))
}

#[cfg(not(feature = "cuda"))]
fn open(_ordinal: usize) -> Result<Arc<dyn Driver>> {
    unreachable!("there are no devices to open")
}
