//! UCX's declarations, the library behind them, and its codes as errors.

use std::error::Error as _;
use std::ffi::CStr;
use std::sync::LazyLock;

use allcomm_types::{Error, ErrorKind, Result};

#[allow(dead_code, non_camel_case_types, non_snake_case, non_upper_case_globals)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;

pub use bindings::*;

static LIBRARY: LazyLock<Result<Ucp>> = LazyLock::new(|| open("libucp.so.0"));

fn open(name: &str) -> Result<Ucp> {
    // SAFETY: UCX's initialisers have no preconditions, and its functions keep their signatures.
    unsafe { Ucp::new(name) }.map_err(|error| {
        let why = error.source().unwrap_or(&error);
        let message = format!(
            "UCX 1.13 or later could not be loaded: looked for {name} ({why}); install it (libucx0 on \
             Debian), or add its folder to LD_LIBRARY_PATH"
        );
        Error::new(ErrorKind::Unavailable, message)
    })
}

/// Loads UCX, once a process.
pub fn load() -> Result<&'static Ucp> {
    LIBRARY.as_ref().map_err(Error::clone)
}

/// The library, for code that runs only once [`load`] has succeeded.
#[inline]
pub fn ucp() -> &'static Ucp {
    LIBRARY.as_ref().expect("UCX is loaded")
}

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
    // SAFETY: it returns static text for any code.
    let text = unsafe { CStr::from_ptr(ucp().ucs_status_string(status)) };
    Err(Error::new(kind, format!("{doing}: {}", text.to_string_lossy())))
}

#[test]
fn a_missing_library_is_named() {
    let error = open("libucp-absent.so").err().unwrap();
    assert!(
        error.kind() == ErrorKind::Unavailable && error.to_string().contains("libucp-absent.so")
    );
}
