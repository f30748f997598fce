//! Keeps a forked child, and the threads of an exiting process, out of UCX.
//!
//! A forked child shares its parent's sockets and eventfd, and may have copied a lock that was held. So
//! every way in checks the [`Origin`] first.

use std::sync::{OnceLock, RwLock};
use std::thread;
use std::time::Duration;

use allcomm_types::Result;
use allcomm_types::process::Origin;

/// Whoever makes a worker progress holds this, and an exiting process takes it for good.
pub(crate) static EXIT_LOCK: RwLock<()> = RwLock::new(());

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
        // The holder may be this very thread, in an allocator.
        for _ in 0..1000 {
            match EXIT_LOCK.try_write() {
                Ok(guard) => return std::mem::forget(guard),
                Err(_) => thread::sleep(Duration::from_millis(1)),
            }
        }
    }
    // SAFETY: the handler takes no arguments, uses only statics, and does not unwind.
    unsafe { libc::atexit(stop) };
}
