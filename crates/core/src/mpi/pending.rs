//! A non-blocking transfer of bytes.

use std::mem::MaybeUninit;

use allcomm_types::Result;

use super::{Comm, call, ffi};

/// An `MPI_Request`. Dropping one neither waits for it nor ends it.
#[derive(Debug)]
#[repr(transparent)]
pub(crate) struct Pending(ffi::MPI_Request);

// SAFETY: a handle is only a name. `Runtime::check_thread` keeps threads from MPI where it must.
unsafe impl Send for Pending {}

impl Pending {
    /// # Safety
    /// The bytes stay valid and unchanged until the transfer completes.
    #[inline]
    pub unsafe fn send(
        comm: &Comm,
        to: usize,
        tag: i32,
        src: *const u8,
        bytes: usize,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let (mut request, byte) = (ffi::RSMPI_REQUEST_NULL, ffi::RSMPI_UINT8_T);
            call!(MPI_Isend(
                src.cast(),
                count(bytes),
                byte,
                to as i32,
                tag,
                comm.raw(),
                &mut request
            ))?;
            Ok(Self(request))
        }
    }

    /// Receives from one rank, or from any.
    ///
    /// # Safety
    /// The bytes stay valid and unused until the transfer completes, and no longer message can
    /// match: Open MPI would write past the end.
    #[inline]
    pub unsafe fn receive(
        comm: &Comm,
        from: Option<usize>,
        tag: i32,
        dst: *mut u8,
        bytes: usize,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let (mut request, byte) = (ffi::RSMPI_REQUEST_NULL, ffi::RSMPI_UINT8_T);
            let from = from.map_or(ffi::RSMPI_ANY_SOURCE, |from| from as i32);
            call!(MPI_Irecv(dst.cast(), count(bytes), byte, from, tag, comm.raw(), &mut request))?;
            Ok(Self(request))
        }
    }

    /// Drives MPI, and says whether the transfer is complete. It then stays so.
    #[inline]
    pub fn test(&mut self) -> Result<bool> {
        let mut done = 0;
        // SAFETY: the request is live or null.
        unsafe { call!(MPI_Test(&mut self.0, &mut done, ffi::RSMPI_STATUS_IGNORE)) }?;
        Ok(done != 0)
    }

    /// [`test`](Self::test) for a receive, which gives the bytes that came, once.
    #[inline]
    pub fn received(&mut self) -> Result<Option<usize>> {
        let (mut done, mut bytes, mut status) = (0, 0, MaybeUninit::uninit());
        // SAFETY: the request is live, and a test that succeeds fills the status.
        unsafe {
            call!(MPI_Test(&mut self.0, &mut done, status.as_mut_ptr()))?;
            if done == 0 {
                return Ok(None);
            }
            call!(MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut bytes))?;
        }
        Ok(Some(bytes as usize))
    }

    /// Waits for all of `transfers`.
    pub fn wait_all(transfers: &mut [Self]) -> Result<()> {
        let (len, requests) = (transfers.len() as i32, transfers.as_mut_ptr().cast());
        // SAFETY: `Pending` is a transparent wrapper of a request.
        unsafe { call!(MPI_Waitall(len, requests, ffi::RSMPI_STATUSES_IGNORE)) }
    }

    /// Ends a receive of a message short enough to need nothing more from its sender.
    pub fn cancel(mut self) {
        let mut status = MaybeUninit::uninit();
        // SAFETY: the request is live.
        unsafe {
            ffi::MPI_Cancel(&mut self.0);
            ffi::MPI_Wait(&mut self.0, status.as_mut_ptr());
        }
    }
}

#[inline]
fn count(bytes: usize) -> i32 {
    bytes.try_into().expect("long transfers are cut into pieces")
}
