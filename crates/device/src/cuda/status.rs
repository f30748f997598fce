//! The driver's codes as `Result`s.

use allcomm_cuda_sys::{self as sys, CUresult};
use allcomm_types::{Error, ErrorKind, Result};

/// Makes a driver call, and turns its code into a `Result`. It needs an `unsafe` block.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        $crate::cuda::status::check($api, $api.$function($($argument),*), stringify!($function))
    };
}
pub(super) use call;

#[inline]
pub(super) fn check(api: &sys::Cuda, code: CUresult, function: &str) -> Result<()> {
    if code == sys::CUDA_SUCCESS { Ok(()) } else { Err(failure(api, code, function)) }
}

#[cold]
fn failure(api: &sys::Cuda, code: CUresult, function: &str) -> Error {
    let out_of_memory = code == sys::CUDA_ERROR_OUT_OF_MEMORY;
    let kind = if out_of_memory { ErrorKind::OutOfMemory } else { ErrorKind::Device };
    Error::new(kind, format!("{function} failed: {}", api.describe(code)))
}

/// The result of a query, for which "not ready" is no failure.
pub(super) fn ready(api: &sys::Cuda, code: CUresult, function: &str) -> Result<bool> {
    match code {
        sys::CUDA_ERROR_NOT_READY => Ok(false),
        _ => check(api, code, function).map(|()| true),
    }
}
