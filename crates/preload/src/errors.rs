//! Our errors and panics as MPI's.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use allcomm_engine::raw::interpose;
use allcomm_types::{Error, ErrorKind, Result};
use mpi::ffi::{self, MPI_Comm};

// A C++ program's error handler may throw.
unsafe extern "C-unwind" {
    fn PMPI_Comm_call_errhandler(comm: MPI_Comm, code: c_int) -> c_int;
}

/// Runs `work`, and makes its error or panic an MPI error class.
#[inline(always)]
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| ffi::MPI_ERR_INTERN as c_int)?.map_err(explain)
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
    // SAFETY: the caller's promise.
    unsafe { PMPI_Comm_call_errhandler(comm, code) };
    code
}
