//! The calls that make a communicator. All its ranks are in them, so setting it up there makes no rank wait for another that MPI would not.

use std::ffi::c_int;

use mpi::ffi::{self, MPI_Comm};

use crate::call::Handles;
use crate::errors::{SUCCESS, conclude};
use crate::layer;

/// Makes the `real` call, which puts a communicator or a null handle in `made`.
///
/// # Safety
/// `made` is that argument of the call.
pub unsafe fn create(made: Handles<MPI_Comm>, real: impl FnOnce() -> c_int) -> c_int {
    let code = real();
    let Some(layer) = layer::running() else { return code };
    if code != SUCCESS || !layer.takes_over || layer.origin.is_inherited() {
        return code;
    }
    // SAFETY: the call has succeeded, so it has written one handle to the caller's `made`.
    let Some(comm) = (unsafe { made.at(0, ffi::RSMPI_Comm_f2c) }) else { return code };
    // SAFETY: the constant is never written.
    if comm == unsafe { ffi::RSMPI_COMM_NULL } {
        return code;
    }
    // SAFETY: MPI has just made the communicator, and the program can't have freed it yet.
    unsafe { conclude(comm, || layer.communicators.set_up_early(comm)) }
}
