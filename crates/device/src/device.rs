//! A GPU. Streams, slabs and pools add their own methods to [`Device`].

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use allcomm_types::process::Origin;
use allcomm_types::{Error, ErrorKind, Result, lock};

#[cfg(feature = "cuda")]
use crate::cuda::{count, open};
use crate::driver::{Current, Driver};
use crate::fork::InheritedDriver;
use crate::ledger::Ledger;

/// A GPU, through its primary context: the one that the CUDA runtime, cudarc, CuPy and PyTorch
/// use too. Cloning is cheap.
#[derive(Clone)]
pub struct Device(Arc<DeviceState>);

struct DeviceState {
    driver: InheritedDriver,
    attachments: Attachments,
    ledger: Ledger,
}

/// What the modules above this one keep for each device.
#[derive(Default)]
pub(crate) struct Attachments {
    pub slabs: LazyValue,
    pub captures: LazyValue,
    pub pool: LazyValue,
    pub pinned_pool: LazyValue,
}

/// A value that is made at first use, and whose type only its module knows.
#[derive(Default)]
pub(crate) struct LazyValue(OnceLock<Box<dyn Any + Send + Sync>>);

impl LazyValue {
    #[inline]
    pub fn get<T: Any>(&self) -> Option<&T> {
        self.0.get()?.downcast_ref()
    }

    #[inline]
    pub fn get_or_init<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> &T {
        self.0.get_or_init(|| Box::new(make())).downcast_ref().expect("it only ever holds one type")
    }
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
        let driver = InheritedDriver { real: driver, origin: Origin::here() };
        Self(Arc::new(DeviceState {
            driver,
            attachments: Attachments::default(),
            ledger: Ledger::default(),
        }))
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

    #[inline]
    pub(crate) fn attachments(&self) -> &Attachments {
        &self.0.attachments
    }

    /// The work that communicators have left in its streams. A forked child must not use it.
    #[doc(hidden)]
    #[inline]
    pub fn ledger(&self) -> &Ledger {
        &self.0.ledger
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
