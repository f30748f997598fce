//! Loads UCX, and converts its codes and addresses.

use std::error::Error as _;
use std::ffi::CStr;
use std::net::SocketAddr;
use std::sync::LazyLock;

use allcomm_types::{Error, ErrorKind, Result};
use rustix::net::SocketAddrAny;

use super::bindings::*;

pub(super) const NAME: &str = "libucp.so.0";

static LIBRARY: LazyLock<Result<Ucp>> = LazyLock::new(|| open(NAME));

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

/// Returns the library, for code that runs only once [`load`] has succeeded.
#[inline]
pub fn ucp() -> &'static Ucp {
    LIBRARY.as_ref().expect("UCX is loaded")
}

/// Returns the version of the loaded library, such as `1.13.1`.
pub fn version() -> &'static str {
    // SAFETY: UCX returns a NUL-terminated string in static memory.
    unsafe { CStr::from_ptr(ucp().ucp_get_version_string()) }.to_str().unwrap_or_default()
}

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

/// Reads what a non-blocking call returns: nothing if it is complete, a negative code, or a request.
pub fn parse_request(pointer: ucs_status_ptr_t) -> Result<Option<usize>, ucs_status_t> {
    match ucs_status_t::try_from(pointer as isize) {
        Ok(UCS_OK) => Ok(None),
        Ok(code) if code < 0 => Err(code),
        _ => Ok(Some(pointer as usize)),
    }
}

/// Gives `use_it` an address in UCX's form.
pub fn with_address<T>(address: SocketAddr, use_it: impl FnOnce(ucs_sock_addr_t) -> T) -> T {
    let address = SocketAddrAny::from(address);
    use_it(ucs_sock_addr_t { addr: address.as_ptr().cast(), addrlen: address.addr_len() })
}

#[test]
fn a_missing_library_is_named() {
    let error = open("libucp-absent.so").err().unwrap();
    assert!(
        error.kind() == ErrorKind::Unavailable && error.to_string().contains("libucp-absent.so")
    );
}
