//! What a rank has of its node: cores and a GPU. A communicator's groups inherit this from it.

use std::sync::OnceLock;

use allcomm_device::Device;
use allcomm_reduce::exact::Adder;
use allcomm_types::Result;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::config::DeviceChoice;
use crate::mpi::{Comm, runtime};

type CpuMask = [u64; CpuSet::MAX_CPU / 64];

#[derive(Debug)]
pub(crate) struct Placement {
    /// The cores that this rank may use without taking another's; 0 if it has to share one.
    pub cores: usize,
    /// Does the local part of exact sums, on those cores.
    pub adder: Adder,
    local_rank: usize,
    choice: Option<DeviceChoice>,
    device: OnceLock<Device>,
}

impl Placement {
    /// Collective over the ranks of `node`.
    pub fn survey(node: &Comm, choice: Option<DeviceChoice>) -> Result<Self> {
        let allowed = sched_getaffinity(None).ok();
        let mut mask = CpuMask::default();
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_none_or(|set| set.is_set(cpu))) {
            mask[cpu / 64] |= 1 << (cpu % 64);
        }
        // This is less than the mask holds under a container's CPU quota.
        let usable = std::thread::available_parallelism().map_or(1, usize::from);
        let cores = usable / sharers(&mask, &node.all_gather(&[mask])?);
        let adder = Adder::new(cores);
        Ok(Self { cores, adder, local_rank: node.rank(), choice, device: OnceLock::new() })
    }

    /// Makes GPU `ordinal` this rank's, unless it has one. Returns whether it is.
    #[cfg(feature = "cuda")]
    pub fn settle_on(&self, ordinal: usize) -> bool {
        let opened = || Device::open(ordinal).ok().map(|device| self.device.get_or_init(|| device));
        self.device.get().or_else(opened).is_some_and(|device| device.ordinal() == ordinal)
    }

    pub fn device(&self) -> Result<&Device> {
        if let Some(device) = self.device.get() {
            return Ok(device);
        }
        let device = match &self.choice {
            Some(DeviceChoice::Open(device)) => device.clone(),
            Some(DeviceChoice::Ordinal(ordinal)) => Device::open(*ordinal)?,
            None => Device::open(self.local_rank % Device::count()?)?,
        };
        for other in device.driver().other_contexts() {
            runtime::warn(&format!(
                "this rank uses GPU {}, but this process already has a context on GPU {other}, which \
                 costs memory there; give other libraries Communicator::device, or set ALLCOMM_DEVICE",
                device.ordinal()
            ));
        }
        Ok(self.device.get_or_init(|| device))
    }
}

/// How many of `masks`, which include `mine`, have a core in common with it.
fn sharers(mine: &CpuMask, masks: &[CpuMask]) -> usize {
    masks.iter().filter(|mask| mask.iter().zip(mine).any(|(a, b)| a & b != 0)).count().max(1)
}
