//! Starting and ending MPI, once a process.
//!
//! MPI is finalized when the process exits, not when the last communicator is dropped. So a drop
//! never waits for a peer, `main` prints its error before anything can abort, and `init` can be
//! called again. If the program started MPI itself, it also ends it, and we are told by a callback.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use allcomm_types::{Error, ErrorKind, Result};

use super::{call, ffi, launcher};
use crate::link::{registry, watch};

/// How long MPI gets to abort or finalize a failing job, before this process ends regardless.
const LAST_RESORT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Runtime {
    /// The first line of the library's version string.
    pub library: String,
    /// The value of `MPI_IN_PLACE`, a macro that the bindings lack, if this library's is known.
    pub in_place: Option<usize>,
    /// Whether any thread may call MPI at any time. If not, only the one that attached may.
    pub threaded: bool,
    /// Whether we started MPI.
    owned: bool,
    /// In `MPI_COMM_WORLD`.
    pub rank: usize,
    pub ranks: usize,
    /// A forked child inherits the exit handlers, and must not run them.
    process: u32,
}

static RUNTIME: OnceLock<Result<Runtime>> = OnceLock::new();
static FINALIZED: AtomicBool = AtomicBool::new(false);

/// We are under another program's MPI calls, and are no judge of how it was launched or how it ends.
static IS_GUEST: AtomicBool = AtomicBool::new(false);

thread_local! {
    static ATTACHED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Starts MPI if nobody has, and checks that this thread may call it.
pub(crate) fn attach() -> Result<&'static Runtime> {
    let (mut finalized, mut started, mut level, mut is_main) = (0, 0, 0, 0);
    // SAFETY: any thread may make these calls, the first two at any time.
    unsafe {
        call!(MPI_Finalized(&mut finalized))?;
        if finalized != 0 || FINALIZED.load(Ordering::Acquire) {
            return Err(finalized_error());
        }
        call!(MPI_Initialized(&mut started))?;
        if started != 0 {
            call!(MPI_Query_thread(&mut level))?;
            call!(MPI_Is_thread_main(&mut is_main))?;
            if is_main == 0 && level < ffi::RSMPI_THREAD_SERIALIZED && !ATTACHED.get() {
                return Err(wrong_thread());
            }
        }
    }
    let runtime = RUNTIME.get_or_init(Runtime::start).as_ref().map_err(Error::clone)?;
    runtime.check_thread().map(|()| runtime)
}

/// Lets this thread call MPI, because the program is doing so.
#[inline]
pub(crate) fn vouch_for_this_thread() {
    ATTACHED.set(true);
}

#[cfg(feature = "cuda")]
pub(crate) fn become_guest() {
    IS_GUEST.store(true, Ordering::Relaxed);
    vouch_for_this_thread();
}

/// Whether the program may have reset its GPU by now, as many do before `MPI_Finalize`.
pub(crate) fn gpu_may_be_gone() -> bool {
    IS_GUEST.load(Ordering::Relaxed) && FINALIZED.load(Ordering::Acquire)
}

/// The runtime, for code that runs only once [`attach`] has succeeded.
pub(crate) fn get() -> &'static Runtime {
    RUNTIME.get().and_then(|runtime| runtime.as_ref().ok()).expect("MPI is attached")
}

/// Whether any thread may call MPI. False until [`attach`] has succeeded.
pub(crate) fn is_threaded() -> bool {
    matches!(RUNTIME.get(), Some(Ok(Runtime { threaded: true, .. })))
}

pub(crate) fn finalized_error() -> Error {
    Error::new(ErrorKind::Mpi, "MPI has been finalized, and can't be started again")
}

impl Runtime {
    fn start() -> Result<Self> {
        let [mut started, mut level, mut rank, mut ranks, mut key] = [0; 5];
        let library = library_version()?;
        // SAFETY: the `OnceLock` lets one thread in, and every output can be written.
        let threaded = unsafe {
            call!(MPI_Initialized(&mut started))?;
            if started == 0 {
                let (none, multiple) = (ptr::null_mut(), ffi::RSMPI_THREAD_MULTIPLE);
                call!(MPI_Init_thread(none, ptr::null_mut(), multiple, &mut level))?;
            }
            call!(MPI_Query_thread(&mut level))?;
            call!(MPI_Comm_size(ffi::RSMPI_COMM_WORLD, &mut ranks))?;
            call!(MPI_Comm_rank(ffi::RSMPI_COMM_WORLD, &mut rank))?;
            if !IS_GUEST.load(Ordering::Relaxed) {
                launcher::check(ranks as usize, &library, |name| std::env::var(name).ok())?;
            }
            // `MPI_Finalize` begins by deleting the attributes of `MPI_COMM_SELF`.
            call!(MPI_Comm_create_keyval(
                Some(never_copied),
                Some(on_finalize),
                &mut key,
                ptr::null_mut()
            ))?;
            call!(MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, ptr::null_mut()))?;
            level == ffi::RSMPI_THREAD_MULTIPLE
        };
        ATTACHED.set(true);
        watch::start()?;
        // Integer handles mean the MPICH ABI.
        let in_place = match size_of::<ffi::MPI_Comm>() == size_of::<c_int>() {
            true => Some(usize::MAX),
            false => library.contains("Open MPI").then_some(1),
        };
        let runtime = Self {
            library,
            in_place,
            threaded,
            owned: started == 0,
            ranks: ranks as usize,
            rank: rank as usize,
            process: std::process::id(),
        };
        runtime.end_before_other_exit_handlers();
        Ok(runtime)
    }

    /// Exit handlers run in reverse, so call this again after loading a library that must still
    /// work while we wind down.
    pub fn end_before_other_exit_handlers(&self) {
        // glibc's, and unlike `atexit` it passes the exit status.
        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        }
        if self.owned {
            // SAFETY: the handler is a plain function that ignores its argument.
            unsafe { on_exit(on_process_exit, ptr::null_mut()) };
        }
    }

    #[inline]
    pub fn allows_this_thread(&self) -> bool {
        self.threaded || ATTACHED.get()
    }

    #[inline]
    pub fn check_thread(&self) -> Result<()> {
        if self.allows_this_thread() { Ok(()) } else { Err(wrong_thread()) }
    }
}

#[cold]
fn wrong_thread() -> Error {
    Error::invalid(
        "MPI was started without MPI_THREAD_MULTIPLE, so only one thread may use allcomm; start it \
         with that level, or leave starting it to allcomm::init",
    )
}

fn library_version() -> Result<String> {
    // SAFETY: the constant is never written.
    let (mut text, mut len) =
        (vec![0u8; unsafe { ffi::RSMPI_MAX_LIBRARY_VERSION_STRING } as usize], 0);
    // SAFETY: this call is allowed at any time, and the buffer is as long as MPI asks.
    unsafe { call!(MPI_Get_library_version(text.as_mut_ptr().cast(), &mut len)) }?;
    let text = String::from_utf8_lossy(&text);
    let first = text.split([',', '\n', '\0']).next().unwrap_or_default();
    Ok(first.split_whitespace().collect::<Vec<_>>().join(" "))
}

extern "C" fn on_process_exit(status: c_int, _: *mut c_void) {
    if get().process == std::process::id() && wind_down(status) {
        // SAFETY: we started MPI, and every communicator is closed.
        unsafe { ffi::MPI_Finalize() };
    }
}

/// `MPI_COMM_NULL_COPY_FN`, a macro that the bindings lack.
unsafe extern "C" fn never_copied(
    _: ffi::MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    copied: *mut c_int,
) -> c_int {
    // SAFETY: MPI passes a flag to write.
    unsafe { *copied = 0 };
    0
}

unsafe extern "C" fn on_finalize(
    _: ffi::MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
) -> c_int {
    // The `mpi` crate finalizes while unwinding, which would wait for the other ranks for ever.
    const PANIC: c_int = 101;
    wind_down(if thread::panicking() { PANIC } else { 0 });
    0
}

/// Closes every communicator, or aborts the job. Returns false if that was done before.
fn wind_down(status: c_int) -> bool {
    if FINALIZED.swap(true, Ordering::AcqRel) {
        return false;
    }
    vouch_for_this_thread();
    crate::timeline::finish(get().rank);
    if let Err(why) = registry::close_all(status != 0) {
        abort(status, &format!("ending the job: {why}"));
    }
    // A rank that has closed its communicators may still be far from `MPI_Finalize`.
    if status != 0 && get().ranks > 1 {
        exit_soon(status);
    }
    true
}

/// Ends this process after [`LAST_RESORT`], whatever it is doing. The launcher then ends the others.
fn exit_soon(status: c_int) {
    let timer = thread::Builder::new().name("allcomm-exit".into()).spawn(move || {
        thread::sleep(LAST_RESORT);
        // SAFETY: it runs none of the process's code.
        unsafe { libc::_exit(status) }
    });
    if timer.is_err() {
        // SAFETY: it only starts a timer. A signal loses the status, so it is the second choice.
        unsafe { libc::alarm(LAST_RESORT.as_secs() as u32) };
    }
}

/// Prints `why`, and ends the whole job with a non-zero status.
pub(crate) fn abort(status: c_int, why: &str) -> ! {
    let status = if status & 0xff == 0 { 1 } else { status };
    exit_soon(status);
    warn(why);
    let_output_drain();
    // SAFETY: MPI is attached. Where this thread may not call it, the launcher notices our end.
    unsafe {
        if get().allows_this_thread() {
            ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, status);
        }
        libc::_exit(status)
    }
}

/// Gives the launcher a moment to read what this rank has written. MPICH's discards the rest when
/// it hears of an abort.
pub(crate) fn let_output_drain() {
    let has_unread = |stream| {
        let mut bytes: c_int = 0;
        // SAFETY: `FIONREAD` writes one `int`.
        unsafe { libc::ioctl(stream, libc::FIONREAD, &mut bytes) == 0 && bytes > 0 }
    };
    let start = Instant::now();
    while [libc::STDOUT_FILENO, libc::STDERR_FILENO].into_iter().any(has_unread)
        && start.elapsed() < LAST_RESORT / 2
    {
        thread::sleep(Duration::from_millis(1));
    }
}

/// Writes a line to standard error in one piece, so that the ranks' lines don't mix. It takes
/// no lock, because the thread that the watchdog reports on may hold that of `std::io::stderr`.
pub(crate) fn warn(text: &str) {
    // SAFETY: the descriptor is only borrowed, as `std::io::stderr` borrows it.
    let mut stderr = ManuallyDrop::new(unsafe { File::from_raw_fd(libc::STDERR_FILENO) });
    let _ = stderr.write_all(format!("allcomm: {text}\n").as_bytes());
}
