//! A non-blocking transfer of bytes. It goes to the profiling interface, below the preload.

use std::any::Any;
use std::mem::MaybeUninit;
use std::sync::Mutex;

use allcomm_types::{Result, lock};
use mpi::ffi;

use super::handle::Handle;
use super::status::call;

/// The requests that were dropped unfinished, until their communicator is swept.
static ABANDONED: Mutex<Vec<Request>> = Mutex::new(Vec::new());

/// The memory that those may use, by communicator.
static KEPT: Mutex<Vec<(Handle, Box<dyn Any + Send>)>> = Mutex::new(Vec::new());

/// An `MPI_Request`. Dropping one neither waits for it nor ends it.
#[derive(Debug)]
pub(crate) struct Request {
    raw: ffi::MPI_Request,
    comm: Handle,
    receives: bool,
}

// SAFETY: a handle is only a name. `Comm::check_thread` keeps threads from MPI where it must.
unsafe impl Send for Request {}

impl Request {
    /// # Safety
    /// The bytes stay valid and unchanged until the transfer completes.
    #[inline]
    pub unsafe fn send(
        comm: Handle,
        to: i32,
        tag: i32,
        src: *const u8,
        bytes: usize,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            let byte = ffi::RSMPI_UINT8_T;
            call!(PMPI_Isend(src.cast(), count(bytes), byte, to, tag, comm.0, &mut request))?;
            Ok(Self { raw: request, comm, receives: false })
        }
    }

    /// Receives from one rank, or from any.
    ///
    /// # Safety
    /// The bytes stay valid and unused until the transfer completes, and no longer message can
    /// match: Open MPI would write past the end.
    #[inline]
    pub unsafe fn receive(
        comm: Handle,
        from: Option<i32>,
        tag: i32,
        dst: *mut u8,
        bytes: usize,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            let byte = ffi::RSMPI_UINT8_T;
            let from = from.unwrap_or(ffi::RSMPI_ANY_SOURCE);
            call!(PMPI_Irecv(dst.cast(), count(bytes), byte, from, tag, comm.0, &mut request))?;
            Ok(Self { raw: request, comm, receives: true })
        }
    }

    /// Drives MPI, and says whether the transfer is complete. It then stays so.
    #[inline]
    pub fn test(&mut self) -> Result<bool> {
        let mut done = 0;
        // SAFETY: the request is live or null.
        unsafe { call!(PMPI_Test(&mut self.raw, &mut done, ffi::RSMPI_STATUS_IGNORE)) }?;
        Ok(done != 0)
    }

    /// [`test`](Self::test) for a receive, which gives the bytes that came, once.
    #[inline]
    pub fn received(&mut self) -> Result<Option<usize>> {
        let mut done = 0;
        let mut bytes = 0;
        let mut status = MaybeUninit::uninit();
        // SAFETY: the request is live, and a test that succeeds fills the status.
        unsafe {
            call!(PMPI_Test(&mut self.raw, &mut done, status.as_mut_ptr()))?;
            if done == 0 {
                return Ok(None);
            }
            call!(MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut bytes))?;
        }
        Ok(Some(bytes as usize))
    }

    /// Waits for the transfer, while all others make progress too.
    #[inline]
    pub fn wait(&mut self) -> Result<()> {
        // SAFETY: the request is live or null.
        unsafe { call!(PMPI_Wait(&mut self.raw, ffi::RSMPI_STATUS_IGNORE)) }
    }

    /// Ends a receive of a message short enough to need nothing more from its sender.
    pub fn cancel(mut self) {
        let mut status = MaybeUninit::uninit();
        // SAFETY: the request is live.
        unsafe {
            ffi::PMPI_Cancel(&mut self.raw);
            ffi::PMPI_Wait(&mut self.raw, status.as_mut_ptr());
        }
    }

    /// Keeps `memory`, which this transfer uses, until it is [freed](Self::free_kept).
    pub fn keep_aside(&self, memory: Box<dyn Any + Send>) {
        lock(&KEPT).push((self.comm, memory));
    }

    /// Frees what has been kept for the transfers on `comm`.
    ///
    /// # Safety
    /// All of those have ended.
    pub unsafe fn free_kept(comm: Handle) {
        lock(&KEPT).retain(|(owner, _)| *owner != comm);
    }

    /// The requests on `comm` that were dropped unfinished. Those that receive are asked to end, and do unless
    /// a message has matched them.
    pub fn take_abandoned(comm: Handle) -> Vec<Self> {
        let mut taken = Vec::from_iter(lock(&ABANDONED).extract_if(.., |it| it.comm == comm));
        for request in taken.iter_mut().filter(|request| request.receives) {
            // SAFETY: the request is live, as only those are abandoned.
            unsafe { ffi::PMPI_Cancel(&mut request.raw) };
        }
        taken
    }
}

impl Drop for Request {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the constant is never written.
        if self.raw != unsafe { ffi::RSMPI_REQUEST_NULL } {
            lock(&ABANDONED).push(Self { ..*self });
        }
    }
}

#[inline]
fn count(bytes: usize) -> i32 {
    bytes.try_into().expect("long transfers are cut into pieces")
}
