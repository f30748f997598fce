//! The process that the user has started. It forks the supervisor, tells it of signals, and waits for it.

use std::ffi::c_int;
use std::io;
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::sync::atomic::{AtomicI32, Ordering};

use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitOptions, getpid, wait, waitpid};

use crate::event::{Cause, FAILURE};
use crate::signals;

/// The front's end of its socket to the supervisor. It stays open until the process ends.
static TO_SUPERVISOR: AtomicI32 = AtomicI32::new(-1);

/// Runs `supervise` in a child process, with its end of that socket, and returns the exit status that it returns.
///
/// # Safety
/// No other thread holds a lock that `supervise` needs.
pub(crate) unsafe fn run(supervise: impl FnOnce(UnixStream) -> u8) -> io::Result<u8> {
    let (own_end, supervisors_end) = UnixStream::pair()?;
    let heeded = signals::heeded();
    // If this were ignored, the kernel would discard the child's status.
    signals::set_default_action(libc::SIGCHLD);
    // A signal must wait until both processes are ready for it.
    signals::block_only(&heeded);
    // SAFETY: the caller has promised that no other thread holds a lock that the child needs.
    let forked = unsafe { libc::fork() };
    if forked < 0 {
        return Err(io::Error::last_os_error());
    }
    let Some(supervisor) = Pid::from_raw(forked) else {
        drop(own_end);
        let status = catch_unwind(AssertUnwindSafe(|| supervise(supervisors_end)));
        // SAFETY: it has no precondition. Exit handlers are skipped since they belong to the front.
        unsafe { libc::_exit(status.unwrap_or(FAILURE).into()) }
    };
    drop(supervisors_end);
    TO_SUPERVISOR.store(own_end.into_raw_fd(), Ordering::Release);
    for signal in heeded {
        // SAFETY: the handler is async-signal-safe.
        unsafe { libc::signal(signal, tell_supervisor as extern "C" fn(c_int) as usize) };
    }
    signals::block_only(&[]);

    let status = wait_for(supervisor)?;
    let Some(cause) = Cause::of_exit("the launcher's supervisor", status) else { return Ok(0) };
    if status.signal().is_some() {
        cause.tell();
    }
    Ok(cause.status())
}

/// This is a handler, and not a wait with signals blocked, since Python may have threads that don't block them.
extern "C" fn tell_supervisor(signal: c_int) {
    let byte = signal as u8;
    let socket = TO_SUPERVISOR.load(Ordering::Acquire);
    // SAFETY: `send` is async-signal-safe and reads just the one byte. This thread's `errno` is put back as it was.
    unsafe {
        let errno = *libc::__errno_location();
        libc::send(socket, (&raw const byte).cast(), 1, libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
        *libc::__errno_location() = errno;
    }
}

fn wait_for(supervisor: Pid) -> io::Result<ExitStatus> {
    // A container's first process is also given every orphan to reap.
    let reaps_all = getpid().is_init();
    let options = WaitOptions::empty();
    let reap = || if reaps_all { wait(options) } else { waitpid(Some(supervisor), options) };
    loop {
        if let Some((child, status)) = retry_on_intr(reap)?
            && child == supervisor
        {
            return Ok(ExitStatus::from_raw(status.as_raw()));
        }
    }
}
