//! Keeps allcomm's own threads from stalling the driver between two launches that belong together.
//!
//! Freeing memory, unpinning it and loading kernels all wait for the running kernels, and meanwhile no thread can launch
//! another. If a running kernel is waiting for one that has yet to be launched, that is a deadlock.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;

/// The number of [`Launching`]s, plus [`STALL`] while a thread wants to stall the driver.
static STATE: AtomicU32 = AtomicU32::new(0);
const STALL: u32 = 1 << 31;

/// A guard that is held from before a kernel that waits is launched until those that it waits for have been.
#[must_use]
#[derive(Debug)]
pub struct Launching(());

impl Launching {
    /// Takes the guard. It gives way to a stall only if no other is held, because their holders may be waiting for this one.
    pub fn begin() -> Self {
        let join = |state| (state != STALL).then_some(state + 1);
        while STATE.fetch_update(SeqCst, SeqCst, join).is_err() {
            thread::yield_now();
        }
        Self(())
    }
}

impl Drop for Launching {
    fn drop(&mut self) {
        STATE.fetch_sub(1, SeqCst);
    }
}

/// Makes a driver `call` that waits for the running kernels.
#[cfg(feature = "cuda")]
pub(crate) fn stalling<T>(call: impl FnOnce() -> T) -> T {
    use std::sync::Mutex;
    use std::time::{Duration, Instant};

    /// After this long it goes ahead, since the launches may be waiting for this very thread.
    const LONGEST_WAIT: Duration = Duration::from_secs(1);
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = allcomm_types::lock(&TURN);
    let start = Instant::now();
    STATE.fetch_or(STALL, SeqCst);
    while STATE.load(SeqCst) != STALL && start.elapsed() < LONGEST_WAIT {
        thread::yield_now();
    }
    let value = call();
    STATE.fetch_and(!STALL, SeqCst);
    value
}
