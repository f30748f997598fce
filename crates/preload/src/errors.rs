//! Turns our errors and panics into MPI's error codes.

use std::ffi::{CStr, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use allcomm_engine::interpose;
use allcomm_types::{Error, ErrorKind, Result};
use mpi::ffi::{self, MPI_Comm};

/// `MPI_SUCCESS`, which the standard fixes.
pub const SUCCESS: c_int = 0;

// A C++ program's error handler may throw.
unsafe extern "C-unwind" {
    fn PMPI_Comm_call_errhandler(comm: MPI_Comm, code: c_int) -> c_int;
}

/// Runs `work`, and makes its error or panic an MPI error class.
#[inline(always)]
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(outcome) => outcome.map_err(explain),
        Err(_panic) => Err(ffi::MPI_ERR_INTERN as c_int),
    }
}

/// Runs the `work` that ends a call on `comm`, and returns the call's code. The error handler gets any error.
///
/// # Safety
/// The communicator is live.
#[inline(always)]
pub unsafe fn conclude(comm: MPI_Comm, work: impl FnOnce() -> Result<()>) -> c_int {
    match guarded(work) {
        Ok(()) => SUCCESS,
        // SAFETY: the caller's communicator is live.
        Err(code) => unsafe { raise(comm, code) },
    }
}

/// Prints `error`, and returns its class.
#[cold]
pub fn explain(error: Error) -> c_int {
    interpose::report(&format!("{error:?}"));
    let class = match error.kind() {
        ErrorKind::Mismatch => ffi::MPI_ERR_NOT_SAME,
        ErrorKind::OutOfMemory => ffi::MPI_ERR_NO_MEM,
        _ => ffi::MPI_ERR_OTHER,
    };
    class as c_int
}

/// Gives `code` to the error handler of `comm`, and returns it.
///
/// # Safety
/// The communicator is live.
#[cold]
pub unsafe fn raise(comm: MPI_Comm, code: c_int) -> c_int {
    // SAFETY: the caller's communicator is live, which is all that MPI needs.
    unsafe { PMPI_Comm_call_errhandler(comm, code) };
    code
}

/// Gives the world's handler an error that belongs to no communicator that we know. MPI must be running.
#[cold]
pub fn raise_on_world(code: c_int) -> c_int {
    // SAFETY: the world is live while MPI runs, and the constant is never written.
    unsafe { raise(ffi::RSMPI_COMM_WORLD, code) }
}

/// Raises the error of a call whose `function` the loaded MPI doesn't have.
#[cold]
pub fn lacking(function: &CStr) -> c_int {
    let function = function.to_string_lossy();
    interpose::report(&format!(
        "the loaded MPI has no {function}; run the program with the release of MPI that it was built for"
    ));
    raise_on_world(ffi::MPI_ERR_UNSUPPORTED_OPERATION as c_int)
}

/// Ends the job with an `error` that no call of the program's can return. MPI must be running.
#[cold]
pub fn end_job(error: Error) {
    explain(error);
    // SAFETY: MPI is running, and the constant is never written.
    unsafe { ffi::PMPI_Abort(ffi::RSMPI_COMM_WORLD, 1) };
}
