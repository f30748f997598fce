//! Ending the job, where an error can't be returned because a library or a peer holds the caller's memory.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use allcomm_types::Result;

use super::output;

/// How long MPI gets to abort or finalize a failing job, before this process ends regardless.
const LAST_RESORT: Duration = Duration::from_secs(1);

/// What the runtime that started the job does at its end.
#[derive(Debug)]
pub(crate) struct Hooks {
    /// Ends the other processes too, if it can.
    pub abort: fn(c_int),
    /// Puts the runtime's exit handler in front of those registered so far.
    pub exit_first: fn(),
}

pub(crate) static HOOKS: OnceLock<Hooks> = OnceLock::new();

/// Ends this process after [`LAST_RESORT`], whatever it is doing. The launcher then ends the others.
pub(crate) fn soon(status: c_int) {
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
    soon(status);
    output::warn(why);
    output::drain();
    HOOKS.get().inspect(|hooks| (hooks.abort)(status));
    // SAFETY: it runs none of the process's code.
    unsafe { libc::_exit(status) }
}

/// For where other transfers may still hold the caller's memory.
#[inline]
pub(crate) fn or_abort<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| abort(1, &format!("{error}; ending the job")))
}
