//! The back end for fields on a GPU: plain cudarc, with the kernels of `kernels.cu`.

use std::ops::Range;
use std::sync::Arc;

use allcomm::{Buffer, BufferMut};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;

use crate::Result;
use crate::backend::Backend;
use crate::slab::Slab;

/// As in `kernels.cu`.
const THREADS: u32 = 256;
/// Enough to fill a large GPU, and few enough for the host to add up one sum from each.
const BLOCKS: u32 = 1024;
const LAUNCH: LaunchConfig =
    LaunchConfig { grid_dim: (BLOCKS, 1, 1), block_dim: (THREADS, 1, 1), shared_mem_bytes: 0 };

type Array = CudaSlice<f64>;

pub struct Gpu {
    slab: Slab,
    stream: Arc<CudaStream>,
    stencil: CudaFunction,
    axpby: CudaFunction,
    dot: CudaFunction,
    block_sums: Array,
}

impl Gpu {
    /// Take `ordinal` from `Communicator::device`: arrays must be on that GPU, and it returns an
    /// error for a missing driver, where cudarc would panic.
    pub fn new(slab: Slab, ordinal: usize) -> Result<Self> {
        let context = CudaContext::new(ordinal)?;
        let module = context.load_module(Ptx::from_src(include_str!("kernels.ptx")))?;
        let stream = context.default_stream();
        Ok(Self {
            slab,
            stencil: module.load_function("stencil")?,
            axpby: module.load_function("axpby")?,
            dot: module.load_function("dot")?,
            block_sums: stream.alloc_zeros(BLOCKS as usize)?,
            stream,
        })
    }

    /// The elements for a kernel to work on. It checks no bounds, so both arrays must be fields.
    fn owned(&self, x: &Array, y: &Array) -> Range<usize> {
        assert_eq!([x.len(), y.len()], [self.slab.field_len(); 2], "not fields of this slab");
        self.slab.owned()
    }
}

impl Backend for Gpu {
    type Array = Array;

    fn zeros(&self, len: usize) -> Result<Array> {
        Ok(self.stream.alloc_zeros(len)?)
    }

    fn upload(&self, values: &[f64]) -> Result<Array> {
        Ok(self.stream.clone_htod(values)?)
    }

    fn download(&self, array: &Array) -> Result<Vec<f64>> {
        let values = self.stream.clone_dtoh(array)?;
        self.stream.synchronize()?;
        Ok(values)
    }

    fn owned_planes(&self, field: &Array) -> impl Buffer<f64> {
        field.slice(self.slab.owned())
    }

    fn two_planes(
        field: &mut Array,
        len: usize,
        read: usize,
        write: usize,
    ) -> (impl Buffer<f64>, impl BufferMut<f64>) {
        let mut planes = field.as_view_mut().chunks_exact_mut(len);
        let mut skip = |count| planes.nth(count).expect("they are planes of the field");
        let (low, high) = (skip(read.min(write)), skip(read.abs_diff(write) - 1));
        if read < write { (low, high) } else { (high, low) }
    }

    fn stencil(&self, x: &Array, y: &mut Array) -> Result {
        let (Range { start, end }, row) = (self.owned(x, y), self.slab.row_len() as u32);
        let mut kernel = self.stream.launch_builder(&self.stencil);
        kernel.arg(&start).arg(&end).arg(&row).arg(x).arg(y);
        // SAFETY: the arguments match the kernel's, which reaches one plane past the owned ones,
        // as far as a field does.
        unsafe { kernel.launch(LAUNCH) }?;
        Ok(())
    }

    fn axpby(&self, a: f64, x: &Array, b: f64, y: &mut Array) -> Result {
        let Range { start, end } = self.owned(x, y);
        let mut kernel = self.stream.launch_builder(&self.axpby);
        kernel.arg(&start).arg(&end).arg(&a).arg(x).arg(&b).arg(y);
        // SAFETY: the arguments match the kernel's, which stays within the owned planes.
        unsafe { kernel.launch(LAUNCH) }?;
        Ok(())
    }

    fn dot(&mut self, x: &Array, y: &Array) -> Result<f64> {
        let Range { start, end } = self.owned(x, y);
        let mut kernel = self.stream.launch_builder(&self.dot);
        kernel.arg(&start).arg(&end).arg(x).arg(y).arg(&mut self.block_sums);
        // SAFETY: the arguments match the kernel's, which reads the owned planes and writes one
        // sum for each of the `BLOCKS` blocks.
        unsafe { kernel.launch(LAUNCH) }?;
        Ok(self.download(&self.block_sums)?.iter().sum())
    }
}
