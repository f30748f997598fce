//! A case's source and destination, which all contenders share.

use allcomm::{Communicator, DeviceArray, HostArray, Result, SharedArray, Stream};

use super::cuda::Pinned;
use super::kernels::{self, Kernels};
use super::values::{Inputs, Ramp, Verdict};

/// One value for a call's source, and one for its destination.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SrcDst<T> {
    pub src: T,
    pub dst: T,
}

impl SrcDst<usize> {
    pub fn larger(self) -> usize {
        self.src.max(self.dst)
    }
}

pub enum Arrays {
    Host {
        src: Vec<f64>,
        dst: Vec<f64>,
    },
    Shared {
        src: SharedArray<f64>,
        dst: SharedArray<f64>,
    },
    Device {
        src: DeviceArray<f64>,
        dst: DeviceArray<f64>,
        /// The CPU makes the inputs and checks the results in this host array.
        mirror: Pinned,
        /// If kernels do that work instead, they count the right results here.
        right_count: Option<DeviceArray<u64>>,
    },
}

/// Returns a vector of zeros, or an error if there is no room.
pub fn zeros(len: usize) -> Result<Vec<f64>> {
    HostArray::zeros(len).map(HostArray::into_vec)
}

impl Arrays {
    pub fn host(lens: SrcDst<usize>) -> Result<Self> {
        Ok(Self::Host { src: zeros(lens.src)?, dst: zeros(lens.dst)? })
    }

    /// All ranks call this together.
    pub fn shared(lens: SrcDst<usize>, world: &Communicator) -> Result<Self> {
        Ok(Self::Shared { src: world.shared_array(lens.src)?, dst: world.shared_array(lens.dst)? })
    }

    pub fn device(lens: SrcDst<usize>, stream: &Stream) -> Result<Self> {
        let arrays = Self::Device {
            src: DeviceArray::zeros(stream, lens.src)?,
            dst: DeviceArray::zeros(stream, lens.dst)?,
            mirror: Pinned::zeros(stream.device(), lens.larger())?,
            right_count: None,
        };
        stream.synchronize()?;
        Ok(arrays)
    }

    /// Has kernels make the inputs and check the results of device arrays, as in a program that
    /// keeps its data on the GPU. A pass of the CPU over long arrays empties its caches, and the
    /// next call's time is then mostly that of fetching code.
    pub fn stay_on_gpu(&mut self) -> Result<()> {
        if let Self::Device { src, right_count, .. } = self {
            Kernels::load()?;
            *right_count = Some(DeviceArray::zeros(src.stream(), 1)?);
        }
        Ok(())
    }

    /// Rewrites the source. On a GPU, that is complete on return.
    pub fn fill(&mut self, inputs: &Inputs) -> Result<()> {
        match self {
            Self::Host { src, .. } => inputs.fill(src),
            Self::Shared { src, .. } => inputs.fill(src),
            Self::Device { src, right_count: Some(_), .. } => {
                kernels::fill(src, inputs.own())?;
                src.stream().synchronize()?;
            }
            Self::Device { src, mirror, right_count: None, .. } => {
                let values = &mut mirror[..src.len()];
                inputs.fill(values);
                src.copy_from_slice(values)?;
            }
        }
        Ok(())
    }

    /// Checks every element of the destination against the ramp that is `expected` in its block.
    /// An error is a failure of the GPU.
    pub fn check(&mut self, inputs: &Inputs, expected: impl Fn(usize) -> Ramp) -> Result<Verdict> {
        if let Self::Device { dst, right_count: Some(right_count), .. } = self {
            let block_len = inputs.block_len;
            right_count.copy_from_slice(&[0])?;
            for block in 0..dst.len() / block_len {
                let values = dst.view(block * block_len..(block + 1) * block_len)?;
                kernels::count_right(values, expected(block), right_count)?;
            }
            if right_count.to_vec()? == [dst.len() as u64] {
                return Ok(Ok(()));
            }
            // The CPU goes on to find the wrong element.
        }
        Ok(inputs.check(self.result()?, expected))
    }

    /// Returns the destination's values.
    pub fn result(&mut self) -> Result<&[f64]> {
        match self {
            Self::Host { dst, .. } => Ok(dst),
            Self::Shared { dst, .. } => Ok(dst),
            Self::Device { dst, mirror, .. } => {
                let values = &mut mirror[..dst.len()];
                dst.copy_to_slice(values)?;
                Ok(values)
            }
        }
    }

    /// Returns the arrays, for a contender that takes host memory.
    pub fn on_host(&mut self) -> SrcDst<&mut [f64]> {
        let Self::Host { src, dst } = self else { unreachable!("a host peer got device arrays") };
        SrcDst { src, dst }
    }

    /// Returns the arrays, for a contender that takes device memory.
    pub fn on_device(&mut self) -> SrcDst<&mut DeviceArray<f64>> {
        let Self::Device { src, dst, .. } = self else {
            unreachable!("a device peer got host arrays")
        };
        SrcDst { src, dst }
    }
}
