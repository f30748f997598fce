//! Communicator handles that come from other code, or go to it.

use allcomm_types::{Error, Result};

use super::{call, ffi, runtime};

pub(crate) fn from_raw(raw: usize) -> ffi::MPI_Comm {
    ffi::MPI_Comm(raw as _)
}

pub(crate) fn to_raw(comm: ffi::MPI_Comm) -> usize {
    comm.0 as usize
}

/// Gets a handle once MPI is known to be running, and checks that it is an intracommunicator.
///
/// # Safety
/// The handle is null or live.
pub(crate) unsafe fn vet(handle: impl FnOnce() -> ffi::MPI_Comm) -> Result<ffi::MPI_Comm> {
    let (mut started, mut is_inter) = (0, 0);
    // SAFETY: the first call is allowed at any time, and the second gets a live handle.
    unsafe {
        call!(MPI_Initialized(&mut started))?;
        if started == 0 {
            return Err(Error::invalid("MPI has not been started; start it, or use allcomm::init"));
        }
        runtime::attach()?;
        let comm = handle();
        if comm == ffi::RSMPI_COMM_NULL || to_raw(comm) == 0 {
            return Err(Error::invalid("the communicator is null"));
        }
        call!(MPI_Comm_test_inter(comm, &mut is_inter))?;
        if is_inter != 0 {
            return Err(Error::invalid("it is an intercommunicator; merge it first"));
        }
        Ok(comm)
    }
}
