//! The non-blocking collectives that allcomm has taken over, from their start until they are complete.
//!
//! The program gets one of MPI's generalized requests, which it can mix with any others. No other rank needs more of this one
//! than the start. So a call is completed only where the program could learn that it is: in a test or a wait.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use allcomm_engine::interpose::{RequestWait, StartedCall};
use allcomm_types::{Error, ErrorKind, Result, lock};
use mpi::ffi::{self, MPI_Request, MPI_Status};

use crate::errors::{SUCCESS, end_job, guarded};
use crate::mirror::ALL_BYTES;
use crate::packing::{Copies, ResultCopy};
use crate::staging::Staged;

/// The calls that are not complete, in the order in which they were started.
static UNDER_WAY: Mutex<Vec<UnderWay>> = Mutex::new(Vec::new());

/// The length of [`UNDER_WAY`], which can be read without its lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Where the result of a call goes.
pub struct Destination {
    /// allcomm writes it here, on the host.
    pub address: *mut u8,
    /// It is copied from there, if the program's buffer or its mirror can't take it directly.
    pub copy: Option<ResultCopy>,
    /// This owns the memory of that copy.
    pub _copies: Copies,
    /// It is then uploaded, if the program's buffer is on a GPU.
    pub staged: Option<Staged>,
}

impl Destination {
    /// # Safety
    /// allcomm has written the result, and the program still lends its buffer.
    unsafe fn deliver(&self) -> Result<()> {
        if let Some(copy) = &self.copy {
            // SAFETY: the caller vouches that the copy holds the result, and that the buffer is lent.
            unsafe { copy.deliver() }?;
        }
        match &self.staged {
            // SAFETY: the mirror now holds the result, and the caller vouches that the buffer is lent.
            Some(staged) => unsafe { staged.upload(|_| ALL_BYTES) },
            None => Ok(()),
        }
    }
}

struct UnderWay {
    call: StartedCall,
    destination: Destination,
    request: MPI_Request,
    /// The call's error code, which the request shares. MPI asks for it once the request is complete.
    code: Arc<AtomicI32>,
}

// SAFETY: MPI lets any thread that may call it complete a request, and lends that thread the request's buffers.
unsafe impl Send for UnderWay {}

#[inline]
pub fn is_any_under_way() -> bool {
    COUNT.load(Relaxed) > 0
}

/// Returns the request of a `call` that has just been started.
///
/// # Safety
/// The program is in a call to MPI. It lends the buffer of the `destination`, which suits the call's result, until the request
/// is complete.
pub unsafe fn request_for(call: StartedCall, destination: Destination) -> MPI_Request {
    // SAFETY: the constant is never written.
    let mut request = unsafe { ffi::RSMPI_REQUEST_NULL };
    let code = Arc::new(AtomicI32::new(SUCCESS));
    let state = Arc::into_raw(code.clone()).cast_mut().cast();
    // SAFETY: MPI is running, the state is what the callbacks expect, and the request can be written.
    let started = unsafe {
        ffi::PMPI_Grequest_start(
            Some(on_query),
            Some(on_free),
            Some(on_cancel),
            state,
            &mut request,
        )
    };
    // The other ranks have this one's input, and no later call could complete before this one.
    if started != SUCCESS {
        end_job(Error::new(ErrorKind::Mpi, format!("making a request failed with code {started}")));
    }
    let mut under_way = lock(&UNDER_WAY);
    under_way.push(UnderWay { call, destination, request, code });
    COUNT.store(under_way.len(), Relaxed);
    request
}

/// Completes the calls that all their ranks have started. One that fails is complete too, and its request has the error.
///
/// # Safety
/// The program is in a call to MPI.
pub unsafe fn complete_ready() {
    let mut under_way = lock(&UNDER_WAY);
    under_way.retain(|UnderWay { call, destination, request, code }| {
        let is_over = guarded(|| {
            // SAFETY: the request is not complete, so the program still lends a buffer that suits the result.
            let Some(outcome) = (unsafe { call.test(destination.address) }) else {
                return Ok(false);
            };
            outcome?;
            // SAFETY: a call that has succeeded has written its result, and the buffer is still lent.
            unsafe { destination.deliver() }?;
            Ok(true)
        });
        match is_over {
            Ok(false) => return true,
            Ok(true) => {}
            Err(class) => code.store(class, Relaxed),
        }
        // SAFETY: MPI keeps a generalized request until this call, which is made once, since it leaves the list.
        unsafe { ffi::PMPI_Grequest_complete(*request) };
        false
    });
    COUNT.store(under_way.len(), Relaxed);
}

/// Whether each of the `requests` is null, or that of a call which is under way.
pub fn are_all_under_way(requests: &[MPI_Request]) -> bool {
    // SAFETY: the constant is never written.
    let null = unsafe { ffi::RSMPI_REQUEST_NULL };
    let under_way = lock(&UNDER_WAY);
    let is_ours = |request| under_way.iter().any(|started| started.request == request);
    requests.iter().all(|&request| request == null || is_ours(request))
}

/// Keeps the deadline of a `wait` that can't end before one of ours among its `requests` is complete.
pub fn keep_deadline(wait: &mut RequestWait, requests: &[MPI_Request]) {
    let under_way = lock(&UNDER_WAY);
    if let Some(awaited) = under_way.iter().find(|started| requests.contains(&started.request)) {
        wait.keep_deadline(&awaited.call);
    }
}

/// A collective's status says nothing, but its error and that it was not cancelled. Open MPI takes the error from the status, and
/// MPICH from what this returns.
///
/// # Safety
/// Only MPI calls this, with a request's state, and a status that can be written.
unsafe extern "C" fn on_query(state: *mut c_void, status: *mut MPI_Status) -> c_int {
    // SAFETY: the state is a code that lasts until `on_free`, MPI's status can be written, and the constant is never written.
    unsafe {
        let code = (*state.cast::<AtomicI32>()).load(Relaxed);
        ffi::PMPI_Status_set_elements(status, ffi::RSMPI_UINT8_T, 0);
        ffi::PMPI_Status_set_cancelled(status, 0);
        (*status).MPI_ERROR = code;
        code
    }
}

/// # Safety
/// Only MPI calls this, once, with a request's state.
unsafe extern "C" fn on_free(state: *mut c_void) -> c_int {
    // SAFETY: the state came from `Arc::into_raw`, and is not used again.
    drop(unsafe { Arc::from_raw(state.cast::<AtomicI32>()) });
    SUCCESS
}

/// MPI forbids cancelling a collective, so the call goes on.
extern "C" fn on_cancel(_state: *mut c_void, _is_complete: c_int) -> c_int {
    SUCCESS
}
