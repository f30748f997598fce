//! Keeping allcomm's own threads off a stream while the program captures it.

use std::thread;
use std::time::{Duration, Instant};

use allcomm_types::{Error, ErrorKind, Result};

/// How long a thread of ours waits for a capture, whose own thread may in turn be waiting for it.
const LONGEST_CAPTURE: Duration = Duration::from_secs(30);

/// Whether this thread is one of ours, and not the program's.
pub(crate) fn is_background() -> bool {
    let is_ours = |name: &str| name.starts_with("allcomm-") && !name.starts_with("allcomm-rank");
    thread::current().name().is_some_and(is_ours)
}

/// Returns at once on the program's own threads.
#[cold]
pub(crate) fn wait_for_capture(is_captured: impl Fn() -> bool) -> Result<()> {
    let is_ours = is_background();
    let start = Instant::now();
    while is_ours && is_captured() {
        if start.elapsed() > LONGEST_CAPTURE {
            let message = format!(
                "the array's stream is still part of a CUDA graph capture after {LONGEST_CAPTURE:?}; \
                 end the capture first, or put the array on another stream"
            );
            return Err(Error::new(ErrorKind::Device, message));
        }
        thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}
