//! Keeps a forked child, and the threads of an exiting process, out of UCX. The exit first waits for dropped endpoints to close.
//!
//! A forked child shares its parent's sockets and eventfd, and may have copied a lock that was held. So
//! every way in checks the [`Origin`] first.

use std::sync::{Condvar, Mutex, OnceLock, RwLock};
use std::thread;
use std::time::Duration;

use allcomm_types::process::Origin;
use allcomm_types::{Result, lock};

/// Whoever makes a worker progress holds this, and an exiting process takes it for good.
pub(crate) static EXIT_LOCK: RwLock<()> = RwLock::new(());

/// An exiting process tries for that lock once a millisecond, this many times.
const EXIT_LOCK_TRIES: usize = 1000;

/// How long a dropped endpoint goes on delivering what was sent.
pub(crate) const LINGER: Duration = Duration::from_secs(5);

/// The number of dropped endpoints that are doing so.
static LINGERING: Mutex<usize> = Mutex::new(0);
static LINGERING_FELL: Condvar = Condvar::new();

/// Counts one dropped endpoint, which the process's exit waits for.
pub(crate) struct Lingering(());

impl Lingering {
    pub fn new() -> Self {
        *lock(&LINGERING) += 1;
        Self(())
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        *lock(&LINGERING) -= 1;
        LINGERING_FELL.notify_all();
    }
}

/// The process that started UCX, which alone may use it.
static ORIGIN: OnceLock<Origin> = OnceLock::new();

/// Fails in a forked child of the first process that called this.
pub(crate) fn check_process() -> Result<()> {
    ORIGIN.get_or_init(Origin::here).check()
}

pub(crate) fn is_forked() -> bool {
    ORIGIN.get().is_some_and(|origin| origin.is_inherited())
}

/// Keeps other threads out of UCX from before its destructors run. Call it once UCX is loaded.
pub(crate) fn stop_threads_at_exit() {
    extern "C" fn stop() {
        if is_forked() {
            return;
        }
        drop(LINGERING_FELL.wait_timeout_while(lock(&LINGERING), LINGER, |count| *count > 0));
        // The holder may be this very thread, in an allocator.
        for _ in 0..EXIT_LOCK_TRIES {
            match EXIT_LOCK.try_write() {
                Ok(guard) => return std::mem::forget(guard),
                Err(_) => thread::sleep(Duration::from_millis(1)),
            }
        }
    }
    // SAFETY: the handler takes no arguments, uses only statics, and does not unwind.
    unsafe { libc::atexit(stop) };
}
