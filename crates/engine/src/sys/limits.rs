//! How long one wait may last.

use std::time::Duration;

/// When a wait warns, and when it gives up. `None` is never.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub warn_after: Option<Duration>,
    pub timeout: Option<Duration>,
}
