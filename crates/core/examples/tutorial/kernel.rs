//! Loads and launches the kernel of `sweep.cu`, through cudarc's bindings of the CUDA driver.

use std::ffi::c_void;

use allcomm::{Device, DeviceArray, Error, ErrorKind, Result};
use cudarc::driver::result::{launch_kernel, module};
use cudarc::driver::{CudaContext, DriverError, sys};

use crate::plate::Block;

/// The GPU runs this many threads in each of its thread blocks.
const THREADS_PER_BLOCK: u32 = 256;

/// The kernel `sweep`, loaded on one GPU.
pub struct SweepKernel {
    function: sys::CUfunction,
}

impl SweepKernel {
    /// Makes `device` the calling thread's current GPU, and loads the kernel there.
    pub fn load(device: &Device) -> Result<Self> {
        let context = CudaContext::new(device.ordinal()).map_err(device_error)?;
        context.bind_to_thread().map_err(device_error)?;
        let ptx = concat!(include_str!("sweep.ptx"), "\0");
        // SAFETY: the driver needs text that ends in a NUL, and one was just added.
        let module = unsafe { module::load_data(ptx.as_ptr().cast()) }.map_err(device_error)?;
        // SAFETY: the module must outlive the function, and it is never unloaded.
        let function = unsafe { module::get_function(module, c"sweep".into()) };
        Ok(Self { function: function.map_err(device_error)? })
    }

    /// Enqueues a sweep on the arrays' stream. It raises `change[0]` to the largest change.
    pub fn launch(
        &self,
        block: &Block,
        old: &DeviceArray<f64>,
        new: &mut DeviceArray<f64>,
        change: &mut DeviceArray<f64>,
    ) -> Result<()> {
        let rows = block.rows.len();
        let columns = block.columns.len();
        let field_len = (rows + 2) * block.row_len();
        assert!(old.len() == field_len && new.len() == field_len && change.len() == 1);
        assert!(old.stream() == new.stream() && old.stream() == change.stream());

        let old_address = old.as_ptr();
        let new_address = new.as_mut_ptr();
        let change_address = change.as_mut_ptr();
        let mut arguments = [
            argument(&rows),
            argument(&columns),
            argument(&old_address),
            argument(&new_address),
            argument(&change_address),
        ];
        let blocks = (((rows * columns) as u32).div_ceil(THREADS_PER_BLOCK), 1, 1);
        let threads = (THREADS_PER_BLOCK, 1, 1);
        let shared_bytes = 0;
        let stream = old.stream().as_raw().cast();
        // SAFETY: the arguments are those of `sweep`, in order. By the assertions, the arrays are
        // long enough, and are on this stream, so that their memory outlives the kernel.
        let launched = unsafe {
            launch_kernel(self.function, blocks, threads, shared_bytes, stream, &mut arguments)
        };
        launched.map_err(device_error)
    }
}

/// The driver takes each of a kernel's arguments by its address.
fn argument<T>(value: &T) -> *mut c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}

fn device_error(error: DriverError) -> Error {
    Error::new(ErrorKind::Device, error.to_string())
}
