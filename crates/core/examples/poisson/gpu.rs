//! The back end for fields on a GPU: the kernels of `kernels.cu`, launched through cudarc.

use std::ffi::{CString, c_void};
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::null;

use allcomm::{Device, DeviceArray, DeviceView, DeviceViewMut, Stream};
use cudarc::driver::result::{launch_kernel, module};
use cudarc::driver::{CudaContext, sys};

use crate::backend::Backend;
use crate::block::Block;
use crate::result::Result;

/// As in `kernels.cu`.
const THREADS: usize = 256;
/// Enough to fill a large GPU.
const BLOCKS: usize = 1024;
/// The fewest points for which a thread is worth starting, since each block adds to a sum's cost.
const POINTS: usize = 2;

pub type Array = DeviceArray<f64>;

/// A factor that the host knows, or else the quotient of two numbers on the GPU.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Ratio<'a> {
    top: *const f64,
    bottom: *const f64,
    value: f64,
    borrows: PhantomData<&'a f64>,
}

impl<'a> Ratio<'a> {
    pub fn known(value: f64) -> Self {
        Self { top: null(), bottom: null(), value, borrows: PhantomData }
    }

    pub fn of(top: DeviceView<'a, f64>, bottom: DeviceView<'a, f64>) -> Self {
        assert!(top.len() == 1 && bottom.len() == 1);
        Self { top: top.as_ptr(), bottom: bottom.as_ptr(), ..Self::known(0.0) }
    }
}

/// Its `enqueue_` methods are those of [`Backend`], but leave their sums on the GPU and don't wait.
pub struct Gpu {
    block: Block,
    pub stream: Stream,
    apply: sys::CUfunction,
    update_residual: sys::CUfunction,
    advance: sys::CUfunction,
    /// The `parts` of a `Sum` in `kernels.cu`.
    parts: Array,
}

/// A kernel's argument, as the driver wants it.
fn argument<T>(value: &T) -> *mut c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}

impl Gpu {
    /// Take `device` from `Communicator::device`: arrays must be on that GPU.
    pub fn new(block: Block, device: &Device) -> Result<Self> {
        CudaContext::new(device.ordinal())?.bind_to_thread()?;
        let ptx = CString::new(include_str!("kernels.ptx"))?;
        // Loading waits for running kernels, so all are loaded now, before any can be waiting for another rank.
        // SAFETY: the text ends in a NUL, and the module is never unloaded.
        let [apply, update_residual, advance] = unsafe {
            let kernels = module::load_data(ptx.as_ptr().cast())?;
            [c"apply", c"update_residual", c"advance"]
                .map(|name| module::get_function(kernels, name.into()))
        };
        let stream = device.new_stream()?;
        let blocks = block.span().len().div_ceil(POINTS * THREADS).min(BLOCKS);
        let parts = DeviceArray::zeros(&stream, blocks + 1)?;
        Ok(Self {
            block,
            stream,
            apply: apply?,
            update_residual: update_residual?,
            advance: advance?,
            parts,
        })
    }

    /// Runs a `kernel` on the span, with these further `arguments`.
    ///
    /// # Safety
    /// They are the kernel's, and `arrays` lists the fields among them. The kernel reaches at most one plane past the span.
    unsafe fn launch<const N: usize>(
        &self,
        kernel: sys::CUfunction,
        arrays: &[&Array],
        arguments: [*mut c_void; N],
    ) -> Result {
        let is_field = |array: &&Array| {
            array.len() == self.block.field_len() && *array.stream() == self.stream
        };
        assert!(arrays.iter().all(is_field), "not fields of this block");
        let Range { start, end } = self.block.span();
        let mut all = [&[argument(&start), argument(&end)][..], &arguments].concat();
        let grid = (self.parts.len() as u32 - 1, 1, 1);
        let block = (THREADS as u32, 1, 1);
        // SAFETY: the caller's promise, and a field has a plane on each side of the span.
        Ok(unsafe { launch_kernel(kernel, grid, block, 0, self.stream.as_raw().cast(), &mut all) }?)
    }

    /// A `Sum` of `kernels.cu`.
    fn sum(&mut self, mut total: DeviceViewMut<f64>) -> [*mut f64; 2] {
        assert_eq!(total.len(), 1);
        [self.parts.as_mut_ptr(), total.as_mut_ptr()]
    }

    pub fn enqueue_apply(&mut self, p: &Array, ap: &mut Array, p_ap: DeviceViewMut<f64>) -> Result {
        let [_, rows, row] = self.block.shape.map(|len| len as u32);
        let sum = self.sum(p_ap);
        let from = p.as_ptr();
        let to = ap.as_mut_ptr();
        let arguments =
            [argument(&rows), argument(&row), argument(&from), argument(&to), argument(&sum)];
        // SAFETY: they are those of `apply`.
        unsafe { self.launch(self.apply, &[p, ap], arguments) }
    }

    pub fn enqueue_update_residual(
        &mut self,
        alpha: Ratio,
        ap: &Array,
        r: &mut Array,
        rr: DeviceViewMut<f64>,
    ) -> Result {
        let from = ap.as_ptr();
        let to = r.as_mut_ptr();
        let sum = self.sum(rr);
        let arguments = [argument(&alpha), argument(&from), argument(&to), argument(&sum)];
        // SAFETY: they are those of `update_residual`.
        unsafe { self.launch(self.update_residual, &[ap, r], arguments) }
    }

    pub fn enqueue_advance(
        &self,
        [alpha, beta]: [Ratio; 2],
        r: &Array,
        x: &mut Array,
        p: &mut Array,
    ) -> Result {
        let from = r.as_ptr();
        let [x_to, p_to] = [x.as_mut_ptr(), p.as_mut_ptr()];
        let arguments =
            [argument(&alpha), argument(&beta), argument(&from), argument(&x_to), argument(&p_to)];
        // SAFETY: they are those of `advance`.
        unsafe { self.launch(self.advance, &[r, x, p], arguments) }
    }
}

/// A [`Gpu`] whose sums come to the host.
pub struct WaitingGpu {
    gpu: Gpu,
    total: Array,
}

impl WaitingGpu {
    pub fn new(gpu: Gpu) -> Result<Self> {
        Ok(Self { total: DeviceArray::zeros(&gpu.stream, 1)?, gpu })
    }
}

impl Backend for WaitingGpu {
    type Array = Array;

    fn zeros(&self, len: usize) -> Result<Array> {
        Ok(DeviceArray::zeros(&self.gpu.stream, len)?)
    }

    fn upload(&self, values: &[f64]) -> Result<Array> {
        Ok(DeviceArray::from_slice(&self.gpu.stream, values)?)
    }

    fn download(&self, array: &Array) -> Result<Vec<f64>> {
        Ok(array.to_vec()?)
    }

    fn apply(&mut self, p: &Array, ap: &mut Array) -> Result<f64> {
        self.gpu.enqueue_apply(p, ap, self.total.as_view_mut())?;
        Ok(self.total.to_vec()?[0])
    }

    fn update_residual(&mut self, alpha: f64, ap: &Array, r: &mut Array) -> Result<f64> {
        self.gpu.enqueue_update_residual(Ratio::known(alpha), ap, r, self.total.as_view_mut())?;
        Ok(self.total.to_vec()?[0])
    }

    fn advance(&self, alpha_beta: [f64; 2], r: &Array, x: &mut Array, p: &mut Array) -> Result {
        self.gpu.enqueue_advance(alpha_beta.map(Ratio::known), r, x, p)
    }
}
