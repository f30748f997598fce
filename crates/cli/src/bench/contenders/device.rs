//! The peers for device arrays.
//!
//! A call that fails ends the job, so no buffer is freed while a copy may still be using it.

use std::ops::DerefMut;

use allcomm::{Device, DeviceArray, Result, Stream};

use super::contender::Contender;
use super::host::PlainMpi;
use crate::bench::arrays::{Arrays, zeros};
use crate::bench::collectives::Case;
use crate::bench::cuda::{self, Pinned};
use crate::bench::kernels;
use crate::bench::nccl::Nccl;

/// Copy down, MPI, copy up, through host buffers that are made once.
pub struct CopyMpi<'a, Buffer> {
    mpi: PlainMpi,
    stream: &'a Stream,
    src: Buffer,
    dst: Buffer,
}

impl<'a> CopyMpi<'a, Vec<f64>> {
    pub fn pageable(case: Case, stream: &'a Stream) -> Result<Self> {
        let [src, dst] = case.lens().map(zeros);
        Ok(Self { mpi: PlainMpi(case), stream, src: src?, dst: dst? })
    }
}

impl<'a> CopyMpi<'a, Pinned> {
    pub fn pinned(case: Case, stream: &'a Stream) -> Result<Self> {
        let [src, dst] = case.lens().map(|len| Pinned::zeros(stream.device(), len));
        Ok(Self { mpi: PlainMpi(case), stream, src: src?, dst: dst? })
    }
}

impl<Buffer: DerefMut<Target = [f64]>> Contender for CopyMpi<'_, Buffer> {
    fn call(&mut self, arrays: &mut Arrays) -> Result<()> {
        let [src, dst] = arrays.on_device();
        // SAFETY: the next line waits for the copy.
        unsafe { cuda::copy_down(src, &mut self.src, self.stream) }?;
        cuda::wait(self.stream)?;
        self.mpi.exchange(&mut self.src, &mut self.dst);
        // SAFETY: the next line waits for the copy.
        unsafe { cuda::copy_up(&self.dst, dst, self.stream) }?;
        cuda::wait(self.stream)
    }
}

/// The plain NCCL call, and the wait for its stream.
pub struct PlainNccl<'a> {
    pub case: Case,
    pub nccl: &'a Nccl,
    pub stream: &'a Stream,
}

impl Contender for PlainNccl<'_> {
    fn call(&mut self, arrays: &mut Arrays) -> Result<()> {
        self.enqueue(arrays).and_then(|()| cuda::wait(self.stream))
    }

    fn enqueues(&self) -> bool {
        true
    }

    fn enqueue(&mut self, arrays: &mut Arrays) -> Result<()> {
        let [src, dst] = arrays.on_device();
        assert_eq!([src.len(), dst.len()], self.case.lens());
        let operands = self.case.operands(src.as_mut_ptr(), dst.as_mut_ptr());
        // SAFETY: the lengths are the case's, all ranks take the same turns, and the arrays are freed in stream order.
        unsafe { self.nccl.enqueue(self.case.collective, operands, self.stream) }
    }
}

/// Every rank copies its source down and its destination up at once: the traffic that any route
/// through the host has to carry.
pub struct PcieFloor {
    down: Stream,
    up: Stream,
    src: Pinned,
    dst: Pinned,
}

impl PcieFloor {
    pub fn new(case: Case, device: &Device) -> Result<Self> {
        let [src, dst] = case.lens().map(|len| Pinned::zeros(device, len));
        Ok(Self { down: device.new_stream()?, up: device.new_stream()?, src: src?, dst: dst? })
    }
}

impl Contender for PcieFloor {
    fn call(&mut self, arrays: &mut Arrays) -> Result<()> {
        let [src, dst] = arrays.on_device();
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

/// What the GPU's memory allows: one process reads and writes the bytes that all ranks do.
pub struct DeviceCopy([DeviceArray<f64>; 2]);

impl DeviceCopy {
    pub fn new(case: Case, stream: &Stream) -> Result<Self> {
        let len =
            if case.place.rank == 0 { case.place.ranks * case.bytes / size_of::<f64>() } else { 0 };
        Ok(Self([DeviceArray::zeros(stream, len)?, DeviceArray::zeros(stream, len)?]))
    }
}

impl Contender for DeviceCopy {
    fn call(&mut self, _: &mut Arrays) -> Result<()> {
        let [src, dst] = &mut self.0;
        cuda::copy_within(src, dst)
    }

    fn is_reference(&self) -> bool {
        true
    }
}

/// Another contender, after a kernel for which each process must have its turn on the GPU.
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
