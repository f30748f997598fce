//! A case's source and destination, which all contenders share.

use allcomm::{Communicator, DeviceArray, HostArray, Result, SharedArray, Stream};

use super::cuda::Pinned;
use super::kernels;
use super::values::{Inputs, Ramp};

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
        /// Where inputs are made and results checked.
        mirror: Pinned,
        /// Where kernels count the right results, if they do that work instead.
        count: Option<DeviceArray<u64>>,
    },
}

/// A vector of zeros, or an error if there is no room.
pub fn zeros(len: usize) -> Result<Vec<f64>> {
    HostArray::zeros(len).map(HostArray::into_vec)
}

impl Arrays {
    /// Arrays of these lengths on `stream`'s GPU, or without one on the host.
    pub fn new([src, dst]: [usize; 2], stream: Option<&Stream>) -> Result<Self> {
        let Some(stream) = stream else {
            return Ok(Self::Host { src: zeros(src)?, dst: zeros(dst)? });
        };
        let arrays = Self::Device {
            src: DeviceArray::zeros(stream, src)?,
            dst: DeviceArray::zeros(stream, dst)?,
            mirror: Pinned::zeros(stream.device(), src.max(dst))?,
            count: None,
        };
        stream.synchronize().map(|()| arrays)
    }

    /// Has kernels make the inputs and check the results, as in a program that keeps its data on the GPU. A pass of the
    /// CPU over long arrays empties its caches, and the next call's time is then mostly that of fetching code.
    pub fn stay_on_gpu(&mut self) -> Result<()> {
        if let Self::Device { src, count, .. } = self {
            *count = Some(kernels::load().and_then(|_| DeviceArray::zeros(src.stream(), 1))?);
        }
        Ok(())
    }

    /// Collective.
    pub fn shared([src, dst]: [usize; 2], world: &Communicator) -> Result<Self> {
        Ok(Self::Shared { src: world.shared_array(src)?, dst: world.shared_array(dst)? })
    }

    /// Rewrites the source. On a GPU, the copy is complete on return.
    pub fn fill(&mut self, inputs: &Inputs) -> Result<()> {
        match self {
            Self::Host { src, .. } => inputs.fill(src),
            Self::Shared { src, .. } => inputs.fill(src),
            Self::Device { src, count: Some(_), .. } => {
                kernels::fill(src, inputs.of(inputs.rank(), 0))?;
                src.stream().synchronize()?;
            }
            Self::Device { src, mirror, .. } => {
                let values = &mut mirror[..src.len()];
                inputs.fill(values);
                src.copy_from_slice(values)?;
            }
        }
        Ok(())
    }

    /// The verdict on every element of the destination.
    pub fn check(
        &mut self,
        inputs: &Inputs,
        expected: fn(&Inputs, usize) -> Ramp,
    ) -> Result<Result<()>> {
        if let Self::Device { dst, count: Some(count), .. } = self {
            count.copy_from_slice(&[0])?;
            for block in 0..dst.len() / inputs.block {
                let values = dst.view(block * inputs.block..(block + 1) * inputs.block)?;
                kernels::count_right(values, expected(inputs, block), count)?;
            }
            if count.to_vec()? == [dst.len() as u64] {
                return Ok(Ok(()));
            }
        }
        self.result().map(|values| inputs.check(values, expected))
    }

    /// The destination's values.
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

    /// The source and destination, for a peer that takes host memory.
    pub fn on_host(&mut self) -> [&mut [f64]; 2] {
        let Self::Host { src, dst } = self else { unreachable!("a host peer got device arrays") };
        [src, dst]
    }

    /// The source and destination, for a peer that takes device memory.
    pub fn on_device(&mut self) -> [&mut DeviceArray<f64>; 2] {
        let Self::Device { src, dst, .. } = self else {
            unreachable!("a device peer got host arrays")
        };
        [src, dst]
    }
}
