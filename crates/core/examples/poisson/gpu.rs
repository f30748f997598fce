//! The back end for fields on a GPU: plain cudarc, with the kernels of `kernels.cu`.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;

use crate::backend::Backend;
use crate::block::Block;
use crate::result::Result;

/// As in `kernels.cu`.
const THREADS: u32 = 256;
/// Enough to fill a large GPU, and few enough for the host to add up one sum from each.
const BLOCKS: u32 = 1024;
const LAUNCH: LaunchConfig =
    LaunchConfig { grid_dim: (BLOCKS, 1, 1), block_dim: (THREADS, 1, 1), shared_mem_bytes: 0 };

type Array = CudaSlice<f64>;

pub struct Gpu {
    block: Block,
    stream: Arc<CudaStream>,
    apply: CudaFunction,
    update_residual: CudaFunction,
    advance: CudaFunction,
    block_sums: Array,
}

impl Gpu {
    /// Take `ordinal` from `Communicator::device`: arrays must be on that GPU, and it returns an
    /// error for a missing driver, where cudarc would panic.
    pub fn new(block: Block, ordinal: usize) -> Result<Self> {
        let context = CudaContext::new(ordinal)?;
        let module = context.load_module(Ptx::from_src(include_str!("kernels.ptx")))?;
        let stream = context.default_stream();
        Ok(Self {
            block,
            apply: module.load_function("apply")?,
            update_residual: module.load_function("update_residual")?,
            advance: module.load_function("advance")?,
            block_sums: stream.alloc_zeros(BLOCKS as usize)?,
            stream,
        })
    }

    /// The elements for a kernel to work on. It checks no bounds, so all its arrays must be fields.
    fn span(&self, arrays: &[&Array]) -> Range<usize> {
        assert!(
            arrays.iter().all(|array| array.len() == self.block.field_len()),
            "not fields of this block"
        );
        self.block.span()
    }

    /// The sum that the last kernel has left.
    fn total(&self) -> Result<f64> {
        Ok(self.download(&self.block_sums)?.iter().sum())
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

    fn apply(&mut self, p: &Array, ap: &mut Array) -> Result<f64> {
        let (Range { start, end }, [_, rows, row_len]) =
            (self.span(&[p, ap]), self.block.shape.map(|len| len as u32));
        let mut kernel = self.stream.launch_builder(&self.apply);
        kernel
            .arg(&start)
            .arg(&end)
            .arg(&rows)
            .arg(&row_len)
            .arg(p)
            .arg(ap)
            .arg(&mut self.block_sums);
        // SAFETY: the arguments match the kernel's, which reaches one plane past the span, as a field does, and writes
        // one sum for each of the `BLOCKS` blocks.
        unsafe { kernel.launch(LAUNCH) }?;
        self.total()
    }

    fn update_residual(&mut self, alpha: f64, ap: &Array, r: &mut Array) -> Result<f64> {
        let Range { start, end } = self.span(&[ap, r]);
        let mut kernel = self.stream.launch_builder(&self.update_residual);
        kernel.arg(&start).arg(&end).arg(&alpha).arg(ap).arg(r).arg(&mut self.block_sums);
        // SAFETY: the arguments match the kernel's, which stays within the span, and writes one sum for each block.
        unsafe { kernel.launch(LAUNCH) }?;
        self.total()
    }

    fn advance(&self, [alpha, beta]: [f64; 2], r: &Array, x: &mut Array, p: &mut Array) -> Result {
        let Range { start, end } = self.span(&[r, x, p]);
        let mut kernel = self.stream.launch_builder(&self.advance);
        kernel.arg(&start).arg(&end).arg(&alpha).arg(&beta).arg(r).arg(x).arg(p);
        // SAFETY: the arguments match the kernel's, which stays within the span.
        unsafe { kernel.launch(LAUNCH) }?;
        Ok(())
    }
}
