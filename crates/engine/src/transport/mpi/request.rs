//! A non-blocking transfer of bytes. It goes to the profiling interface, below the preload.

use std::any::Any;
use std::mem::MaybeUninit;
use std::sync::Mutex;

use allcomm_types::{Result, lock};
use mpi::ffi;

use super::handle::Handle;
use super::status::call;
use crate::transport::interface::Pending;

/// The requests that were dropped unfinished, until their communicator is swept.
static ABANDONED: Mutex<Vec<Request>> = Mutex::new(Vec::new());

/// The memory that the abandoned requests may use, with their communicator.
static KEPT: Mutex<Vec<(Handle, Box<dyn Any + Send>)>> = Mutex::new(Vec::new());

/// A transfer that has yet to be started, in MPI's own ranks and tags.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Order {
    pub comm: Handle,
    pub direction: Direction,
    pub tag: i32,
    /// The bytes to send, or the most to receive.
    pub len: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Direction {
    Send {
        to: i32,
        src: *const u8,
    },
    /// A receive from one rank, or with `None` from any.
    Receive {
        from: Option<i32>,
        dst: *mut u8,
    },
}

// SAFETY: an order only names its bytes. Whoever starts it vouches for them.
unsafe impl Send for Order {}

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
    /// Starts a transfer.
    ///
    /// # Safety
    /// The bytes stay valid until the transfer completes. Those of a send stay unchanged. Those of a receive stay unused, and
    /// no longer message can match: Open MPI would write past the end.
    #[inline]
    pub unsafe fn start(order: Order) -> Result<Self> {
        let Order { comm, direction, tag, len } = order;
        // SAFETY: the caller lends the bytes for as long as MPI uses them, and rules out a message that would overrun them.
        // The constants are never written.
        unsafe {
            let mut raw = ffi::RSMPI_REQUEST_NULL;
            let byte = ffi::RSMPI_UINT8_T;
            match direction {
                Direction::Send { to, src } => {
                    call!(PMPI_Isend(src.cast(), count(len), byte, to, tag, comm.0, &mut raw))?;
                }
                Direction::Receive { from, dst } => {
                    let from = from.unwrap_or(ffi::RSMPI_ANY_SOURCE);
                    call!(PMPI_Irecv(dst.cast(), count(len), byte, from, tag, comm.0, &mut raw))?;
                }
            }
            Ok(Self { raw, comm, receives: matches!(direction, Direction::Receive { .. }) })
        }
    }

    /// Frees what has been kept for the transfers on `comm`.
    ///
    /// # Safety
    /// All of that communicator's transfers have ended.
    pub unsafe fn free_kept(comm: Handle) {
        lock(&KEPT).retain(|(owner, _)| *owner != comm);
    }

    /// Whether any request on `comm` was dropped unfinished.
    pub fn is_any_abandoned(comm: Handle) -> bool {
        lock(&ABANDONED).iter().any(|request| request.comm == comm)
    }

    /// The requests on `comm` that were dropped unfinished. Those that receive are asked to end, and do unless
    /// a message has matched them.
    pub fn take_abandoned(comm: Handle) -> Vec<Self> {
        let mut taken =
            Vec::from_iter(lock(&ABANDONED).extract_if(.., |request| request.comm == comm));
        for request in taken.iter_mut().filter(|request| request.receives) {
            // SAFETY: the request is live, as only those are abandoned.
            unsafe { ffi::PMPI_Cancel(&mut request.raw) };
        }
        taken
    }
}

impl Pending for Request {
    #[inline]
    fn test(&mut self) -> Result<bool> {
        let mut done = 0;
        // SAFETY: the request is live or null.
        unsafe { call!(PMPI_Test(&mut self.raw, &mut done, ffi::RSMPI_STATUS_IGNORE)) }?;
        Ok(done != 0)
    }

    fn received(&mut self) -> Result<Option<usize>> {
        let mut done = 0;
        let mut status = MaybeUninit::uninit();
        // SAFETY: the request is live, and the status can be written.
        unsafe { call!(PMPI_Test(&mut self.raw, &mut done, status.as_mut_ptr())) }?;
        if done == 0 {
            return Ok(None);
        }
        let mut bytes = 0;
        // SAFETY: a test that finds the request complete has filled the status.
        unsafe { call!(MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut bytes)) }?;
        Ok(Some(bytes as usize))
    }

    fn withdraws_on_drop(&self) -> bool {
        false
    }

    fn wait(&mut self) -> Result<()> {
        // SAFETY: the request is live or null.
        unsafe { call!(PMPI_Wait(&mut self.raw, ffi::RSMPI_STATUS_IGNORE)) }
    }

    fn cancel(&mut self) {
        let mut status = MaybeUninit::uninit();
        // SAFETY: the request is live, since a transfer that is found complete is dropped and not cancelled.
        unsafe {
            ffi::PMPI_Cancel(&mut self.raw);
            ffi::PMPI_Wait(&mut self.raw, status.as_mut_ptr());
        }
    }

    fn keep_aside(&self, memory: Box<dyn Any + Send>) {
        lock(&KEPT).push((self.comm, memory));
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
