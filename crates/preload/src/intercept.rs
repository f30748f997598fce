//! The way of every call: to allcomm, to the real MPI, or to the communicator's error handler.

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use allcomm_engine::raw::interpose::{self, Disposition};
use allcomm_types::{Error, ErrorKind, Result};
use mpi::ffi::{self, MPI_Comm};

use crate::buffers::Buffers;
use crate::call::Call;
use crate::handles::Types;
use crate::layer::{self, Layer};
use crate::tally::Why;

// A C++ program's error handler may throw.
unsafe extern "C-unwind" {
    fn PMPI_Comm_call_errhandler(comm: MPI_Comm, code: c_int) -> c_int;
}

/// A source, which may be `MPI_IN_PLACE`, and a destination.
type Pointers = (*const c_void, *mut c_void);

/// Makes a call that `describe` puts into words, and that `real` hands to MPI with the given pointers.
///
/// # Safety
/// The arguments are those of an MPI call, and as valid as MPI needs them to be.
#[inline(always)]
pub unsafe fn intercept(
    comm: MPI_Comm,
    pointers: Pointers,
    describe: impl FnOnce(&Types) -> Result<Call, Why>,
    real: impl FnOnce(*const c_void, *mut c_void) -> c_int,
) -> c_int {
    let Ok(Some(layer)) = catch_unwind(layer::get) else { return real(pointers.0, pointers.1) };
    // The error handler is left out, since the default one would end the parent's job.
    if layer.takes_over
        && let Err(error) = layer.origin.check()
    {
        return explain(error);
    }
    let (start, mut buffers) = (layer.tally.as_ref().map(|tally| (tally, Instant::now())), None);
    // SAFETY: the caller's promise.
    let interposed = || unsafe { interpose(layer, comm, pointers, describe, &mut buffers) };
    let passed = match guarded(interposed) {
        Ok(passed) => passed,
        // SAFETY: only a live communicator gets this far.
        Err(code) => return unsafe { raise(comm, code) },
    };
    let (src, dst) = buffers.as_ref().map_or(pointers, Buffers::for_mpi);
    let mut code = if passed.is_some() { real(src, dst) } else { 0 };
    if let (0, Some(buffers)) = (code, &buffers)
        && let Err(failure) = guarded(|| buffers.write_back())
    {
        // SAFETY: there are buffers only for a call on a live communicator.
        code = unsafe { raise(comm, failure) };
    }
    if let Some((tally, start)) = start {
        tally.add(passed, start.elapsed());
    }
    code
}

/// Has allcomm make the call, or says why MPI must. Leaves in `buffers` the memory that either uses.
#[inline(always)]
unsafe fn interpose(
    layer: &Layer,
    comm: MPI_Comm,
    pointers: Pointers,
    describe: impl FnOnce(&Types) -> Result<Call, Why>,
    buffers: &mut Option<Buffers>,
) -> Result<Option<Why>> {
    let call = match describe(&layer.types) {
        _ if !layer.takes_over => return Ok(Some(Why::Off)),
        // SAFETY: the constant is never written.
        _ if comm == unsafe { ffi::RSMPI_COMM_NULL } || comm.0 as usize == 0 => {
            return Ok(Some(Why::Invalid));
        }
        Err(why) => return Ok(Some(why)),
        Ok(call) => call,
    };
    // SAFETY: the caller's promise.
    unsafe { interpose_call(layer, comm, pointers, &call, buffers) }
}

unsafe fn interpose_call(
    layer: &Layer,
    comm: MPI_Comm,
    pointers: Pointers,
    call: &Call,
    buffers: &mut Option<Buffers>,
) -> Result<Option<Why>> {
    // SAFETY: the program may not free a communicator during a call on it.
    let state = unsafe { layer.communicators.state(comm) }?;
    let buffers = match (&state.interposer, Buffers::of(call, pointers, state.place)) {
        (&Err(why @ Why::Intercommunicator), _) | (_, Err(why)) => return Ok(Some(why)),
        (_, Ok(made)) => buffers.insert(made),
    };
    let why = match &state.interposer {
        Err(why) => *why,
        Ok(interposer) => {
            let mut is_usable =
                buffers.is_readable && buffers.adapt(call, |gpu| interposer.takes_gpu(gpu)).is_ok();
            loop {
                // SAFETY: `adapt` has made the pieces fit, and the program vouches for their lengths.
                match unsafe {
                    interposer.call(&call.signature, is_usable.then(|| buffers.for_allcomm()))
                }? {
                    Disposition::Done => return Ok(None),
                    Disposition::Declined => break Why::Declined,
                    Disposition::MixedMemory => is_usable = buffers.bring_to_host(1).is_ok(),
                }
            }
        }
    };
    if buffers.gpu().is_some() {
        buffers.bring_to_host(1)?;
    }
    Ok(Some(why))
}

/// Runs `work`, and makes its error or panic an MPI error class.
#[inline(always)]
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| ffi::MPI_ERR_INTERN as c_int)?.map_err(explain)
}

#[cold]
fn explain(error: Error) -> c_int {
    interpose::report(&format!("{error:?}"));
    let class = match error.kind() {
        ErrorKind::Mismatch => ffi::MPI_ERR_NOT_SAME,
        ErrorKind::OutOfMemory => ffi::MPI_ERR_NO_MEM,
        _ => ffi::MPI_ERR_OTHER,
    };
    class as c_int
}

#[cold]
unsafe fn raise(comm: MPI_Comm, code: c_int) -> c_int {
    // SAFETY: the callers pass a live communicator.
    unsafe { PMPI_Comm_call_errhandler(comm, code) };
    code
}
