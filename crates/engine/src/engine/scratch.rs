//! A communicator's memory for the calls that are made of several runs, kept so that they don't allocate.

use std::sync::Arc;

use allcomm_device::{Device, Slab};
use allcomm_types::{Error, Result};

use crate::sys::cleanup::{Cleanup, FreedInBackground};

/// More bytes than this are freed after their call.
const KEPT: usize = 16 << 20;

#[derive(Debug, Default)]
pub(crate) struct Scratch {
    /// Only its capacity is used.
    host: Vec<u128>,
    device: Option<Arc<FreedInBackground<Slab>>>,
}

impl Scratch {
    pub fn size(&self) -> usize {
        self.host.capacity() * size_of::<u128>()
            + self.device.as_ref().map_or(0, |slab| slab.size())
    }

    /// Room for so many `bytes`, until this is next used.
    #[inline]
    pub fn on_host(&mut self, bytes: usize) -> Result<*mut u8> {
        let reserved = self.host.try_reserve_exact(bytes.div_ceil(size_of::<u128>()));
        reserved.map_err(|error| Error::io("allocating scratch memory", error))?;
        Ok(self.host.as_mut_ptr().cast())
    }

    /// The same on a GPU, where other ranks can map it.
    pub fn on_device(
        &mut self,
        bytes: usize,
        device: &Device,
        cleanup: &Arc<Cleanup>,
    ) -> Result<*mut u8> {
        if let Some(slab) = self.device.as_ref().filter(|slab| slab.size() >= bytes) {
            return Ok(slab.as_ptr());
        }
        // A driver's allocation is slow, so there is room to grow.
        let slab = Slab::new(device, bytes.max(1).next_multiple_of(2 << 20))?;
        Ok(self.device.insert(FreedInBackground::new(slab, device, cleanup)).as_ptr())
    }

    /// After a call.
    #[inline]
    pub fn trim(&mut self) {
        if self.size() > KEPT {
            *self = Self::default();
        }
    }
}
