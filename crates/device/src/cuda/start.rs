//! Loading and starting the driver, once a process.

use std::sync::OnceLock;

use allcomm_cuda_sys as sys;
use allcomm_types::process::Origin;
use allcomm_types::{Error, ErrorKind, Result};

use super::status::call;

fn unavailable(why: &str) -> Error {
    Error::new(ErrorKind::Unavailable, why)
}

pub(super) fn load() -> Result<&'static sys::Cuda> {
    sys::load().map_err(|why| unavailable(&format!("no CUDA driver: {why}")))
}

/// Loads the driver, and counts its GPUs.
pub(crate) fn count() -> Result<usize> {
    static STARTED_IN: OnceLock<Origin> = OnceLock::new();
    static COUNT: OnceLock<Result<usize>> = OnceLock::new();
    if let Some(Err(no_gpu)) = COUNT.get() {
        return Err(no_gpu.clone());
    }
    STARTED_IN.get_or_init(Origin::here).check()?;
    COUNT.get_or_init(start).clone()
}

fn start() -> Result<usize> {
    let api = load()?;
    let mut count = 0;
    // SAFETY: any thread may start the driver, and `count` can be written.
    unsafe { call!(api, cuInit(0)).and_then(|()| call!(api, cuDeviceGetCount(&mut count))) }
        .map_err(|error| unavailable(&format!("libcuda.so.1 found no usable GPU: {error}")))?;
    if count == 0 { Err(unavailable("libcuda.so.1 found no GPU")) } else { Ok(count as usize) }
}
