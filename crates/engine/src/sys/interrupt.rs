//! A front end's way to end a long wait, as Python does at Ctrl-C.

use std::sync::OnceLock;
use std::time::Duration;

use allcomm_types::{Error, ErrorKind, Result};

/// How often a wait asks.
pub(crate) const PERIOD: Duration = Duration::from_millis(50);

static HOOK: OnceLock<fn() -> bool> = OnceLock::new();

/// Has every long wait call `is_interrupted` now and then, on its own thread. If that says so, the wait fails as after a timeout. It
/// must not call into the communicator.
pub fn on_long_waits(is_interrupted: fn() -> bool) {
    HOOK.get_or_init(|| is_interrupted);
}

/// Fails if the front end wants the wait to end.
pub(crate) fn check() -> Result<()> {
    if HOOK.get().is_some_and(|is_interrupted| is_interrupted()) {
        return Err(Error::new(ErrorKind::Io, "a signal interrupted the wait"));
    }
    Ok(())
}
