//! What a rank has of its node: cores and a GPU. A communicator's groups inherit this from it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use allcomm_device::Device;
use allcomm_reduce::exact::Adder;
use allcomm_types::{Error, Result};

use super::config::DeviceChoice;
use super::settings::Settings;
use crate::sys::output::warn;

/// What a rank makes of the contexts that its process has on other GPUs than its own.
#[derive(Clone, Copy, Debug)]
pub(crate) enum OtherContexts {
    /// The process is this rank's alone, so they are a mistake that wastes memory.
    #[cfg_attr(not(feature = "mpi"), expect(dead_code))]
    Warn,
    /// The process has other ranks or other jobs, which may have opened them.
    Expect,
}

/// One rank's cores and GPU.
#[derive(Debug)]
pub(crate) struct Placement {
    /// The cores that this rank may use without taking another's; 0 if it has to share one.
    pub cores: usize,
    /// It does the local part of exact sums, on those cores.
    pub adder: Adder,
    local_rank: usize,
    other_contexts: OtherContexts,
    choice: Option<DeviceChoice>,
    device: OnceLock<Device>,
}

impl Placement {
    /// Makes the placement of the rank with that number on its node. So many ranks, itself included, are `sharers` of its cores.
    pub fn new(
        local_rank: usize,
        sharers: usize,
        settings: &Settings,
        other_contexts: OtherContexts,
    ) -> Self {
        // This is less than the mask holds under a container's CPU quota.
        let cores = std::thread::available_parallelism().map_or(1, usize::from) / sharers;
        let adder = Adder::new(cores);
        let choice = settings.device_of(local_rank);
        Self { cores, adder, local_rank, other_contexts, choice, device: OnceLock::new() }
    }

    /// Makes GPU `ordinal` this rank's, unless the rank has one already. Returns whether that GPU is now the rank's.
    pub fn settle_on(&self, ordinal: usize) -> bool {
        if !self.has_device()
            && let Ok(device) = Device::open(ordinal)
        {
            self.device.get_or_init(|| device);
        }
        self.device.get().is_some_and(|device| device.ordinal() == ordinal)
    }

    /// Whether this rank's GPU has been opened.
    pub fn has_device(&self) -> bool {
        self.device.get().is_some()
    }

    /// This rank's GPU, which the first call opens.
    pub fn device(&self) -> Result<&Device> {
        if let Some(device) = self.device.get() {
            return Ok(device);
        }
        let device = match &self.choice {
            Some(DeviceChoice::Open(device)) => device.clone(),
            Some(DeviceChoice::Ordinal(ordinal)) => Device::open(*ordinal)?,
            None => Device::open(self.local_rank % Device::count()?)?,
        };
        let others = match self.other_contexts {
            OtherContexts::Warn => device.driver().other_contexts(),
            OtherContexts::Expect => Vec::new(),
        };
        for other in others {
            warn(&format!(
                "this rank uses GPU {}, but this process already has a context on GPU {other}, which \
                 costs memory there; give other libraries Communicator::device, or set ALLCOMM_DEVICE",
                device.ordinal()
            ));
        }
        Ok(self.device.get_or_init(|| device))
    }

    /// This rank's GPU, which must be the one that an array is on.
    pub fn device_at(&self, ordinal: usize) -> Result<&Device> {
        let device = self.device()?;
        if device.ordinal() != ordinal {
            return Err(Error::invalid(format!(
                "the array is on GPU {ordinal}, but this rank uses GPU {}; allocate it on \
                 Communicator::device, or choose the GPU with ALLCOMM_DEVICE",
                device.ordinal()
            )));
        }
        Ok(device)
    }
}

/// A set of up to 1024 CPUs, with a bit for each.
pub(crate) type CpuMask = [u64; 16];

/// The cores that this thread may run on.
pub(crate) fn cpu_mask() -> CpuMask {
    const BITS: usize = u64::BITS as usize;
    let mut mask = CpuMask::default();
    let allowed = rustix::thread::sched_getaffinity(None).ok();
    for cpu in 0..mask.len() * BITS {
        // If the system won't tell, any core may be used.
        if allowed.is_none_or(|set| set.is_set(cpu)) {
            mask[cpu / BITS] |= 1 << (cpu % BITS);
        }
    }
    mask
}

/// How many of the `masks` of a node's ranks have a core in common with this rank's `own`, which is among them.
///
/// If an earlier communicator of the process had more, it returns that number, since those ranks are there for a smaller one too.
pub(crate) fn most_sharers<'a>(own: &CpuMask, masks: impl Iterator<Item = &'a CpuMask>) -> usize {
    static MOST: AtomicUsize = AtomicUsize::new(1);
    let overlaps =
        |other: &&CpuMask| own.iter().zip(*other).any(|(ours, theirs)| ours & theirs != 0);
    let found = masks.filter(overlaps).count();
    MOST.fetch_max(found, Relaxed).max(found)
}
