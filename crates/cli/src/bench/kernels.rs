//! Launches the kernels of `kernels.cu`. The GPU's context must be current.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr::{self, null_mut};

use allcomm::{DeviceArray, DeviceView, DeviceViewMut, Result, Stream};
use allcomm_cuda_sys::CUfunction;

use super::cuda::{check, cuda};
use super::values::Ramp;

/// The number of threads in a thread block of `ramp`.
const RAMP_THREADS: usize = 256;

/// The number of parameters of `step`, each of which has 8 bytes.
const STEP_PARAMETERS: usize = 7;

#[derive(Clone, Copy)]
pub struct Kernels {
    step: CUfunction,
    ramp: CUfunction,
}

impl Kernels {
    /// Loads the kernels once on each thread, since ranks that are threads may each have their own
    /// context.
    pub fn load() -> Result<Self> {
        const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
        thread_local!(static LOADED: Cell<Option<Kernels>> = const { Cell::new(None) });
        if let Some(kernels) = LOADED.get() {
            return Ok(kernels);
        }
        let mut module = null_mut();
        // SAFETY: the text ends in a NUL, and `module` can be written.
        let code = unsafe { cuda().cuModuleLoadData(&mut module, PTX.as_ptr().cast()) };
        check(code, "cuModuleLoadData")?;
        let function = |name: &CStr| -> Result<CUfunction> {
            let mut function = null_mut();
            // SAFETY: the module is never unloaded, and `function` can be written.
            let code = unsafe { cuda().cuModuleGetFunction(&mut function, module, name.as_ptr()) };
            check(code, "cuModuleGetFunction")?;
            Ok(function)
        };
        let kernels = Self { step: function(c"step")?, ramp: function(c"ramp")? };
        LOADED.set(Some(kernels));
        Ok(kernels)
    }
}

/// The size of a launch, which has one dimension.
struct LaunchSize {
    thread_blocks: usize,
    threads: usize,
}

/// Returns a kernel's argument as the driver takes it: by its address.
fn argument<T>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}

/// # Safety
/// The `arguments` must point to values of the kernel's parameter types. The memory that it
/// accesses must be allocated, and be freed only in the order of `stream`.
unsafe fn launch(
    kernel: CUfunction,
    size: LaunchSize,
    stream: &Stream,
    arguments: &mut [*mut c_void],
) -> Result<()> {
    let blocks = size.thread_blocks as u32;
    let threads = size.threads as u32;
    let stream = stream.as_raw().cast();
    let arguments = arguments.as_mut_ptr();
    // SAFETY: the stream is live, and the caller vouches for the arguments' types and memory.
    let code = unsafe {
        cuda().cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, null_mut())
    };
    check(code, "cuLaunchKernel")
}

/// Enqueues a kernel that does nothing.
pub fn idle(stream: &Stream) -> Result<()> {
    let kernel = Kernels::load()?.step;
    let size = LaunchSize { thread_blocks: 1, threads: 1 };
    let zero = 0u64;
    // SAFETY: zero is a value of each parameter's type, and a step over no blocks accesses nothing.
    unsafe { launch(kernel, size, stream, &mut [argument(&zero); STEP_PARAMETERS]) }
}

/// The arguments of the kernel that runs between two enqueued calls. The *head* of a block of `src`
/// or `dst` is its first `head_len` elements.
pub struct Step<'a> {
    pub src: &'a mut DeviceArray<f64>,
    pub dst: &'a mut DeviceArray<f64>,
    pub block_len: usize,
    pub head_len: usize,
    /// The heads of `dst` are copied here.
    pub notes: DeviceViewMut<'a, f64>,
    /// This is added to the heads of `src`.
    pub change: f64,
}

impl Step<'_> {
    /// Enqueues the kernel on the stream of the arrays, which must all have the same one.
    pub fn enqueue(mut self) -> Result<()> {
        let src_blocks = self.src.len() / self.block_len;
        let dst_blocks = self.dst.len() / self.block_len;
        assert!(self.head_len <= self.block_len && self.notes.len() == dst_blocks * self.head_len);
        let src = self.src.as_mut_ptr();
        let dst = self.dst.as_mut_ptr();
        let notes = self.notes.as_mut_ptr();
        let mut arguments: [_; STEP_PARAMETERS] = [
            argument(&src),
            argument(&src_blocks),
            argument(&dst),
            argument(&dst_blocks),
            argument(&self.block_len),
            argument(&notes),
            argument(&self.change),
        ];
        let kernel = Kernels::load()?.step;
        let size = LaunchSize { thread_blocks: 1, threads: self.head_len };
        // SAFETY: these are the parameters of `step`. The lengths have been checked, and all three
        // arrays are freed in the order of that one stream.
        unsafe { launch(kernel, size, self.src.stream(), &mut arguments) }
    }
}

/// Enqueues a kernel that writes a `ramp` to `values`.
pub fn fill(values: &mut DeviceArray<f64>, ramp: Ramp) -> Result<()> {
    // SAFETY: the count is null, and the values are borrowed for writing.
    unsafe { launch_ramp(values.as_view(), ramp, null_mut()) }
}

/// Enqueues a kernel that adds to `count` the number of `values` that are on a `ramp`.
pub fn count_right(
    values: DeviceView<f64>,
    ramp: Ramp,
    count: &mut DeviceArray<u64>,
) -> Result<()> {
    assert!(count.len() == 1 && count.stream() == values.stream());
    // SAFETY: the count is one element on the values' stream, and is borrowed for writing.
    unsafe { launch_ramp(values, ramp, count.as_mut_ptr()) }
}

/// # Safety
/// If `count` is null, the kernel writes the `values`, so the caller must hold them exclusively.
/// Otherwise `count` must be writable device memory that is freed in the order of their stream.
unsafe fn launch_ramp(values: DeviceView<f64>, ramp: Ramp, count: *mut u64) -> Result<()> {
    let address = values.as_ptr();
    let len = values.len();
    let mut arguments = [
        argument(&address),
        argument(&len),
        argument(&ramp.first),
        argument(&ramp.step),
        argument(&count),
    ];
    let kernel = Kernels::load()?.ramp;
    let size =
        LaunchSize { thread_blocks: len.div_ceil(RAMP_THREADS).max(1), threads: RAMP_THREADS };
    // SAFETY: these are the parameters of `ramp`. The view has `len` values, and the caller vouches
    // for whichever of them and the count is written.
    unsafe { launch(kernel, size, values.stream(), &mut arguments) }
}
