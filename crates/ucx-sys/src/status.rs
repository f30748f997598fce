//! UCX's codes as errors, and the requests that its non-blocking calls return.

use std::ffi::{CStr, c_void};

use allcomm_types::{Error, ErrorKind, Result};

use crate::bindings::*;
use crate::library::ucp;

/// Makes an error of any `status` but success, which says what we were `doing`.
#[inline]
pub fn check(status: ucs_status_t, doing: &str) -> Result<()> {
    let kind = match status {
        UCS_OK => return Ok(()),
        UCS_ERR_CONNECTION_RESET | UCS_ERR_ENDPOINT_TIMEOUT | UCS_ERR_NOT_CONNECTED => {
            ErrorKind::PeerLeft
        }
        UCS_ERR_UNREACHABLE | UCS_ERR_REJECTED | UCS_ERR_NO_DEVICE => ErrorKind::Unavailable,
        UCS_ERR_INVALID_PARAM | UCS_ERR_NO_ELEM => ErrorKind::InvalidArgument,
        UCS_ERR_NO_MEMORY => ErrorKind::OutOfMemory,
        _ => ErrorKind::Io,
    };
    // SAFETY: for any code, UCX returns a NUL-terminated string in static memory.
    let text = unsafe { CStr::from_ptr(ucp().ucs_status_string(status)) };
    Err(Error::new(kind, format!("{doing}: {}", text.to_string_lossy())))
}

/// The handle of an operation that is under way. It is live until it is freed, or its worker is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request(usize);

impl Request {
    /// The pointer that UCX's functions take.
    #[inline]
    pub fn as_ptr(self) -> *mut c_void {
        self.0 as _
    }
}

/// What has come of a non-blocking call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Started {
    /// It is complete already.
    Done,
    /// It goes on.
    UnderWay(Request),
    /// It has failed at once, with this code.
    Failed(ucs_status_t),
}

impl Started {
    /// Reads what such a call returns, which is null, a negative code, or a pointer.
    #[inline]
    pub fn of(pointer: ucs_status_ptr_t) -> Self {
        match ucs_status_t::try_from(pointer as isize) {
            Ok(UCS_OK) => Self::Done,
            Ok(code) if code < 0 => Self::Failed(code),
            _ => Self::UnderWay(Request(pointer as usize)),
        }
    }
}
