//! Starting and ending MPI, once a process.
//!
//! MPI is finalized when the process exits, not when the last communicator is dropped. So a drop
//! never waits for a peer, `main` prints its error before anything can abort, and `init` can be
//! called again. If the program started MPI itself, it also ends it, and we are told by a callback.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use allcomm_types::process::Origin;
use allcomm_types::{Error, ErrorKind, Result};
use mpi::ffi;

use super::handle::Handle;
use super::status::call;
use crate::model::config::ThreadLevel;
use crate::sys::exit::{self, Hooks};
use crate::sys::launcher;

#[derive(Debug)]
pub(crate) struct Runtime {
    /// The first line of the library's version string.
    pub library: String,
    /// Below `Multiple`, only the thread that attached may call MPI.
    pub level: ThreadLevel,
    /// In `MPI_COMM_WORLD`.
    pub rank: usize,
    pub ranks: usize,
    /// Whether we started MPI.
    is_ours: bool,
    origin: Origin,
    wind_down: fn(c_int),
}

/// How to join MPI, if this process has yet to.
pub(crate) struct JoinOptions {
    /// What to ask for if MPI has not been started; with `None` it must have been.
    pub level: Option<ThreadLevel>,
    /// Under another program's MPI calls we are no judge of how it was launched.
    pub checks_launcher: bool,
    /// Closes every communicator, given the process's exit status.
    pub wind_down: fn(c_int),
}

static RUNTIME: OnceLock<Result<Runtime>> = OnceLock::new();
static FINALIZED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static ATTACHED: Cell<bool> = const { Cell::new(false) };
}

/// Starts MPI if nobody has, and checks that this thread may call it.
pub(crate) fn attach(attachment: &JoinOptions) -> Result<&'static Runtime> {
    check_origin()?;
    let mut finalized = 0;
    let mut started = 0;
    let mut level = 0;
    let mut is_main = 0;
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
            if is_main == 0 && level < ffi::RSMPI_THREAD_SERIALIZED && !is_attached() {
                return Err(wrong_thread());
            }
        } else if attachment.level.is_none() {
            return Err(Error::invalid("MPI has not been started; start it, or use allcomm::init"));
        }
    }
    let runtime =
        RUNTIME.get_or_init(|| Runtime::start(attachment)).as_ref().map_err(Error::clone)?;
    if runtime.is_threaded() || is_attached() { Ok(runtime) } else { Err(wrong_thread()) }
}

/// Fails in a forked child of a process that has attached.
pub(crate) fn check_origin() -> Result<()> {
    if let Some(Ok(runtime)) = RUNTIME.get() { runtime.origin.check() } else { Ok(()) }
}

/// Lets this thread call MPI, because the program is doing so.
#[inline]
pub(crate) fn vouch_for_this_thread() {
    ATTACHED.with(|attached| attached.set(true));
}

#[inline]
pub(crate) fn is_attached() -> bool {
    ATTACHED.get()
}

/// The runtime, for code that runs only once [`attach`] has succeeded.
pub(crate) fn get() -> &'static Runtime {
    RUNTIME.get().and_then(|runtime| runtime.as_ref().ok()).expect("MPI is attached")
}

pub(crate) fn finalized_error() -> Error {
    Error::new(ErrorKind::Mpi, "MPI has been finalized, and can't be started again")
}

#[cold]
pub(crate) fn wrong_thread() -> Error {
    Error::invalid(
        "MPI was started without MPI_THREAD_MULTIPLE, so only one thread may use allcomm; start it \
         with that level, or leave starting it to allcomm::init with ALLCOMM_THREAD_LEVEL unset",
    )
}

impl Runtime {
    fn start(attachment: &JoinOptions) -> Result<Self> {
        let library = library_version()?;
        let [mut started, mut given, mut key] = [0; 3];
        // SAFETY: the constants are never written.
        let levels = unsafe {
            [
                (ThreadLevel::Single, ffi::RSMPI_THREAD_SINGLE),
                (ThreadLevel::Funneled, ffi::RSMPI_THREAD_FUNNELED),
                (ThreadLevel::Serialized, ffi::RSMPI_THREAD_SERIALIZED),
                (ThreadLevel::Multiple, ffi::RSMPI_THREAD_MULTIPLE),
            ]
        };
        // SAFETY: the `OnceLock` lets one thread in, and every output can be written.
        unsafe {
            call!(MPI_Initialized(&mut started))?;
            if started == 0 {
                let wanted = levels[attachment.level.unwrap_or_default() as usize].1;
                call!(MPI_Init_thread(ptr::null_mut(), ptr::null_mut(), wanted, &mut given))?;
            }
            call!(MPI_Query_thread(&mut given))?;
        }
        let level = levels
            .iter()
            .find(|level| level.1 == given)
            .map_or(ThreadLevel::Single, |level| level.0);
        let (rank, ranks) = Handle::world().place()?;
        if attachment.checks_launcher {
            launcher::check(ranks, &library)?;
        }
        // SAFETY: MPI is running, and the callbacks are plain functions. `MPI_Finalize` begins by deleting
        // the attributes of `MPI_COMM_SELF`.
        unsafe {
            call!(MPI_Comm_create_keyval(
                Some(never_copied),
                Some(on_finalize),
                &mut key,
                ptr::null_mut()
            ))?;
            call!(MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, ptr::null_mut()))?;
        }
        vouch_for_this_thread();
        exit::HOOKS.get_or_init(|| Hooks { abort, exit_first: || get().exit_first() });
        let is_ours = started == 0;
        let origin = Origin::here();
        let wind_down = attachment.wind_down;
        let runtime = Self { library, level, rank, ranks, is_ours, origin, wind_down };
        runtime.exit_first();
        Ok(runtime)
    }

    /// Exit handlers run in reverse, so this is called again after loading a library that must still work
    /// while we wind down.
    fn exit_first(&self) {
        if self.is_ours {
            exit::on_exit(on_process_exit);
        }
    }

    /// Whether any thread may call MPI at any time.
    pub fn is_threaded(&self) -> bool {
        self.level == ThreadLevel::Multiple
    }
}

fn library_version() -> Result<String> {
    // SAFETY: the constant is never written.
    let mut text = vec![0u8; unsafe { ffi::RSMPI_MAX_LIBRARY_VERSION_STRING } as usize];
    let mut len = 0;
    // SAFETY: this call is allowed at any time, and the buffer is as long as MPI asks.
    unsafe { call!(MPI_Get_library_version(text.as_mut_ptr().cast(), &mut len)) }?;
    let text = String::from_utf8_lossy(&text);
    let first = text.split([',', '\n', '\0']).next().unwrap_or_default();
    Ok(first.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// Where this thread may not call MPI, the launcher notices our end instead.
fn abort(status: c_int) {
    if matches!(RUNTIME.get(), Some(Ok(runtime)) if !runtime.origin.is_inherited() && (runtime.is_threaded() || is_attached()))
    {
        // SAFETY: MPI is attached, and allows this thread.
        unsafe { ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, status) };
    }
}

extern "C" fn on_process_exit(status: c_int, _: *mut c_void) {
    if wind_down(status) {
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

/// Closes every communicator, or aborts the job. Returns false if that was done before, or is not this
/// process's to do.
fn wind_down(status: c_int) -> bool {
    if check_origin().is_err() || FINALIZED.swap(true, Ordering::AcqRel) {
        return false;
    }
    vouch_for_this_thread();
    (get().wind_down)(status);
    // A rank that has closed its communicators may still be far from `MPI_Finalize`.
    if status != 0 && get().ranks > 1 {
        exit::soon(status);
    }
    true
}
