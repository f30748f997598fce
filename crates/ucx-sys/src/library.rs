//! Loading UCX, once a process.

use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_int};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{mem, ptr};

use allcomm_types::{Error, ErrorKind, Result};

use crate::bindings::Ucp;

const NAME: &str = "libucp.so.0";

/// The oldest release that works, as its major and minor numbers.
const OLDEST: [u32; 2] = [1, 12];

/// UCX takes these as it is loaded: the first to turn on its debugging output, and the rest to print a backtrace.
const SIGNALS: [c_int; 5] = [libc::SIGHUP, libc::SIGILL, libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE];

static LIBRARY: OnceLock<Result<Ucp>> = OnceLock::new();
static FALLBACK: OnceLock<PathBuf> = OnceLock::new();

/// Names a `libucp.so.0` for the case that the loader finds none. The first call counts.
///
/// The loader's comes first, because a site's own build has its RDMA, and because one that is loaded already must not
/// get a second copy beside it.
pub fn set_fallback(library: PathBuf) {
    FALLBACK.get_or_init(|| library);
}

/// Loads UCX, unless that has been done.
pub fn load() -> Result<&'static Ucp> {
    LIBRARY.get_or_init(find).as_ref().map_err(Error::clone)
}

fn find() -> Result<Ucp> {
    let library = match (open(NAME.as_ref()), FALLBACK.get()) {
        (Err(_), Some(fallback)) => open(fallback.as_os_str())?,
        (outcome, _) => outcome?,
    };
    if release_of(&library) >= OLDEST {
        return Ok(library);
    }
    // Parts of UCX can't be unloaded, so the fallback would now be linked to the old ones.
    let way_out = match FALLBACK.get().and_then(|fallback| fallback.parent()) {
        Some(folder) => format!("put {} first on LD_LIBRARY_PATH", folder.display()),
        None => "install a newer one, or put its folder first on LD_LIBRARY_PATH".into(),
    };
    let [major, minor] = OLDEST;
    let found = version_of(&library);
    let message =
        format!("UCX {major}.{minor} or later is needed, but the system's is {found}; {way_out}");
    Err(Error::new(ErrorKind::Unavailable, message))
}

/// The library, for code that runs only once [`load`] has succeeded.
#[inline]
pub fn ucp() -> &'static Ucp {
    LIBRARY.get().and_then(|loaded| loaded.as_ref().ok()).expect("UCX is loaded")
}

fn open(name: &OsStr) -> Result<Ucp> {
    let unavailable = |why: String| {
        let message = format!(
            "UCX {}.{} or later could not be loaded: looked for {} ({why}); install it (libucx0 on \
             Debian), or add its folder to LD_LIBRARY_PATH",
            OLDEST[0],
            OLDEST[1],
            name.display()
        );
        Error::new(ErrorKind::Unavailable, message)
    };
    // SAFETY: UCX's initialisers have no preconditions, and its functions keep their signatures.
    keeping_signals(|| unsafe { Ucp::new(name) })
        .map_err(|error| unavailable(error.source().unwrap_or(&error).to_string()))
}

/// Runs `load`, and then gives the program back its handlers of the [`SIGNALS`].
fn keeping_signals<T>(load: impl FnOnce() -> T) -> T {
    let before = SIGNALS.map(|signal| {
        // SAFETY: zeros are a valid action to overwrite, and a null new action changes nothing.
        unsafe {
            let mut action = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action
        }
    });
    let loaded = load();
    for (signal, action) in SIGNALS.into_iter().zip(&before) {
        // SAFETY: it is the action that the signal has just had.
        unsafe { libc::sigaction(signal, action, ptr::null_mut()) };
    }
    loaded
}

/// The version of the loaded library, such as `1.13.1`.
pub fn version() -> &'static str {
    version_of(ucp())
}

fn version_of(library: &Ucp) -> &str {
    // SAFETY: UCX returns a NUL-terminated string that lives as long as the library.
    unsafe { CStr::from_ptr(library.ucp_get_version_string()) }.to_str().unwrap_or_default()
}

/// The major and the minor number of a library's version.
pub(crate) fn release_of(library: &Ucp) -> [u32; 2] {
    let mut numbers = version_of(library).split('.').map(|number| number.parse().unwrap_or(0));
    [numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)]
}

#[test]
fn a_missing_library_is_named() {
    let error = open("libucp-absent.so".as_ref()).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("libucp-absent.so"), "{error}");
}

#[test]
fn loading_takes_no_signal() {
    let handlers = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
        let caught = u64::from_str_radix(mask.trim(), 16).unwrap();
        SIGNALS.map(|signal| caught >> (signal - 1) & 1)
    };
    let before = handlers();
    load().unwrap();
    assert_eq!(handlers(), before);
}
