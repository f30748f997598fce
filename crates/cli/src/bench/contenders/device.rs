//! The references for device arrays.
//!
//! A call that fails ends the job, so no buffer is freed while a copy may still be using it.

use allcomm::{Device, DeviceArray, Result, Stream};

use super::contender::Contender;
use crate::bench::arrays::{Arrays, SrcDst};
use crate::bench::case::Case;
use crate::bench::cuda::{self, Pinned};
use crate::bench::kernels;

/// In this reference, every rank copies its source down and its destination up at once. Any route
/// through the host has to carry that traffic.
pub struct PcieFloor {
    down: Stream,
    up: Stream,
    src: Pinned,
    dst: Pinned,
}

impl PcieFloor {
    pub fn new(case: Case, device: &Device) -> Result<Self> {
        let src = Pinned::zeros(device, case.lens.src)?;
        let dst = Pinned::zeros(device, case.lens.dst)?;
        Ok(Self { down: device.new_stream()?, up: device.new_stream()?, src, dst })
    }
}

impl Contender for PcieFloor {
    fn call(&mut self, arrays: &mut Arrays) -> Result<()> {
        let SrcDst { src, dst } = arrays.on_device();
        // SAFETY: the arrays' own stream is idle between calls, and both copies are waited for below.
        unsafe {
            cuda::copy_down(src, &mut self.src, &self.down)?;
            cuda::copy_up(&self.dst, dst, &self.up)?;
        }
        cuda::wait(&self.down)?;
        cuda::wait(&self.up)
    }

    fn is_reference(&self) -> bool {
        true
    }
}

/// This reference shows what the GPU's memory allows: rank 0 reads and writes as many bytes as all
/// ranks do in a call.
pub struct DeviceCopy {
    src: DeviceArray<f64>,
    dst: DeviceArray<f64>,
}

impl DeviceCopy {
    pub fn new(case: Case, stream: &Stream) -> Result<Self> {
        let len =
            if case.place.rank == 0 { case.place.ranks * case.bytes / size_of::<f64>() } else { 0 };
        Ok(Self { src: DeviceArray::zeros(stream, len)?, dst: DeviceArray::zeros(stream, len)? })
    }
}

impl Contender for DeviceCopy {
    fn call(&mut self, _: &mut Arrays) -> Result<()> {
        cuda::copy_within(&self.src, &mut self.dst)
    }

    fn is_reference(&self) -> bool {
        true
    }
}

/// This runs another contender after a tiny kernel, for which each process must have its turn on the GPU.
pub struct AfterKernel<'a> {
    pub stream: &'a Stream,
    pub inner: Box<dyn Contender + 'a>,
}

impl Contender for AfterKernel<'_> {
    fn call(&mut self, arrays: &mut Arrays) -> Result<()> {
        kernels::idle(self.stream)?;
        self.inner.call(arrays)
    }

    fn is_reference(&self) -> bool {
        self.inner.is_reference()
    }
}
