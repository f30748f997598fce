//! Launching the kernels of `kernels.cu`. The context is current.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{self, null_mut};

use allcomm::{DeviceArray, DeviceView, DeviceViewMut, Result, Stream};
use allcomm_cuda_sys::CUfunction;

use super::cuda::{check, cuda};
use super::values::Ramp;

const RAMP_THREADS: usize = 256;

/// Gives `step` and `ramp`. Each thread loads them once, since ranks that are threads may each have their own context.
pub fn load() -> Result<[CUfunction; 2]> {
    const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
    thread_local!(static KERNELS: Cell<[CUfunction; 2]> = const { Cell::new([null_mut(); 2]) });
    let mut module = null_mut();
    let mut kernels = KERNELS.get();
    if kernels[0].is_null() {
        // SAFETY: the texts end in a NUL, and the outputs can be written.
        unsafe {
            check(cuda().cuModuleLoadData(&mut module, PTX.as_ptr().cast()), "cuModuleLoadData")?;
            for (kernel, name) in kernels.iter_mut().zip([c"step", c"ramp"]) {
                check(
                    cuda().cuModuleGetFunction(kernel, module, name.as_ptr()),
                    "cuModuleGetFunction",
                )?;
            }
        }
        KERNELS.set(kernels);
    }
    Ok(kernels)
}

fn at<T>(argument: &T) -> *mut c_void {
    ptr::from_ref(argument).cast_mut().cast()
}

/// # Safety
/// The `arguments` are the kernel's, and what it uses is freed in the order of `stream`.
unsafe fn launch(
    kernel: CUfunction,
    [blocks, threads]: [usize; 2],
    stream: &Stream,
    arguments: &mut [*mut c_void],
) -> Result<()> {
    let blocks = blocks as u32;
    let threads = threads as u32;
    let stream = stream.as_raw().cast();
    let all = arguments.as_mut_ptr();
    // SAFETY: the caller's promise.
    check(
        unsafe {
            cuda().cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, all, null_mut())
        },
        "cuLaunchKernel",
    )
}

/// Enqueues a kernel that does nothing.
pub fn idle(stream: &Stream) -> Result<()> {
    // SAFETY: it is a step over no blocks.
    unsafe { launch(load()?[0], [1, 1], stream, &mut [at(&0u64); 7]) }
}

/// Enqueues a kernel that copies the `head` of each `block` of `dst` to `notes`, and adds a `change` to those of `src`.
pub fn step(
    [src, dst]: [&mut DeviceArray<f64>; 2],
    (block, head): (usize, usize),
    mut notes: DeviceViewMut<f64>,
    change: f64,
) -> Result<()> {
    let blocks = [src.len() / block, dst.len() / block];
    let addresses = [src.as_mut_ptr(), dst.as_mut_ptr(), notes.as_mut_ptr()];
    assert!(head <= block && notes.len() == blocks[1] * head);
    let mut all = [
        at(&addresses[0]),
        at(&blocks[0]),
        at(&addresses[1]),
        at(&blocks[1]),
        at(&block),
        at(&addresses[2]),
        at(&change),
    ];
    // SAFETY: the lengths have been checked, and all three arrays are on that one stream.
    unsafe { launch(load()?[0], [1, head], src.stream(), &mut all) }
}

/// Enqueues the writing of a `ramp`.
pub fn fill(values: &mut DeviceArray<f64>, ramp: Ramp) -> Result<()> {
    // SAFETY: the values are borrowed for writing.
    unsafe { along(values.as_view(), ramp, null_mut()) }
}

/// Enqueues adding to `count` the `values` that are on a `ramp`.
pub fn count_right(
    values: DeviceView<f64>,
    ramp: Ramp,
    count: &mut DeviceArray<u64>,
) -> Result<()> {
    assert!(count.len() == 1 && count.stream() == values.stream());
    // SAFETY: with a count, the values are only read.
    unsafe { along(values, ramp, count.as_mut_ptr()) }
}

unsafe fn along(
    values: DeviceView<f64>,
    Ramp { first, step }: Ramp,
    count: *mut u64,
) -> Result<()> {
    let address = values.as_ptr();
    let len = values.len();
    let shape = [len.div_ceil(RAMP_THREADS).max(1), RAMP_THREADS];
    let mut all = [at(&address), at(&len), at(&first), at(&step), at(&count)];
    // SAFETY: the arguments are those of `ramp`, and the callers vouch for the memory.
    unsafe { launch(load()?[1], shape, values.stream(), &mut all) }
}
