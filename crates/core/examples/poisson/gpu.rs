//! The back end for fields on a GPU: the kernels of `kernels.cu`, launched through cudarc.

use std::ffi::{CStr, CString, c_void};
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::null;

use allcomm::{Device, DeviceArray, DeviceView, DeviceViewMut, Stream};
use cudarc::driver::result::{launch_kernel, module};
use cudarc::driver::{CudaContext, sys};

use crate::backend::Backend;
use crate::block::Block;
use crate::result::Result;

/// The threads in a thread block. It must equal `THREADS` in `kernels.cu`.
const THREADS: usize = 256;
/// This many thread blocks are enough to fill a large GPU.
const MAX_THREAD_BLOCKS: usize = 1024;
/// A thread is only worth starting for this many points, since each thread block adds to the cost
/// of a sum.
const MIN_POINTS_PER_THREAD: usize = 2;

pub type Array = DeviceArray<f64>;

/// A factor that a kernel takes: either a number that the host knows, or the quotient of two
/// numbers on the GPU. Its layout is that of `Ratio` in `kernels.cu`.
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
        Self { top: top.as_ptr(), bottom: bottom.as_ptr(), value: 0.0, borrows: PhantomData }
    }
}

/// Where a kernel puts its dot product. Its layout is that of `Sum` in `kernels.cu`.
#[repr(C)]
struct Sum {
    parts: *mut f64,
    total: *mut f64,
}

/// The kernels for one block, and the stream that they run on.
///
/// The `enqueue_` methods do what those of [`Backend`] do, but they leave their sums on the GPU,
/// and don't wait.
pub struct Gpu {
    block: Block,
    pub stream: Stream,
    apply: sys::CUfunction,
    update_residual: sys::CUfunction,
    advance: sys::CUfunction,
    thread_blocks: u32,
    /// A partial sum for each thread block, and then a count of the thread blocks that are done.
    parts: Array,
}

/// The driver takes each of a kernel's arguments by its address.
fn argument<T>(value: &T) -> *mut c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}

impl Gpu {
    /// Loads the kernels. Take `device` from `Communicator::device`, since the communicator's
    /// arrays must be on that GPU.
    pub fn new(block: Block, device: &Device) -> Result<Self> {
        CudaContext::new(device.ordinal())?.bind_to_thread()?;
        let ptx = CString::new(include_str!("kernels.ptx"))?;
        // SAFETY: the driver needs text that ends in a NUL, which a `CString` has.
        let kernels = unsafe { module::load_data(ptx.as_ptr().cast()) }?;
        // SAFETY: the module must outlive its functions, and it is never unloaded.
        let load = |name: &CStr| unsafe { module::get_function(kernels, name.into()) };
        // Loading a kernel waits for the running ones. So all are loaded now, before any kernel
        // can be waiting for another rank.
        let apply = load(c"apply")?;
        let update_residual = load(c"update_residual")?;
        let advance = load(c"advance")?;

        let stream = device.new_stream()?;
        let wanted_blocks = block.span().len().div_ceil(MIN_POINTS_PER_THREAD * THREADS);
        let thread_blocks = wanted_blocks.min(MAX_THREAD_BLOCKS) as u32;
        let parts = DeviceArray::zeros(&stream, thread_blocks as usize + 1)?;
        Ok(Self { block, stream, apply, update_residual, advance, thread_blocks, parts })
    }

    /// Enqueues a `kernel` on the block's span.
    ///
    /// # Safety
    /// `arguments` must point to the kernel's arguments after `begin` and `end`, in order, and
    /// `fields` must list every field among them. The kernel may reach at most one plane past the
    /// span.
    unsafe fn launch(
        &self,
        kernel: sys::CUfunction,
        fields: &[&Array],
        arguments: &[*mut c_void],
    ) -> Result {
        for field in fields {
            let is_ours = field.len() == self.block.field_len() && *field.stream() == self.stream;
            assert!(is_ours, "not fields of this block");
        }
        let Range { start, end } = self.block.span();
        let mut all_arguments = [&[argument(&start), argument(&end)], arguments].concat();
        let blocks = (self.thread_blocks, 1, 1);
        let threads = (THREADS as u32, 1, 1);
        let shared_bytes = 0;
        let stream = self.stream.as_raw().cast();
        // SAFETY: the caller promises that the arguments fit the kernel, and that it stays within a
        // plane of the span. The fields have just been seen to have that plane on each side.
        unsafe {
            launch_kernel(kernel, blocks, threads, shared_bytes, stream, &mut all_arguments)
        }?;
        Ok(())
    }

    fn sum_into(&mut self, mut total: DeviceViewMut<f64>) -> Sum {
        assert_eq!(total.len(), 1);
        Sum { parts: self.parts.as_mut_ptr(), total: total.as_mut_ptr() }
    }

    pub fn enqueue_apply(&mut self, p: &Array, ap: &mut Array, p_ap: DeviceViewMut<f64>) -> Result {
        let [_planes, rows, row_len] = self.block.shape.map(|len| len as u32);
        let p_address = p.as_ptr();
        let ap_address = ap.as_mut_ptr();
        let sum = self.sum_into(p_ap);
        let arguments = [
            argument(&rows),
            argument(&row_len),
            argument(&p_address),
            argument(&ap_address),
            argument(&sum),
        ];
        // SAFETY: these are the arguments and fields of `apply`, whose stencil reaches one plane.
        unsafe { self.launch(self.apply, &[p, ap], &arguments) }
    }

    pub fn enqueue_update_residual(
        &mut self,
        alpha: Ratio,
        ap: &Array,
        r: &mut Array,
        rr: DeviceViewMut<f64>,
    ) -> Result {
        let ap_address = ap.as_ptr();
        let r_address = r.as_mut_ptr();
        let sum = self.sum_into(rr);
        let arguments =
            [argument(&alpha), argument(&ap_address), argument(&r_address), argument(&sum)];
        // SAFETY: these are the arguments and fields of `update_residual`, which stays in the span.
        unsafe { self.launch(self.update_residual, &[ap, r], &arguments) }
    }

    pub fn enqueue_advance(
        &self,
        alpha: Ratio,
        beta: Ratio,
        r: &Array,
        x: &mut Array,
        p: &mut Array,
    ) -> Result {
        let r_address = r.as_ptr();
        let x_address = x.as_mut_ptr();
        let p_address = p.as_mut_ptr();
        let arguments = [
            argument(&alpha),
            argument(&beta),
            argument(&r_address),
            argument(&x_address),
            argument(&p_address),
        ];
        // SAFETY: these are the arguments and fields of `advance`, which stays in the span.
        unsafe { self.launch(self.advance, &[r, x, p], &arguments) }
    }
}

/// A [`Gpu`] as a [`Backend`]: it waits for each sum, and brings the sum to the host.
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

    fn advance(&self, alpha: f64, beta: f64, r: &Array, x: &mut Array, p: &mut Array) -> Result {
        self.gpu.enqueue_advance(Ratio::known(alpha), Ratio::known(beta), r, x, p)
    }
}
