//! MPI's return codes as errors.

use std::ffi::c_int;

use allcomm_types::{Error, ErrorKind, Result};
use mpi::ffi;

/// Makes an MPI call, and turns its code into a `Result`. Needs an `unsafe` block.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::transport::mpi::status::check(::mpi::ffi::$function($($argument),*), stringify!($function))
    };
}
pub(super) use call;

#[inline]
pub(super) fn check(code: c_int, function: &str) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(failure(code, function)) }
}

#[cold]
fn failure(code: c_int, function: &str) -> Error {
    let mut text = vec![0u8; ffi::MPI_MAX_ERROR_STRING as usize + 1];
    let mut len = 0;
    // SAFETY: the buffer is as long as MPI asks.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    let text = String::from_utf8_lossy(&text[..len as usize]);
    Error::new(ErrorKind::Mpi, format!("{function} failed: {}", text.trim()))
}
