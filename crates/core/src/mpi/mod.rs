//! All calls into MPI.
//!
//! They go through `mpi::ffi`, on private duplicates whose errors return, because the crate's safe
//! collectives drop the return code and don't check lengths. The collectives that `allcomm-preload` takes over
//! are called by their `PMPI_` names, so that they never come back through it.

mod collectives;
mod comm;
pub(crate) mod handle;
mod launcher;
mod pending;
pub(crate) mod runtime;

use std::ffi::c_int;

use allcomm_types::{Error, ErrorKind, Result};
pub(crate) use collectives::Collectives;
pub(crate) use comm::{Comm, OwnedComm};
pub(crate) use mpi::ffi;
pub(crate) use pending::Pending;

/// The tags on a private communicator.
pub(crate) mod tags {
    /// The rounds of the agreement.
    pub const AGREE: i32 = 0;
    /// Envelopes.
    pub const POST: i32 = 1;
    /// The transfers of a pairwise collective.
    pub const PAIRWISE: i32 = 2;
    /// From here on, the pieces of messages.
    pub const PIECES: i32 = 16;
}

/// For where other transfers may still hold the caller's memory, so that an error can't be returned.
#[inline]
pub(crate) fn or_abort<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| runtime::abort(1, &format!("{error}; ending the job")))
}

/// Makes an MPI call, and turns its code into a `Result`. Needs an `unsafe` block.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::mpi::check($crate::mpi::ffi::$function($($argument),*), stringify!($function))
    };
}
use call;

#[inline]
fn check(code: c_int, function: &str) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(failure(code, function)) }
}

#[cold]
fn failure(code: c_int, function: &str) -> Error {
    let (mut text, mut len) = (vec![0u8; ffi::MPI_MAX_ERROR_STRING as usize + 1], 0);
    // SAFETY: the buffer is as long as MPI asks.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    let text = String::from_utf8_lossy(&text[..len as usize]);
    Error::new(ErrorKind::Mpi, format!("{function} failed: {}", text.trim()))
}
