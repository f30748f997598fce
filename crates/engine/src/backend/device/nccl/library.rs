//! Loading NCCL's library, and turning its codes into errors.

use std::ffi::{CStr, c_char};
use std::ptr;

use allcomm_nccl_sys as sys;
use allcomm_types::{Error, ErrorKind, Result};

use crate::model::settings::Settings;

/// Makes an NCCL call, and turns its code into a `Result`. It needs an `unsafe` block.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        $crate::backend::device::nccl::library::check($library, $library.$function($($argument),*), stringify!($function))
    };
}
pub(super) use call;

/// Fails unless the `code` that a `function` has returned is a success.
#[inline]
pub(super) fn check(library: &sys::Nccl, code: sys::ncclResult_t, function: &str) -> Result<()> {
    if code == sys::ncclSuccess {
        return Ok(());
    }
    // SAFETY: NCCL's texts are static, and end in a NUL.
    let read = |text: *const c_char| unsafe { CStr::from_ptr(text) }.to_string_lossy();
    // SAFETY: it takes any code.
    let summary = read(unsafe { library.ncclGetErrorString(code) });
    // SAFETY: it doesn't use its communicator, which may be null.
    let detail = read(unsafe { library.ncclGetLastError(ptr::null_mut()) });
    Err(Error::new(ErrorKind::Device, format!("{function} failed: {summary} {detail}").trim()))
}

pub(super) fn load(settings: &Settings) -> Result<&'static sys::Nccl> {
    match settings.nccl {
        Some(stand_in) => Ok(stand_in.0),
        None => sys::load().map_err(|why| Error::new(ErrorKind::Unavailable, why)),
    }
}

/// Whether there is a library of NCCL's, be it one that works or not.
pub(crate) fn is_installed(settings: &Settings) -> bool {
    settings.nccl.is_some() || sys::is_installed()
}

/// The library's version as NCCL writes it: 22803 for 2.28.3.
pub(super) fn version_code(library: &sys::Nccl) -> Result<i32> {
    let mut code = 0;
    // SAFETY: `code` can be written.
    unsafe { call!(library, ncclGetVersion(&mut code)) }?;
    Ok(code)
}

/// The version of the NCCL that can be loaded, such as `2.28.3`.
pub(crate) fn version(settings: &Settings) -> Result<String> {
    let code = version_code(load(settings)?)?;
    Ok(format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
}
