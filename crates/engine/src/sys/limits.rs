//! How long one wait may last.

use std::time::Duration;

/// `None` is for ever.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub warn_after: Option<Duration>,
    pub timeout: Option<Duration>,
}
