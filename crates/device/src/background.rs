//! Keeping allcomm's own threads off a stream while the program captures it.
//!
//! Work that the program's threads put in a stream during a capture is meant for the graph. Work of a *background* thread,
//! which runs beside the program and none of its code, never is. So such a thread waits until the capture has ended.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

use allcomm_types::{Error, ErrorKind, Result};

/// How long a thread of ours waits for a capture, whose own thread may in turn be waiting for it.
const LONGEST_CAPTURE: Duration = Duration::from_secs(30);

/// The time between two looks at the capture.
const POLL: Duration = Duration::from_micros(200);

thread_local!(static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) });

/// Declares the calling thread to be one of allcomm's background threads, for the rest of its life. Each such thread that
/// may use a stream calls this first.
pub fn mark_background_thread() {
    IS_BACKGROUND.set(true);
}

/// Whether this thread has been [marked](mark_background_thread).
pub(crate) fn is_background() -> bool {
    IS_BACKGROUND.get()
}

/// Waits until a stream is no longer captured. On the program's own threads it returns at once.
#[cold]
pub(crate) fn wait_for_capture(is_captured: impl Fn() -> bool) -> Result<()> {
    if !is_background() {
        return Ok(());
    }
    let start = Instant::now();
    while is_captured() {
        if start.elapsed() > LONGEST_CAPTURE {
            let message = format!(
                "the array's stream is still part of a CUDA graph capture after {LONGEST_CAPTURE:?}; \
                 end the capture first, or put the array on another stream"
            );
            return Err(Error::new(ErrorKind::Device, message));
        }
        thread::sleep(POLL);
    }
    Ok(())
}
