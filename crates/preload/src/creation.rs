//! The calls that make a communicator. All its ranks are in them, so setting it up there makes no rank wait for another that MPI would not.

use std::ffi::c_int;
use std::panic::catch_unwind;

use mpi::ffi::{self, MPI_Comm};

use crate::call::Handles;
use crate::errors::{guarded, raise};
use crate::layer;

/// Makes the `real` call, which puts a communicator or a null handle in `made`.
///
/// # Safety
/// `made` is that argument of the call.
pub unsafe fn create(made: Handles<MPI_Comm>, real: impl FnOnce() -> c_int) -> c_int {
    let code = real();
    let Ok(Some(layer)) = catch_unwind(layer::get) else { return code };
    if code != 0 || !layer.takes_over || layer.origin.is_inherited() {
        return code;
    }
    // SAFETY: the call has succeeded, so it has written a handle that is null or live. The constant is never written.
    unsafe {
        match made.at(0, ffi::RSMPI_Comm_f2c).filter(|&comm| comm != ffi::RSMPI_COMM_NULL) {
            Some(comm) => guarded(|| layer.communicators.set_up_early(comm))
                .map_or_else(|code| raise(comm, code), |()| code),
            None => code,
        }
    }
}
